/* Cuts text into words, numbers and signs. A Chinese character counts as a word. */
#ifndef UCM_ANSWERS_GUARDS_WORDS_H
#define UCM_ANSWERS_GUARDS_WORDS_H

#include "base/util.h"

enum ucm_word_kind {
    UCM_WORD_LETTERS,
    UCM_WORD_HAN,
    UCM_WORD_DIGITS,
    UCM_WORD_IDENTIFIER, /* foo_bar, fooBar, a.txt, /tmp, -r */
    UCM_WORD_FOREIGN,    /* of a script that we have no rules for */
    UCM_WORD_SIGN,
    UCM_WORD_PAUSE,
    UCM_WORD_STOP,
};

enum ucm_word_form { UCM_FORM_PLAIN, UCM_FORM_S, UCM_FORM_ING, UCM_FORM_ED };

/* The material of a question, as against its wording. */
enum ucm_verbatim { UCM_PROSE, UCM_PASSAGE, UCM_QUOTED };

enum { UCM_GAP_NONE, UCM_GAP_SPACE, UCM_GAP_LINE };

struct ucm_word {
    uint64_t spelling, folded, stem; /* hashes: as written, in lower case, and uninflected */
    uint64_t unprefixed;             /* the stem less un-, non- or the like; 0 if it has none */
    uint32_t first;                  /* code point, in lower case */
    uint16_t length;                 /* in code points */
    uint16_t gap;                    /* before it; a line's indent is added to UCM_GAP_LINE */
    enum ucm_word_kind kind;
    enum ucm_word_form form;
    enum ucm_verbatim verbatim;
    bool opens_quote;
    bool capital; /* has one that the start of a sentence does not explain */
    bool superlative;
};

#define UCM_HASH_START UINT64_C(0x243f6a8885a308d3)

static inline uint64_t ucm_hash_add(uint64_t hash, uint64_t value)
{
    hash = (hash ^ value) * UINT64_C(0x9e3779b97f4a7c15);
    hash = (hash ^ hash >> 32) * UINT64_C(0xd1342543de82ef95);
    return hash ^ hash >> 29;
}

static inline uint64_t ucm_hash_ascii(const char *text)
{
    uint64_t hash = UCM_HASH_START;
    while (*text)
        hash = ucm_hash_add(hash, (unsigned char)*text++);
    return hash;
}

static inline bool ucm_word_is(const struct ucm_word *word, const char *lower_case)
{
    return word->folded == ucm_hash_ascii(lower_case);
}

static inline bool ucm_word_is_among(const struct ucm_word *word, const char *const *choices,
                                     size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (ucm_word_is(word, choices[i]))
            return true;
    return false;
}

static inline bool ucm_word_is_sign(const struct ucm_word *word, const char *signs)
{
    return word->kind >= UCM_WORD_SIGN && word->first > 0 && word->first < 0x80 &&
           strchr(signs, (int)word->first);
}

/* `words` needs room for one a byte. Returns how many there are, less final punctuation. */
size_t ucm_words_read(const char *text, size_t bytes, struct ucm_word *words);

#endif
