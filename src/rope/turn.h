/* Turns one head's vector, whose channels are in the model's `order`. */
#ifndef UCM_ROPE_TURN_H
#define UCM_ROPE_TURN_H

#include "rope/rope.h"

static inline const float *ucm_turn_to_tile(const struct ucm_rope_model *model, int tile)
{
    return model->turns + (ptrdiff_t)(UCM_ROPE_TILE + tile) * model->head_size;
}

static inline void ucm_turn(float *restrict to, const float *restrict from,
                            const float *restrict turn, float direction, size_t pairs)
{
    for (size_t pair = 0; pair < pairs; pair++) {
        float x = from[pair], y = from[pairs + pair];
        float cosine = turn[pair], sine = direction * turn[pairs + pair];
        to[pair] = x * cosine - y * sine;
        to[pairs + pair] = y * cosine + x * sine;
    }
}

/* `positions` may be negative. `spare` has room for a vector. */
static inline void ucm_turn_by(const struct ucm_rope_model *model, float *vector, int positions,
                               float *spare)
{
    float direction = positions < 0 ? -1 : 1;
    int distance = positions < 0 ? -positions : positions;
    const float *within_tile =
        model->turns + (ptrdiff_t)(distance % UCM_ROPE_TILE) * model->head_size;
    size_t pairs = (size_t)model->head_size / 2;
    ucm_turn(spare, vector, within_tile, direction, pairs);
    ucm_turn(vector, spare, ucm_turn_to_tile(model, distance / UCM_ROPE_TILE), direction, pairs);
}

#endif
