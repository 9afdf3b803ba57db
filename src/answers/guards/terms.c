#include "answers/guards/terms.h"

#include "answers/guards/english.h"
#include "answers/guards/phrases.h"

enum { LONGEST_WITHOUT_OBJECT = 4 }; /* 怎么安装 */

struct reader {
    struct ucm_parsed_question *question;
    const struct ucm_word *word; /* the first of the phrase in hand */
    size_t left;                 /* words from there on */
    struct ucm_term next;        /* the marks that wait for the next term */
    struct ucm_term link;        /* the term that a waiting link becomes if nothing follows it */
    struct ucm_term *last, *subject;
    enum ucm_role previous;
    bool opening; /* nothing but politeness since the last pause */
    bool asked;   /* this sentence has had its question word */
    bool after_be, after_have, has_verb;
    bool awaits_to; /* "for dogs to eat" */
    bool in_place;  /* after 在, which a postposition may close */
    bool requested, converting, about_anyone, owned;
};

static struct ucm_term *append(struct reader *reader, struct ucm_term term)
{
    reader->last = &reader->question->terms[reader->question->term_count++];
    *reader->last = term;
    return reader->last;
}

/* A term that the grammar implies, which leaves the waiting marks for the next. */
static void imply(struct reader *reader, const char *key, enum ucm_role role)
{
    static const struct ucm_word implied;
    append(reader, (struct ucm_term){
                       .key = ucm_hash_ascii(key), .word = &implied, .role = role, .floats = true});
}

static enum ucm_voice voice_of(const struct reader *reader)
{
    if (reader->word->form != UCM_FORM_ED || reader->word->capital)
        return UCM_ACTIVE;
    if (reader->previous == UCM_ROLE_DEFINITE || reader->previous == UCM_ROLE_INDEFINITE ||
        reader->next.link > UCM_LINK_OR)
        return UCM_MODIFIER;
    if (reader->after_be)
        return UCM_PASSIVE;
    return reader->has_verb && !reader->after_have ? UCM_MODIFIER : UCM_ACTIVE;
}

static struct ucm_term *add(struct reader *reader, struct ucm_phrase phrase, enum ucm_role role)
{
    struct ucm_term *term = append(reader, reader->next);
    term->key = phrase.key;
    term->sense = phrase.sense;
    term->words = phrase.words;
    term->word = reader->word;
    term->role = role;
    term->voice = voice_of(reader);
    term->floats = role >= UCM_ROLE_ASK;
    term->optional = role == UCM_ROLE_MILD || role == UCM_ROLE_MILD_ADVERB;
    term->starts_phrase |= role == UCM_ROLE_PREPOSITION;
    if (term->word->form == UCM_FORM_ED && !term->word->capital && term->voice == UCM_ACTIVE)
        reader->question->tenses |= UCM_PAST;
    if (term->subject)
        reader->subject = term;
    reader->next =
        (struct ucm_term){.tense = term->tense,
                          .starts_phrase = role >= UCM_ROLE_PREPOSITION && role != UCM_ROLE_NUMBER};
    reader->opening = false;
    return term;
}

/* A link with nothing to link to: "what is it for", "log in to". */
static void strand_link(struct reader *reader)
{
    struct ucm_term *first = reader->question->terms;
    if (reader->next.link > UCM_LINK_OR && reader->last && first->floats && !first->link &&
        first->role < UCM_ROLE_ASK && reader->left == 0)
        first->link = reader->next.link;
    else if (reader->next.link > UCM_LINK_OWNED)
        append(reader, reader->link);
    reader->next.link = UCM_LINK_NONE;
}

/* Not "running containers". */
static bool is_bare_gerund(const struct ucm_word *word, size_t left)
{
    return left > 0 && word->form == UCM_FORM_ING &&
           (left == 1 || word[1].kind >= UCM_WORD_PAUSE || ucm_word_is(word + 1, "together") ||
            ucm_role_at(word + 1, left - 1) == UCM_ROLE_LINK);
}

