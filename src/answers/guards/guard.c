#include "answers/guards/guard.h"

#include "answers/guards/kind.h"
#include "answers/guards/near_synonyms.h"
#include "answers/guards/order.h"
#include "answers/guards/order_links.h"
#include "answers/guards/phrases.h"
#include "answers/guards/verbatim.h"
#include "answers/guards/vocabulary.h"
#include "base/sys.h"

#include <stdlib.h>

/* Pairing terms takes quadratic time. */
enum { MAX_TERMS = 512 };

enum { SHORTEST_WITH_SOFT_LINK = 4, LONGEST_ABBREVIATION = 3 };

#define SIMILAR_DESPITE_NEAR_SYNONYMS 0.90F

static bool differ_as_names(const struct ucm_term *a, const struct ucm_term *b)
{
    const struct ucm_word *ours = a->word, *theirs = b->word;
    if (a->role == UCM_ROLE_ALIAS || a->role == UCM_ROLE_PLATFORM || a->role == UCM_ROLE_NUMBER)
        return false;
    if (ours->spelling == theirs->spelling)
        return false;
    if (a->role == UCM_ROLE_UNKNOWN && ours->capital && b->role >= UCM_ROLE_NEGATION)
        return true;
    if (ours->kind == UCM_WORD_IDENTIFIER || theirs->kind == UCM_WORD_IDENTIFIER)
        return true;
    if (a->role == UCM_ROLE_CASED || a->role == UCM_ROLE_SLIGHT || ours->kind == UCM_WORD_FOREIGN)
        return ours->capital != theirs->capital || ours->kind == UCM_WORD_FOREIGN;
    return ours->capital && theirs->capital &&
           (ours->folded != theirs->folded || ours->length <= LONGEST_ABBREVIATION);
}

static const char *compare_pair(const struct ucm_term *a, const struct ucm_term *b,
                                const struct ucm_parsed_question *question)
{
    const struct ucm_word *ours = a->word, *theirs = b->word;
    if (differ_as_names(a, b) || differ_as_names(b, a))
        return "name";
    if (a->sense && b->sense && a->sense != b->sense && !question->statement)
        return ucm_role_asks(a->role) ? "question" : "word";
    if (question->about_words && a->role < UCM_ROLE_MENTION && a->words != b->words)
        return "word";
    if (ours->folded == theirs->folded || a->role >= UCM_ROLE_MENTION)
        return NULL;
    bool same_stem_only =
        a->role == UCM_ROLE_UNKNOWN && b->role == UCM_ROLE_UNKNOWN && ours->form == theirs->form;
    bool contrasts_synonym = question->compares && a->role == UCM_ROLE_SYNONYM &&
                             !question->chinese && ours->stem != theirs->stem;
    if (question->about_words || contrasts_synonym || same_stem_only)
        return "word";
    if ((ours->form == UCM_FORM_ED) == (theirs->form == UCM_FORM_ED))
        return NULL;
    /* A question's tense is in its auxiliary, and "bored" is not "boring". A statement's is in its
     * verb, which may become a participle: "and left", "leaving". */
    bool participle = ours->form == UCM_FORM_ING || theirs->form == UCM_FORM_ING;
    return participle != question->statement ? "tense" : NULL;
}

/* A term floats only if it is alone of its kind: two could have changed places. */
static const char *remove_floating(struct ucm_parsed_question *a, struct ucm_parsed_question *b)
{
    uint64_t keys[MAX_TERMS];
    size_t count = 0;
    for (const struct ucm_term *term = a->terms; term < a->terms + a->term_count; term++) {
        const struct ucm_term *counterpart = ucm_terms_find(b, term->key);
        if (!counterpart)
            return "word";
        if (!(term->floats || counterpart->floats) || ucm_terms_count_key(a, term->key) > 1)
            continue;
        if (term->role == UCM_ROLE_MEASURE &&
            (term->link > UCM_LINK_OR) != (counterpart->link > UCM_LINK_OR))
            continue; /* "the speed of sound", "the sound of speed" */
        if (term->role < UCM_ROLE_NEGATION || (ucm_terms_count_role(a, term->role) == 1 &&
                                               ucm_terms_count_role(b, counterpart->role) == 1))
            keys[count++] = term->key;
    }
    for (size_t i = 0; i < count; i++) {
        struct ucm_term *ours = ucm_terms_find(a, keys[i]), *theirs = ucm_terms_find(b, keys[i]);
        const char *veto = compare_pair(ours, theirs, a);
        if (veto)
            return veto;
        if (ours->link > UCM_LINK_OR && theirs->link > UCM_LINK_OR &&
            !ucm_links_agree(ours, theirs, false))
            return "word";
        ucm_terms_remove(a, ours);
        ucm_terms_remove(b, theirs);
    }
    return NULL;
}

/* "The causes of X" and "what causes X". */
static bool is_nominalised(const struct ucm_term *a, const struct ucm_term *b, size_t at)
{
    return at == 1 && a[-1].role == UCM_ROLE_SYNONYM && a->link + b->link == UCM_LINK_OF &&
           (!a->link || !b->link);
}

/* "was attacked" and "attacked"; but "Born in Rome, she" has no subject to turn. */
static bool turns_voice(const struct ucm_term *a, const struct ucm_term *b, size_t at)
{
    return at > 0 && a->voice == UCM_PASSIVE && a->after_be && b->voice == UCM_ACTIVE &&
           !b->starts_phrase;
}

