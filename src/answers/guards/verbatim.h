/* Quotations, code and passages to work on, in which no rewording is allowed. */
#ifndef UCM_ANSWERS_GUARDS_VERBATIM_H
#define UCM_ANSWERS_GUARDS_VERBATIM_H

#include "answers/guards/terms.h"

/* Marks the words of code and passages; those in quotes are marked already. */
void ucm_verbatim_mark(struct ucm_word *words, size_t count);

/* Whether `other` has each marked run of `question`, letter for letter and in the same order. */
bool ucm_verbatim_kept(const struct ucm_parsed_question *question,
                       const struct ucm_parsed_question *other);

#endif
