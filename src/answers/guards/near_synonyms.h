/* Words that share only one of their senses, such as "keep" and "last". */
#ifndef UCM_ANSWERS_GUARDS_NEAR_SYNONYMS_H
#define UCM_ANSWERS_GUARDS_NEAR_SYNONYMS_H

#include "answers/guards/terms.h"

/* Makes synonyms of two such words, where each question has one. The rest of the questions must
 * then be the same, which is what picks the sense. */
void ucm_join_near_synonyms(struct ucm_parsed_question *a, struct ucm_parsed_question *b);

#endif