static const char *compare_in_order(const struct ucm_parsed_question *a,
                                    const struct ucm_parsed_question *b)
{
    for (size_t i = 0; i < a->term_count; i++) {
        const struct ucm_term *ours = &a->terms[i], *theirs = &b->terms[i];
        const char *veto = compare_pair(ours, theirs, a);
        if (veto)
            return veto;
        if (!ucm_links_agree(ours, theirs, a->statement) && !is_nominalised(ours, theirs, i))
            return "order";
        if (a->term_count < SHORTEST_WITH_SOFT_LINK &&
            (ours->link == UCM_LINK_SOFT) != (theirs->link == UCM_LINK_SOFT) && i == 0 &&
            !a->asks_how)
            return "word"; /* it may be half of a word, as in 对数 */
        if (ours->voice != theirs->voice &&
            (!a->statement || turns_voice(ours, theirs, i) || turns_voice(theirs, ours, i)))
            return "order";
        if (ours->tense && theirs->tense && ours->tense != theirs->tense)
            return "tense";
        if (i > 0 && ours[-1].word->superlative && ours->word->form != theirs->word->form)
            return "number";
    }
    return NULL;
}

static bool tenses_agree(const struct ucm_parsed_question *a, const struct ucm_parsed_question *b)
{
    /* A statement's tenses are compared term by term. */
    unsigned ignored =
        UCM_PRESENT | (a->statement || a->names_agent != b->names_agent ? UCM_PAST : 0);
    return (a->tenses | ignored) == (b->tenses | ignored);
}

static bool same_words(const struct ucm_parsed_question *a, const struct ucm_parsed_question *b)
{
    if (a->word_count != b->word_count)
        return false;
    for (size_t i = 0; i < a->word_count; i++) {
        const struct ucm_word *ours = &a->words[i], *theirs = &b->words[i];
        bool exact = ours->kind == UCM_WORD_IDENTIFIER || theirs->kind == UCM_WORD_IDENTIFIER ||
                     (ours->capital && theirs->capital);
        if (ours->folded != theirs->folded || (exact && ours->spelling != theirs->spelling))
            return false;
    }
    return true;
}

static const char *compare_terms(struct ucm_parsed_question *a, struct ucm_parsed_question *b,
                                 float similarity)
{
    if (ucm_max(a->term_count, b->term_count) > MAX_TERMS)
        return "length";
    a->statement = b->statement = a->statement && b->statement;
    a->about_words = b->about_words = a->about_words || b->about_words;
    if (!a->statement && similarity >= SIMILAR_DESPITE_NEAR_SYNONYMS)
        ucm_join_near_synonyms(a, b);
    const char *veto = ucm_vocabulary_compare(a, b, similarity);
    if (veto)
        return veto;
    if (!tenses_agree(a, b))
        return "tense";
    /* A statement may have several verbs for an adverb to belong to. */
    veto = a->statement ? NULL : remove_floating(a, b);
    if (veto)
        return veto;
    return ucm_order_align(a, b) ? compare_in_order(a, b) : "order";
}

static const char *compare(struct ucm_parsed_question *a, struct ucm_parsed_question *b,
                           float similarity)
{
    bool known = !a->foreign && !b->foreign && a->chinese == b->chinese &&
                 (a->chinese || a->english || b->english);
    const char *veto = NULL;
    if (a->word_count == 0 || b->word_count == 0)
        veto = "length";
    else if (known && a->term_count > 0 && b->term_count > 0)
        veto = compare_terms(a, b, similarity);
    else if (!same_words(a, b))
        veto = "word";
    if (!veto && !(ucm_verbatim_kept(a, b) && ucm_verbatim_kept(b, a)))
        veto = "verbatim";
    return veto;
}

static bool read_question(const char *text, size_t bytes, struct ucm_parsed_question *question)
{
    question->words = UCM_SYS_POINTER(malloc, bytes * sizeof *question->words);
    if (!question->words)
        return false;
    question->word_count = ucm_words_read(text, bytes, question->words);
    question->terms =
        UCM_SYS_POINTER(malloc, (2 * question->word_count + 1) * sizeof *question->terms);
    if (!question->terms)
        return false;
    ucm_verbatim_mark(question->words, question->word_count);
    ucm_phrases_join_particles(question->words, question->word_count);
    ucm_terms_read(question);
    ucm_kind_find(question, text, bytes);
    return true;
}

const char *ucm_guard(const char *asked, size_t asked_bytes, const char *stored,
                      size_t stored_bytes, float similarity)
{
    if (ucm_min(asked_bytes, stored_bytes) == 0 ||
        ucm_max(asked_bytes, stored_bytes) > UCM_MAX_QUESTION_BYTES)
        return "length";
    if (asked_bytes == stored_bytes && memcmp(asked, stored, asked_bytes) == 0)
        return NULL;
    struct ucm_parsed_question a = {0}, b = {0};
    const char *veto = "length";
    if (read_question(asked, asked_bytes, &a) && read_question(stored, stored_bytes, &b))
        veto = compare(&a, &b, similarity);
    free(a.words);
    free(a.terms);
    free(b.words);
    free(b.terms);
    return veto;
}
