/* English contractions and inflections. Words come in lower-case ASCII. */
#ifndef UCM_ANSWERS_GUARDS_ENGLISH_H
#define UCM_ANSWERS_GUARDS_ENGLISH_H

#include "answers/guards/words.h"

/* The word that a possessive ending becomes. */
#define UCM_ENGLISH_OWNER "'s"

struct ucm_contraction {
    const char *first;  /* NULL: the word as it was written */
    const char *second; /* NULL: there is one word only */
};

/* `clitic` is what follows an apostrophe, and may be empty. */
bool ucm_english_is_clitic(const char *clitic);
struct ucm_contraction ucm_english_expand(const char *text, const char *clitic);

/* Sets the word's stem, form, unprefixed and superlative. An empty text leaves them. */
void ucm_english_inflection(const char *text, struct ucm_word *word);

#endif