/* In "keep pipes from freezing", keep and stop mean prevent. */
static void note_prevention(struct ucm_parsed_question *question)
{
    static const char *const verbs[] = {"keep", "stop", "prevent"};
    for (size_t i = question->term_count; i-- > 0;)
        if (ucm_word_is_among(question->terms[i].word, verbs, UCM_COUNT(verbs))) {
            question->terms[i].key = ucm_hash_ascii("prevent");
            question->terms[i].sense = 0;
            return;
        }
}

static void read_link(struct reader *reader, struct ucm_phrase phrase, enum ucm_link link)
{
    strand_link(reader);
    if (link == UCM_LINK_TO && reader->awaits_to) {
        reader->awaits_to = false;
        reader->next.starts_phrase = true;
        return;
    }
    if (link == UCM_LINK_TO && reader->converting)
        link = UCM_LINK_IN;
    if (link == UCM_LINK_FROM && is_bare_gerund(reader->word + 1, reader->left - 1))
        note_prevention(reader->question);
    reader->link = (struct ucm_term){.key = phrase.key,
                                     .word = reader->word,
                                     .words = phrase.words,
                                     .role = UCM_ROLE_PREPOSITION,
                                     .starts_phrase = true,
                                     .stranded = link != UCM_LINK_OR};
    reader->next.link = link;
    reader->next.starts_phrase = true;
    reader->in_place = reader->word->first == U'在';
    reader->owned |= link == UCM_LINK_OWNED;
    reader->opening = false;
}

static void read_pause(struct reader *reader)
{
    strand_link(reader);
    reader->next.starts_phrase = reader->next.after_pause = reader->opening = true;
    reader->after_be = reader->after_have = reader->has_verb = false;
    if (reader->word->kind == UCM_WORD_STOP)
        reader->asked = false;
}

/* An auxiliary that comes first makes a question of yes or no. */
static void note_inversion(struct reader *reader)
{
    bool starts_sentence = !reader->last || reader->word == reader->question->words ||
                           reader->word[-1].kind == UCM_WORD_STOP ||
                           reader->question->terms->link > UCM_LINK_OR;
    if (reader->opening && starts_sentence && !reader->asked &&
        reader->word->kind != UCM_WORD_HAN) {
        imply(reader, "whether", UCM_ROLE_ASK);
        reader->asked = true;
    }
}

static void read_auxiliary(struct reader *reader, enum ucm_tense tense)
{
    note_inversion(reader);
    if (tense != UCM_TENSELESS)
        reader->next.tense = tense;
    reader->question->tenses |= tense;
    reader->has_verb = reader->next.starts_phrase = true;
    reader->opening = false;
}

static void note_category(struct reader *reader)
{
    struct ucm_term *last = reader->last;
    if (last && last->floats && last->role == UCM_ROLE_CATEGORY)
        last->optional = true;
}

static void read_be(struct reader *reader, enum ucm_tense tense)
{
    note_category(reader);
    read_auxiliary(reader, tense);
    reader->after_be = reader->next.after_be = true;
}

static void read_do(struct reader *reader, struct ucm_phrase phrase)
{
    bool before_not = reader->left > 1 && ucm_word_is(reader->word + 1, "not");
    bool is_main_verb = reader->has_verb || reader->left == 1 || reader->next.link;
    if (is_main_verb && !before_not) {
        add(reader, phrase, UCM_ROLE_SYNONYM)->light =
            reader->left > 1 && ucm_word_is(reader->word + 1, "a");
        return;
    }
    note_category(reader);
    reader->next.subject = reader->asked || reader->opening;
    read_auxiliary(reader, (enum ucm_tense)phrase.row->detail);
}

