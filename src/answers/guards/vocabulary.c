#include "answers/guards/vocabulary.h"

enum { MAX_LEFT_OUT = 4, LONGEST_WITH_LIGHT_WORD = 8 };

/* Under these, the embedder has seen more in the word than we do. Its Chinese tells us nothing. */
#define SIMILAR_DESPITE_MILD_WORD 0.85F
#define SIMILAR_DESPITE_LIGHT_WORD 0.90F

size_t ucm_terms_count_key(const struct ucm_parsed_question *question, uint64_t key)
{
    size_t count = 0;
    for (size_t i = 0; i < question->term_count; i++)
        count += question->terms[i].key == key;
    return count;
}

size_t ucm_terms_count_role(const struct ucm_parsed_question *question, enum ucm_role role)
{
    size_t count = 0;
    for (size_t i = 0; i < question->term_count; i++)
        count += question->terms[i].role == role;
    return count;
}

struct ucm_term *ucm_terms_find(const struct ucm_parsed_question *question, uint64_t key)
{
    for (size_t i = 0; i < question->term_count; i++)
        if (question->terms[i].key == key)
            return &question->terms[i];
    return NULL;
}

void ucm_terms_remove(struct ucm_parsed_question *question, struct ucm_term *term)
{
    size_t after = question->term_count-- - (size_t)(term - question->terms) - 1;
    if (after == 0)
        return;
    struct ucm_term *next = term + 1;
    if (next->link <= UCM_LINK_OWNED || (next->link == UCM_LINK_OF && term->floats) ||
        (next->link == UCM_LINK_BETWEEN && term->role == UCM_ROLE_COMPARISON))
        next->link = term->link;
    next->starts_phrase |= term->starts_phrase;
    next->after_pause |= term->after_pause;
    next->after_topic |= term->after_topic;
    next->subject |= term->subject;
    memmove(term, next, after * sizeof *term);
}

static bool is_slight(const struct ucm_term *term, const struct ucm_parsed_question *question,
                      const struct ucm_parsed_question *other)
{
    if (ucm_word_is_sign(term->word, "()"))
        return ucm_terms_count_role(question, UCM_ROLE_NUMBER) == 0;
    if (ucm_word_is_sign(term->word, "-"))
        return term + 1 < question->terms + question->term_count && term[1].role != UCM_ROLE_NUMBER;
    bool doubled = term > question->terms && term[-1].key == term->key && !term->starts_phrase;
    bool plain_noun =
        !term->word->capital && term->word != question->words && term->word->form != UCM_FORM_ED;
    bool repeats = term->role < UCM_ROLE_PREPOSITION && term->word->kind == UCM_WORD_LETTERS &&
                   !question->chinese && (doubled || plain_noun) &&
                   ucm_terms_find(other, term->key);
    return repeats || term->word->first == U'该' || term->role == UCM_ROLE_SLIGHT ||
           term->role == UCM_ROLE_PERSON || term->role == UCM_ROLE_ASK_WHO || term->stranded;
}

static bool is_unit(const struct ucm_word *word)
{
    static const char *const units[] = {"minute", "hour", "day",  "week",  "month", "year",
                                        "inch",   "foot", "mile", "pound", "page",  "step"};
    return ucm_word_is_among(word, units, UCM_COUNT(units));
}

static bool may_be_left_out(const struct ucm_term *term, const struct ucm_parsed_question *question,
                            const struct ucm_parsed_question *other, float similarity)
{
    if (question->statement && is_slight(term, question, other))
        return true;
    bool asks_advice = question->asks_how && other->asks_how;
    bool is_last = term + 1 == question->terms + question->term_count;
    if (term->role == UCM_ROLE_SPEAKER && !is_last)
        return question->asks_way || question->has_modal || other->has_modal ||
               (asks_advice && ucm_word_is(term->word, "i"));
    if (term->role == UCM_ROLE_MODAL)
        return asks_advice ||
               (term->word->first == U'会' && ucm_terms_find(question, ucm_hash_ascii("reason")));
    if (term->light)
        return similarity >= SIMILAR_DESPITE_LIGHT_WORD && !question->about_words &&
               !question->statement && question->term_count <= LONGEST_WITH_LIGHT_WORD;
    if (term->role == UCM_ROLE_ASK_HOW && term->key == ucm_hash_ascii("how"))
        return question->compares && term->words == 1; /* "how do they differ" */
    if (term->role == UCM_ROLE_ASK_HOW && term->words == 2 && ucm_word_is(term->word + 1, "much"))
        return ucm_terms_count_role(question, UCM_ROLE_MEASURE) > 0; /* "how much does it cost" */
    if (ucm_word_is_sign(term->word, "-"))                           /* "a 3-day trip" */
        return !is_last && term > question->terms && term[-1].role == UCM_ROLE_NUMBER &&
               is_unit(term[1].word);
    if (term->key == ucm_hash_ascii("1") && !is_last) {
        const struct ucm_term *counted = ucm_terms_find(other, term[1].key);
        return counted && counted->indefinite;
    }
    return term->optional && (!question->about_words || term->role == UCM_ROLE_MENTION) &&
           (question->chinese || similarity >= SIMILAR_DESPITE_MILD_WORD);
}

