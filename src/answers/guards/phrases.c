#include "answers/guards/phrases.h"

#include "answers/guards/numbers.h"

enum { LONGEST_OBJECT = 4, LONGEST_NAME_PART = 5 };

static bool is_particle(const struct ucm_word *word, size_t left)
{
    bool ends_phrase = left == 1 || word[1].kind >= UCM_WORD_PAUSE ||
                       ucm_role_at(word + 1, left - 1) == UCM_ROLE_LINK;
    return !word->verbatim && ends_phrase &&
           (ucm_word_is(word, "on") || ucm_word_is(word, "off") || ucm_word_is(word, "up"));
}

void ucm_phrases_join_particles(struct ucm_word *words, size_t count)
{
    for (size_t verb = 0; verb < count; verb++) {
        if (words[verb].verbatim ||
            !(ucm_word_is(&words[verb], "turn") || ucm_word_is(&words[verb], "switch") ||
              ucm_word_is(&words[verb], "back") || ucm_word_is(&words[verb], "set")))
            continue;
        for (size_t at = verb + 1; at < ucm_min(count, verb + LONGEST_OBJECT + 2); at++)
            if (is_particle(&words[at], count - at)) {
                struct ucm_word particle = words[at];
                memmove(&words[verb + 2], &words[verb + 1], (at - verb - 1) * sizeof *words);
                words[verb + 1] = particle;
                break;
            }
    }
}

/* Not function words: a letter that is a label or a variable, "the WHO", "the is operator". */
static bool only_looks_like_grammar(const struct ucm_word *word, size_t left, bool opening,
                                    enum ucm_role role)
{
    if (word->kind != UCM_WORD_LETTERS || role < UCM_ROLE_NEGATION)
        return false;
    if (role >= UCM_ROLE_BE && !opening && ucm_word_is(word - 1, "the"))
        return true;
    if (role != UCM_ROLE_INDEFINITE)
        return word->capital && !word->verbatim && role != UCM_ROLE_DEFINITE && !opening;
    return left == 1 || (word->capital && word->length == 1) || word[1].kind >= UCM_WORD_PAUSE ||
           ucm_word_is_sign(word + 1, "+-*/^=<>)") ||
           ucm_role_at(word + 1, left - 1) >= UCM_ROLE_BE;
}

/* A dot joins the parts of a foreign name. In a Chinese name, 丽 and 莉 are two people. */
static bool is_in_foreign_name(const struct ucm_word *word, size_t before, size_t left)
{
    const struct ucm_word *end = word + ucm_min(left, LONGEST_NAME_PART);
    for (word -= ucm_min(before, LONGEST_NAME_PART); word < end; word++)
        if (word->first == U'·')
            return true;
    return false;
}

static bool starts_request(const struct ucm_word *words, size_t count)
{
    const struct ucm_lexicon_row *row = ucm_lexicon_find(words, count, true).row;
    return row && ((row->fit == UCM_OPENING && row->role != UCM_ROLE_ASK_WHO) ||
                   row->role == UCM_ROLE_TEXT_TASK);
}

enum ucm_role ucm_phrase_next(const struct ucm_word *word, size_t before, size_t left, bool opening,
                              struct ucm_phrase *phrase)
{
    *phrase = ucm_lexicon_find(word, left, opening);
    if (phrase->row && phrase->row->role == UCM_ROLE_REQUEST &&
        !starts_request(word + phrase->words, left - phrase->words))
        *phrase = ucm_lexicon_find(word, left, false);
    if (phrase->row && phrase->row->role == UCM_ROLE_SYLLABLE &&
        !is_in_foreign_name(word, before, left))
        phrase->row = NULL;
    if (phrase->row &&
        (phrase->words > 1 || !only_looks_like_grammar(word, left, opening, phrase->row->role)))
        return phrase->row->role;
    *phrase = (struct ucm_phrase){0};
    phrase->words = (uint32_t)ucm_number_read(word, left, &phrase->key);
    if (phrase->words > 0)
        return UCM_ROLE_NUMBER;
    *phrase = (struct ucm_phrase){.key = word->stem, .words = 1};
    return UCM_ROLE_UNKNOWN;
}
