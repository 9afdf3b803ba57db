/* The words and phrases that the guards know, and the part that each plays in a question. */
#ifndef UCM_ANSWERS_GUARDS_LEXICON_H
#define UCM_ANSWERS_GUARDS_LEXICON_H

#include "answers/guards/words.h"

/* The order matters: code tests ranges. */
enum ucm_role {
    /* These become terms, which the other question must have too. */
    UCM_ROLE_UNKNOWN,
    UCM_ROLE_SYNONYM,
    UCM_ROLE_ALIAS,     /* one name among several for a thing */
    UCM_ROLE_PLATFORM,  /* one works in, on or with it alike */
    UCM_ROLE_CASED,     /* another word when it has a capital */
    UCM_ROLE_CONTAINER, /* a glass of wine is no wine glass */
    UCM_ROLE_CATEGORY,  /* adds nothing in "which city is ..." */
    UCM_ROLE_TITLE,     /* stands before or after a name: River Thames */
    UCM_ROLE_MONTH,
    UCM_ROLE_SYLLABLE,    /* one spelling of a sound in a foreign name: 约翰·史密斯 */
    UCM_ROLE_SLIGHT,      /* a long statement may lack it */
    UCM_ROLE_LIGHT,       /* often adds nothing: "get connected", "look blue" */
    UCM_ROLE_AGENT,       /* "the author of" stands for "wrote" */
    UCM_ROLE_MENTION,     /* makes the question one about its own words */
    UCM_ROLE_TEXT_TASK,   /* what follows is material to work on */
    UCM_ROLE_PREPOSITION, /* or a conjunction; it opens a phrase that may move */
    UCM_ROLE_NUMBER,
    UCM_ROLE_NEGATION,
    UCM_ROLE_PERSON,
    UCM_ROLE_SPEAKER,
    UCM_ROLE_VAGUE, /* mild before a plural: "the main causes", but "the main function" */
    UCM_ROLE_MILD,  /* one side may lack it */
    /* These terms may stand anywhere. */
    UCM_ROLE_ASK,
    UCM_ROLE_ASK_HOW, /* how, where, when: "can I" and "my" add nothing to these */
    UCM_ROLE_ASK_WHO,
    UCM_ROLE_MEASURE,
    UCM_ROLE_COMPARISON,
    UCM_ROLE_MODAL,
    UCM_ROLE_ADVERB,
    UCM_ROLE_MILD_ADVERB,
    /* These are grammar: they mark other terms, or nothing. */
    UCM_ROLE_FILLER,
    UCM_ROLE_DEFINITE,
    UCM_ROLE_INDEFINITE,
    UCM_ROLE_WHAT,
    UCM_ROLE_REQUEST,      /* "can you", if a request follows */
    UCM_ROLE_ANYONE,       /* "how do you", which is not about the listener */
    UCM_ROLE_CONVERT,      /* its "to" is the "in" of "what is 5 km in miles" */
    UCM_ROLE_LISTING,      /* asks for kinds, unless it follows "X's Y" */
    UCM_ROLE_POSTPOSITION, /* "in", after its noun */
    UCM_ROLE_BE,
    UCM_ROLE_DO,
    UCM_ROLE_HAVE,
    UCM_ROLE_WILL,
    UCM_ROLE_LINK,
};

/* How a term hangs on what comes before it. Prepositions come last. */
enum ucm_link {
    UCM_LINK_NONE,
    UCM_LINK_OWNED, /* follows 's or 的 */
    UCM_LINK_SOFT,  /* a Chinese marker that is often left out */
    UCM_LINK_AND,
    UCM_LINK_OR,
    UCM_LINK_OF,
    UCM_LINK_BETWEEN,
    UCM_LINK_ABOUT,
    UCM_LINK_IN,
    UCM_LINK_ON,
    UCM_LINK_AT,
    UCM_LINK_FOR,
    UCM_LINK_TO,
    UCM_LINK_FROM,
    UCM_LINK_WITH,
    UCM_LINK_BY,
};

enum ucm_tense { UCM_TENSELESS = 0, UCM_PRESENT = 1, UCM_PAST = 2, UCM_FUTURE = 4 };

/* Where two phrases of one length fit, the later kind wins. */
enum ucm_fit { UCM_INFLECTED, UCM_ANYWHERE, UCM_CLOSING, UCM_OPENING, UCM_FITS };

/* In `groups`, a semicolon ends a group of phrases that mean the same, and a comma ends a phrase.
 * A phrase is slots with spaces between. A slot is choices with slashes between, and a final ?
 * makes it optional. A phrase that starts with ~ is narrower: it equals the group's plain phrases,
 * but other narrow ones only in a statement. One that starts with ^ has the sense of the last.
 * Groups that start with the same phrase are one group; a colon before that phrase makes it only a
 * name. */
struct ucm_lexicon_row {
    enum ucm_role role;
    enum ucm_fit fit;
    int detail; /* a verb's tense, or the link that the phrase is or ends with */
    const char *groups;
};

/* Each ends with a row that has no groups. */
extern const struct ucm_lexicon_row ucm_english_grammar[], ucm_english_words[], ucm_chinese_words[];

struct ucm_phrase {
    const struct ucm_lexicon_row *row; /* NULL if none fits */
    uint64_t key;                      /* of its group; a single word's is its stem */
    uint32_t sense;                    /* 0 unless it is narrower than its group */
    uint32_t words;
};

/* The longest phrase that the words start with. Any thread may call. */
struct ucm_phrase ucm_lexicon_find(const struct ucm_word *words, size_t count, bool opening);

static inline enum ucm_role ucm_role_at(const struct ucm_word *words, size_t count)
{
    const struct ucm_lexicon_row *row = ucm_lexicon_find(words, count, false).row;
    return row ? row->role : UCM_ROLE_UNKNOWN;
}

static inline bool ucm_role_asks(enum ucm_role role)
{
    return (role >= UCM_ROLE_ASK && role <= UCM_ROLE_ASK_WHO) || role == UCM_ROLE_WHAT ||
           role == UCM_ROLE_ANYONE || role == UCM_ROLE_LISTING;
}

#endif