static void read_have(struct reader *reader, struct ucm_phrase phrase)
{
    bool perfect = false;
    for (size_t i = 1; i < ucm_min(reader->left, reader->opening ? 6 : 4) && !reader->has_verb; i++)
        perfect |= reader->word[i].form == UCM_FORM_ED || ucm_word_is(reader->word + i, "been");
    if (perfect && reader->word->first == 'h') {
        read_auxiliary(reader, UCM_PAST);
        reader->after_have = true;
    } else if (reader->left == 1 && reader->subject && reader->subject > reader->question->terms &&
               !reader->subject->link && !reader->next.link) {
        reader->subject->link = UCM_LINK_IN; /* what a banana has is what is in it */
    } else {
        reader->question->tenses |= (unsigned)phrase.row->detail;
        add(reader, phrase, UCM_ROLE_SYNONYM);
    }
}

static void read_will(struct reader *reader)
{
    bool refuses = reader->last && ucm_word_is(reader->last->word, "why") && reader->left > 1 &&
                   ucm_word_is(reader->word + 1, "not");
    read_auxiliary(reader, refuses ? UCM_PRESENT : UCM_FUTURE);
}

static void read_modal(struct reader *reader, struct ucm_phrase phrase)
{
    reader->question->has_modal = true;
    reader->asked |= ucm_word_is(reader->word, "what");
    if (reader->word[phrase.words - 1].first == U'否')
        imply(reader, "whether", UCM_ROLE_ASK);
    read_auxiliary(reader, UCM_TENSELESS);
    bool after_topic = add(reader, phrase, UCM_ROLE_MODAL)->after_topic;
    reader->next.after_topic =
        after_topic || ucm_word_is(reader->word, "safe"); /* "X safe to eat" */
}

static bool praises_way(const struct ucm_word *word)
{
    static const char *const praise[] = {"best",     "good",      "proper",     "right",
                                         "correct",  "easy",      "easiest",    "simple",
                                         "simplest", "effective", "recommended"};
    return ucm_word_is_among(word, praise, UCM_COUNT(praise));
}

static void read_ask(struct reader *reader, struct ucm_phrase phrase, enum ucm_role role)
{
    if (reader->requested && reader->word->kind == UCM_WORD_HAN && phrase.words == reader->left &&
        reader->word->first == U'吗')
        return;
    struct ucm_term *last = reader->last;
    if (role == UCM_ROLE_ASK_HOW && last && reader->word->first == 'w' && praises_way(last->word))
        last->optional = last->floats = true;
    bool after_topic = last && reader->word->kind == UCM_WORD_HAN && role != UCM_ROLE_ASK;
    add(reader, phrase, role);
    reader->next.after_topic = after_topic;
    reader->question->asks_how |= role == UCM_ROLE_ASK_HOW;
    reader->question->asks_way |=
        phrase.key == ucm_hash_ascii("how") || phrase.key == ucm_hash_ascii("fix");
    reader->after_be &= role != UCM_ROLE_ASK_HOW;
    /* A long frame that ends in I, you or to has used up its auxiliary. */
    reader->has_verb |= phrase.words > 2 && reader->word[phrase.words - 1].length <= 3;
    reader->question->tenses |= (unsigned)phrase.row->detail;
    reader->asked = true;
}

/* "Should you" and "can you freeze" are not about the listener, as "can you read" may be. */
static bool means_anyone(const struct reader *reader)
{
    static const char *const deeds[] = {"freeze", "eat",  "drink", "microwave", "reheat",
                                        "wash",   "cook", "bake",  "wear",      "recycle"};
    const struct ucm_word *word = reader->word;
    if (!ucm_word_is(word, "you") || reader->previous != UCM_ROLE_MODAL || reader->left < 3)
        return false;
    return (ucm_word_is(word - 1, "should") && !ucm_word_is(word + 1, "be")) ||
           ucm_word_is_among(word + 1, deeds, UCM_COUNT(deeds));
}

