/* Compares which terms two questions have, whatever their order. */
#ifndef UCM_ANSWERS_GUARDS_VOCABULARY_H
#define UCM_ANSWERS_GUARDS_VOCABULARY_H

#include "answers/guards/terms.h"

/* Returns a veto; or NULL, having removed what only one has, so that both have the same terms. */
const char *ucm_vocabulary_compare(struct ucm_parsed_question *a, struct ucm_parsed_question *b,
                                   float similarity);

size_t ucm_terms_count_key(const struct ucm_parsed_question *question, uint64_t key);
size_t ucm_terms_count_role(const struct ucm_parsed_question *question, enum ucm_role role);
struct ucm_term *ucm_terms_find(const struct ucm_parsed_question *question, uint64_t key);

/* The next term takes over its marks: "of my car" leaves "of car", "the price of X" leaves "X". */
void ucm_terms_remove(struct ucm_parsed_question *question, struct ucm_term *term);

#endif