/* The first that applies is reported. */
enum veto { NEGATION, NUMBER, ASK, PERSON, NAME, WORD, NO_VETO };

static const char *const veto_words[] = {"negation", "number", "question",
                                         "person",   "name",   "word"};

static enum veto veto_for(const struct ucm_term *term, const struct ucm_parsed_question *other)
{
    if (term->role == UCM_ROLE_NEGATION ||
        (term->word->unprefixed && ucm_terms_find(other, term->word->unprefixed)))
        return NEGATION;
    if (term->role == UCM_ROLE_NUMBER || term->word->kind == UCM_WORD_SIGN)
        return NUMBER;
    if (term->role >= UCM_ROLE_ASK && term->role <= UCM_ROLE_ASK_WHO)
        return ASK;
    if (term->role == UCM_ROLE_PERSON || term->role == UCM_ROLE_SPEAKER)
        return PERSON;
    if (term->word->capital || term->word->kind == UCM_WORD_IDENTIFIER ||
        term->role == UCM_ROLE_PLATFORM || term->role == UCM_ROLE_ALIAS)
        return NAME;
    return WORD;
}

/* Keeps the copies of a repeated term that have the same neighbours in the other statement. */
static bool keeps_its_place(const struct ucm_term *term, const struct ucm_parsed_question *question,
                            const struct ucm_parsed_question *other)
{
    const struct ucm_term *end = question->terms + question->term_count, *later = term + 1;
    while (later < end && later->key != term->key)
        later++;
    for (size_t i = 0; question->statement && later < end && i < other->term_count; i++) {
        const struct ucm_term *counterpart = &other->terms[i];
        bool first = term == question->terms;
        bool same_before = i == 0 ? first : !first && counterpart[-1].key == term[-1].key;
        if (counterpart->key == term->key && same_before &&
            (i + 1 == other->term_count || counterpart[1].key == term[1].key))
            return true;
    }
    return false;
}

struct surplus {
    enum veto veto;
    unsigned roles; /* a bit for each role that was left out */
    size_t count;
};

/* Removes the terms that `other` lacks and may lack, and objects to the rest. */
static struct surplus drop_surplus(struct ucm_parsed_question *question,
                                   const struct ucm_parsed_question *other, float similarity)
{
    struct surplus surplus = {.veto = NO_VETO};
    for (size_t i = 0; i < question->term_count;) {
        struct ucm_term *term = &question->terms[i];
        if (ucm_terms_count_key(question, term->key) <= ucm_terms_count_key(other, term->key) ||
            keeps_its_place(term, question, other)) {
            i++;
        } else if (surplus.count++ < MAX_LEFT_OUT &&
                   may_be_left_out(term, question, other, similarity)) {
            surplus.roles |= 1U << (term->optional || term->light ? UCM_ROLE_MILD : term->role);
            ucm_terms_remove(question, term);
        } else {
            surplus.veto = (enum veto)ucm_min(surplus.veto, veto_for(term, other));
            i++;
        }
    }
    return surplus;
}

/* One mild word in place of another is a changed word. */
const char *ucm_vocabulary_compare(struct ucm_parsed_question *a, struct ucm_parsed_question *b,
                                   float similarity)
{
    struct surplus ours = drop_surplus(a, b, similarity), theirs = drop_surplus(b, a, similarity);
    unsigned replaced = ours.roles & theirs.roles;
    enum veto veto = (enum veto)ucm_min(ours.veto, theirs.veto);
    if (veto != NO_VETO)
        return veto_words[veto];
    if (a->term_count != b->term_count)
        return "word";
    if (replaced & (1U << UCM_ROLE_PERSON | 1U << UCM_ROLE_SPEAKER))
        return "person";
    if (!a->chinese) /* there, a slight character may be half of a word */
        replaced &= ~(1U << UCM_ROLE_SLIGHT);
    return replaced ? "word" : NULL;
}
