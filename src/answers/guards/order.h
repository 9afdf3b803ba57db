/* Tells a change of word order that keeps the meaning from one that swaps roles. */
#ifndef UCM_ANSWERS_GUARDS_ORDER_H
#define UCM_ANSWERS_GUARDS_ORDER_H

#include "answers/guards/terms.h"

/* The two have the same terms. Returns whether known moves lead from one order to the other; if
 * so, the terms are left in one order, and can be compared in pairs. */
bool ucm_order_align(struct ucm_parsed_question *a, struct ucm_parsed_question *b);

#endif
