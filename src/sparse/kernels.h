/* Sparse attention's work on one KV head of one block. The plain and the SIMD kernels are the same
 * source at different widths, and agree but for rounding. */
#ifndef UCM_SPARSE_KERNELS_H
#define UCM_SPARSE_KERNELS_H

#include "sparse/element.h"
#include "sparse/types.h"

#include <stdbool.h>
#include <stddef.h>

/* Arrays that have a number for each block are padded to a multiple of this. */
#define UCM_SPARSE_PADDING 8

/* A head's softmax over a block is weights[i] * exp(peaks[i]), before it is normalised. Each query
 * head's pair lies `stride` after that of the one before. */
struct ucm_masses {
    float *peaks, *weights;
    size_t stride;
};

/* `keys` is a head's place in a page. `queries` is [count][head_size]. */
struct ucm_sparse_kernels {
    /* Adds each channel's keys, or their magnitudes, to its total. */
    void (*add_channels)(const struct ucm_sparse_model *model, const char *keys, bool magnitudes,
                         float *totals);
    void (*summarise)(const struct ucm_sparse_model *model, const char *keys,
                      const void *calibration, void *summary);
    void (*hash_query)(const struct ucm_sparse_model *model, const float *query, uint32_t *signs);

    void (*weigh_keys)(const struct ucm_sparse_model *model, const char *keys, int tokens,
                       const float *queries, int count, struct ucm_masses masses);
    /* For SKETCH and PRUNED. */
    void (*weigh_summary)(const struct ucm_sparse_model *model, const void *summary,
                          const void *calibration, const float *queries, int count,
                          struct ucm_masses masses);
    float (*score_mean)(const struct ucm_sparse_model *model, const void *summary,
                        const float *query);
    /* The fewest bits in which one of the keys differs. */
    int (*distance)(const struct ucm_sparse_model *model, const void *summary,
                    const uint32_t *signs);

    /* Adds one query head's share of attention to each block's score. Overwrites its weights. */
    void (*add_shares)(struct ucm_masses masses, size_t padded_blocks, float *scores);
    /* How many of the ranks are `least` or more. */
    int (*count_at_least)(const int32_t *ranks, size_t padded_count, int32_t least);
};

const struct ucm_sparse_kernels *ucm_sparse_kernels(const struct ucm_sparse_model *model);

extern const struct ucm_sparse_kernels ucm_sparse_plain_kernels;
/* To be used only where ucm_sparse_kernels gives them. */
extern const struct ucm_sparse_kernels ucm_sparse_simd_kernels;

static inline size_t ucm_element_bytes(const struct ucm_sparse_model *model)
{
    return model->dtype == UCM_FLOAT32 ? 4 : 2;
}

/* An integer that sorts in the same order as the score. */
static inline int32_t ucm_sort_key_of(float score)
{
    uint32_t bits = ucm_bits_of_float(score);
    return bits >> 31 ? -(int32_t)(bits & INT32_MAX) : (int32_t)bits;
}

#endif
