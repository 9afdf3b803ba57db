/* Rotary position embedding over an engine's pages: keys at other positions, and attention that
 * caps distances. For UCM's own Python package, which checks the arguments. */
#ifndef UCM_ROPE_ROPE_H
#define UCM_ROPE_ROPE_H

#include "ucm/base.h"

#define UCM_ROPE_TILE 64 /* keys */

/* An element's place in its page is the sum of one of each. */
struct ucm_packing {
    const int *heads, *tokens, *channels;
};

/* A head's channels are taken as head_size / 2 pairs, of which those without RoPE turn by 0. A turn
 * is each pair's cosine and then each pair's sine. */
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
    int window;     /* a key that is further back counts as this far */
    int most_lanes; /* of the kernels' vectors */
};

/* Each token attends to its request's keys up to its own position, which are in the pages. */
struct ucm_rope_batch {
    const int *starts;    /* each request's first token, and then the end of the last */
    const int *positions; /* which rise within a request, and may have gaps */
    const float *scales;  /* of each token's logits */
    const int *table;
    int table_stride, requests;
};

/* `queries` and `output` are [token][query head][channel]. */
UCM_API int ucm_private_rope_attend(const struct ucm_rope_model *model,
                                    const struct ucm_rope_batch *batch, int layer,
                                    const float *queries, float *output);

/* Gives the KV in those slots as [token][KV head][channel], with each key moved on by its shift. */
UCM_API void ucm_private_rope_read(const struct ucm_rope_model *model, int layer,
                                   const int64_t *slots, const int *shifts, size_t count,
                                   float *keys, float *values);

#endif
