/* Finds the next phrase of a question, where its neighbours decide what it is. */
#ifndef UCM_ANSWERS_GUARDS_PHRASES_H
#define UCM_ANSWERS_GUARDS_PHRASES_H

#include "answers/guards/lexicon.h"

/* Makes "turn off the light" of "turn the light off". */
void ucm_phrases_join_particles(struct ucm_word *words, size_t count);

/* `before` words precede `word`, and `left`, at least 1, start with it. A number or an unknown word
 * is a phrase with no row. */
enum ucm_role ucm_phrase_next(const struct ucm_word *word, size_t before, size_t left, bool opening,
                              struct ucm_phrase *phrase);

#endif
