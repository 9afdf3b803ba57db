#include "answers/guards/kind.h"

enum { SHORTEST_STATEMENT = 5 };

/* Most short function words, such as a, in and was, are words of other languages too. */
static bool shows_english(const struct ucm_word *word, size_t left)
{
    static const char *const short_words[] = {"the", "how", "why", "who", "and", "is",
                                              "of",  "to",  "can", "are", "for", "did",
                                              "you", "has", "his", "by",  "it"};
    if (word->kind != UCM_WORD_LETTERS)
        return false;
    if (ucm_word_is_among(word, short_words, UCM_COUNT(short_words)))
        return true;
    struct ucm_phrase phrase = ucm_lexicon_find(word, left, true);
    return phrase.row && (word->length > 3 || phrase.words > 1) &&
           (phrase.row->role >= UCM_ROLE_MENTION || phrase.row->fit == UCM_OPENING);
}

static bool addresses_listener(const struct ucm_parsed_question *question,
                               const struct ucm_word *word, size_t left)
{
    bool starts_sentence = word == question->words || word[-1].kind == UCM_WORD_STOP;
    if (!starts_sentence && word->kind != UCM_WORD_HAN)
        return false;
    const struct ucm_lexicon_row *row = ucm_lexicon_find(word, left, starts_sentence).row;
    return row && (row->fit == UCM_OPENING || ucm_role_asks(row->role));
}

static bool is_statement(const struct ucm_parsed_question *question)
{
    if (question->term_count < SHORTEST_STATEMENT)
        return false;
    for (size_t i = 0; i < question->word_count; i++)
        if (addresses_listener(question, &question->words[i], question->word_count - i))
            return false;
    for (size_t i = 0; i < question->term_count; i++)
        if (question->terms[i].role == UCM_ROLE_SPEAKER || question->terms[i].words == 0)
            return false;
    enum ucm_role first = ucm_role_at(question->words, question->word_count);
    return question->tenses || question->chinese || first == UCM_ROLE_DEFINITE ||
           first == UCM_ROLE_SLIGHT || first == UCM_ROLE_PERSON;
}

void ucm_kind_find(struct ucm_parsed_question *question, const char *text, size_t bytes)
{
    for (size_t i = 0; i < question->word_count; i++) {
        const struct ucm_word *word = &question->words[i];
        bool greek_letter = word->length == 1 && word->first < 0x400;
        question->chinese |= word->kind == UCM_WORD_HAN;
        question->pairs_lists |= ucm_word_is(word, "respectively") ||
                                 (i > 0 && word[-1].first == U'分' && word->first == U'别');
        question->foreign |= word->kind == UCM_WORD_FOREIGN && !greek_letter;
        question->english = question->english || shows_english(word, question->word_count - i);
    }
    question->statement = !memchr(text, '?', bytes) && !memmem(text, bytes, "？", strlen("？")) &&
                          is_statement(question);
}
