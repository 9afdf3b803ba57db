/* One thread's piece of attention: some queries of one KV head, over a span of its keys. */
#ifndef UCM_ROPE_SPAN_H
#define UCM_ROPE_SPAN_H

#include "rope/rope.h"

/* An unfinished softmax: row r is mixed[r] / weights[r], and weighs weights[r] * exp(peaks[r])
 * beside other spans. */
struct ucm_partial_softmax {
    float *mixed, *peaks, *weights;
};

/* A row is one query head of one token. Queries are scaled, and in the model's `order`. */
struct ucm_rope_span {
    const struct ucm_rope_model *model;
    const char *cache;
    const int *table; /* the request's row */
    int head, rows;
    int first_key, end_key; /* the first is a multiple of UCM_ROPE_TILE */
    const int *positions;   /* for each row */
    const float *near;      /* as they were given */
    const float *far;       /* as at position `window`, where that is behind their own */
    float *tiles;           /* room for three of UCM_ROPE_TILE vectors */
    struct ucm_partial_softmax result;
};

void ucm_attend_span_plain(const struct ucm_rope_span *span);
void ucm_attend_span_simd(const struct ucm_rope_span *span);
void ucm_attend_span_wide(const struct ucm_rope_span *span); /* x86 only */

#endif