static void read_person(struct reader *reader, struct ucm_phrase phrase, enum ucm_role role)
{
    if (means_anyone(reader)) {
        reader->about_anyone = true;
        phrase.key = ucm_hash_ascii("i");
        role = UCM_ROLE_SPEAKER;
    } else if (reader->about_anyone && role == UCM_ROLE_SPEAKER) {
        imply(reader, "you", UCM_ROLE_PERSON);
    } else if (reader->about_anyone && ucm_word_is(reader->word, "your")) {
        phrase.key = ucm_hash_ascii("my");
        role = UCM_ROLE_SPEAKER;
    }
    add(reader, phrase, role);
}

static void read_postposition(struct reader *reader, struct ucm_phrase phrase)
{
    struct ucm_term *last = reader->last;
    if (last && last->role == UCM_ROLE_PLATFORM && last->word + last->words == reader->word)
        last->link = UCM_LINK_IN;
    else
        add(reader, phrase, UCM_ROLE_SLIGHT)->optional = reader->in_place;
    reader->in_place = false;
}

/* "Python: how to ...". Unless the verb has an object of its own, that word is its object. */
static void note_setting(struct ucm_term *platform, const struct ucm_word *next, size_t left)
{
    enum ucm_role role = ucm_role_at(next, left);
    bool before_how = !platform->link && left > LONGEST_WITHOUT_OBJECT &&
                      (role == UCM_ROLE_ASK_HOW || role == UCM_ROLE_ANYONE);
    if (before_how && next->kind == UCM_WORD_HAN)
        platform->link = UCM_LINK_SOFT;
    else if (before_how || next->kind == UCM_WORD_PAUSE)
        platform->link = UCM_LINK_IN;
}

static void read_content(struct reader *reader, struct ucm_phrase phrase, enum ucm_role role)
{
    struct ucm_parsed_question *question = reader->question;
    struct ucm_term *last = reader->last;
    if (role == UCM_ROLE_PLATFORM && last && !reader->next.link && reader->left > 1 &&
        last->word[last->words ? last->words - 1 : 0].first == U'用' &&
        last->role == UCM_ROLE_SYNONYM) {
        question->term_count--; /* 用 is "with" here */
        reader->next.link = UCM_LINK_WITH;
    }
    bool after_auxiliary = reader->previous >= UCM_ROLE_BE || reader->previous == UCM_ROLE_MODAL;
    bool inverted = after_auxiliary && reader->asked && last && last->floats;
    struct ucm_term *term = add(reader, phrase, role);
    if (reader->previous == UCM_ROLE_WHAT && reader->left > 1 && role != UCM_ROLE_NUMBER) {
        enum ucm_role next = ucm_role_at(reader->word + 1, reader->left - 1);
        term->floats |= next == UCM_ROLE_BE || next == UCM_ROLE_DO;
    }
    term->floats |= (role == UCM_ROLE_NEGATION && inverted) || role == UCM_ROLE_MENTION;
    term->optional |=
        role == UCM_ROLE_VAGUE && reader->left > 1 && reader->word[1].form == UCM_FORM_S;
    term->optional |= role == UCM_ROLE_MENTION && phrase.row->fit >= UCM_CLOSING;
    term->light = role == UCM_ROLE_LIGHT && !term->word->capital &&
                  reader->previous != UCM_ROLE_DEFINITE &&
                  reader->previous != UCM_ROLE_INDEFINITE && reader->left > 1;
    if (role == UCM_ROLE_PLATFORM && term == question->terms && reader->left > phrase.words)
        note_setting(term, reader->word + phrase.words, reader->left - phrase.words);
    if (role == UCM_ROLE_COMPARISON && phrase.row->detail)
        read_link(reader, phrase, (enum ucm_link)phrase.row->detail);
    question->about_words |= role == UCM_ROLE_MENTION;
    question->compares |= role == UCM_ROLE_COMPARISON;
    question->names_agent |= role == UCM_ROLE_AGENT;
}

