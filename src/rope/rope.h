/* Rotary position embedding over an engine's pages: keys at other positions, and attention that
 * caps distances. */
#ifndef UCM_ROPE_ROPE_H
#define UCM_ROPE_ROPE_H

#include "python_abi.h"

#define UCM_ROPE_TILE 64 /* keys */

/* An element's offset in its page is heads[h] + tokens[t] + channels[c]. */
struct ucm_packing {
    const int *heads, *tokens, *channels;
};

/* A head's channels are taken as head_size / 2 pairs; those without RoPE rotate by 0. A turn is the
 * rotation for one position: each pair's cosine, and then each pair's sine. */
struct ucm_rope_model {
    char *const *caches; /* for each layer, the page of block 0 */
    struct ucm_packing keys, values;
    const int *order;          /* each pair's first channel, and then each pair's second */
    const float *turns;        /* by each position below TILE, and then by each multiple of TILE */
    const float *tile_columns; /* the first TILE of those, transposed */
    int64_t page_stride;       /* in bytes */
    int dtype;                 /* an enum ucm_dtype, of the pages */
    int block_tokens, head_size, kv_heads, query_heads;
    int key_tokens_adjoin, value_channels_adjoin;
    int window;    /* a key that is further back counts as this far */
    int max_lanes; /* floats in a SIMD vector of the kernels */
};

/* Each token attends to its request's keys up to its own position, which are in the pages. */
struct ucm_rope_batch {
    const int *starts;    /* each request's first token, and then the end of the last */
    const int *positions; /* which rise within a request, and may have gaps */
    const float *scales;  /* of each token's logits */
    const int *table;
    int table_stride, requests;
};

#endif
