/* The exchanges of two neighbouring runs of terms that keep a question's meaning. */
#ifndef UCM_ANSWERS_GUARDS_ORDER_SWAPS_H
#define UCM_ANSWERS_GUARDS_ORDER_SWAPS_H

#include "answers/guards/terms.h"

/* One question has X then Y at `start`, where the other has Y then X. */
struct ucm_swap {
    struct ucm_parsed_question *question, *other;
    size_t start, x_length, y_length;
    struct ucm_term *x, *y, *other_x, *other_y;
};

/* If a rule allows it, gives X and Y the marks that they will need once exchanged. */
bool ucm_swap_allow(const struct ucm_swap *swap);

#endif