static void read_phrase(struct reader *reader, struct ucm_phrase phrase, enum ucm_role role)
{
    const struct ucm_word *end = reader->word + phrase.words - 1;
    if (phrase.words > 1 && (role == UCM_ROLE_MODAL || ucm_role_asks(role)))
        reader->awaits_to = ucm_word_is(end, "for") || ucm_word_is(end, "causes");
    switch (role) {
    case UCM_ROLE_REQUEST:
        reader->requested = true;
        break;
    case UCM_ROLE_FILLER:
        reader->asked |= phrase.row->fit == UCM_OPENING && phrase.words > 1;
        break;
    case UCM_ROLE_CONVERT:
        reader->converting = true;
        break;
    case UCM_ROLE_WHAT:
        reader->asked = true;
        /* fall through */
    case UCM_ROLE_DEFINITE:
    case UCM_ROLE_INDEFINITE:
        reader->next.indefinite = role == UCM_ROLE_INDEFINITE;
        reader->next.starts_phrase = true;
        reader->opening = false;
        break;
    case UCM_ROLE_ANYONE:
        reader->about_anyone = true;
        read_ask(reader, phrase, UCM_ROLE_ASK_HOW);
        break;
    case UCM_ROLE_ASK:
    case UCM_ROLE_ASK_HOW:
    case UCM_ROLE_ASK_WHO:
        read_ask(reader, phrase, role);
        break;
    case UCM_ROLE_MODAL:
        read_modal(reader, phrase);
        break;
    case UCM_ROLE_PERSON:
    case UCM_ROLE_SPEAKER:
        read_person(reader, phrase, role);
        break;
    case UCM_ROLE_LISTING:
        if (!reader->owned)
            add(reader, phrase, UCM_ROLE_ASK);
        break;
    case UCM_ROLE_POSTPOSITION:
        read_postposition(reader, phrase);
        break;
    case UCM_ROLE_BE:
        read_be(reader, (enum ucm_tense)phrase.row->detail);
        break;
    case UCM_ROLE_DO:
        read_do(reader, phrase);
        break;
    case UCM_ROLE_HAVE:
        read_have(reader, phrase);
        break;
    case UCM_ROLE_WILL:
        read_will(reader);
        break;
    case UCM_ROLE_LINK:
        read_link(reader, phrase, (enum ucm_link)phrase.row->detail);
        break;
    default:
        read_content(reader, phrase, role);
    }
}

/* The 能不能 and 有没有 of a question of yes or no. */
static bool asks_both_ways(const struct ucm_word *word, size_t left)
{
    return left > 2 && word->kind == UCM_WORD_HAN && word[2].first == word->first &&
           (word[1].first == U'不' || word[1].first == U'没');
}

static size_t read_next(struct reader *reader)
{
    struct ucm_phrase phrase = {.words = 1};
    enum ucm_role role = UCM_ROLE_FILLER;
    if (reader->word->kind >= UCM_WORD_PAUSE) {
        read_pause(reader);
    } else if (ucm_word_is(reader->word, UCM_ENGLISH_OWNER)) {
        read_link(reader, phrase, UCM_LINK_OWNED);
    } else {
        size_t before = reader->question->word_count - reader->left;
        role = ucm_phrase_next(reader->word, before, reader->left, reader->opening, &phrase);
        if (role != UCM_ROLE_REQUEST && asks_both_ways(reader->word, reader->left)) {
            imply(reader, "whether", UCM_ROLE_ASK);
            return 2;
        }
        read_phrase(reader, phrase, role);
    }
    reader->previous = role;
    return phrase.words;
}

void ucm_terms_read(struct ucm_parsed_question *question)
{
    struct reader reader = {.question = question,
                            .word = question->words,
                            .left = question->word_count,
                            .next.starts_phrase = true,
                            .opening = true};
    while (reader.left > 0) {
        size_t taken = read_next(&reader);
        reader.word += taken;
        reader.left -= taken;
    }
    strand_link(&reader);
}
