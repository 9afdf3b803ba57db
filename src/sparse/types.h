/* What sparse attention's kernels work on. The CUDA kernels read these structs as they are, with
 * every pointer leading to the GPU's memory, so this header includes nothing. */
#ifndef UCM_SPARSE_TYPES_H
#define UCM_SPARSE_TYPES_H

#define UCM_SPARSE_MAX_HEAD_SIZE 256
#define UCM_SPARSE_MAX_BLOCK_TOKENS 1024
#define UCM_SPARSE_MAX_VOTES 64
#define UCM_SPARSE_STRIP 16 /* divides the size of every block and head */
#define UCM_SPARSE_UNIT_ALIGNMENT 8
#define UCM_SPARSE_HASH_ROUNDS 3
/* A sketched key is lowest + step * code, so its logit is query . lowest + (query * step) . code.
 * The factors query * step of a group are rounded to bytes, with the largest at this magnitude. */
#define UCM_SPARSE_TOP_FACTOR 127

/* A block's summary has `head_bytes` for each KV head. With d channels and B tokens:
 *
 * SKETCH  for each `group_tokens`: fp16 lowest[d], fp16 step[d], u32 codes[d * bits / 32][group].
 *         A word has one token's codes for adjacent channels: the i-th is in byte i % 4, at bit
 *         i / 4 * bits, so that one shift and one mask leave four channels in a byte each.
 * MEAN    fp16 mean[d]
 * HASH    u32 signs[hash_bits / 32][B] of the centred keys, after a fixed rotation
 * PRUNED  fp16 means[channels][unit_stride], each of `merge` adjacent tokens
 *
 * A request's first summary is its calibration: for HASH its fp16 mean key, and for PRUNED the u8
 * numbers of the channels that it keeps. That of block b follows at b + 1. */
enum ucm_summary { UCM_SKETCH, UCM_MEAN, UCM_HASH, UCM_PRUNED };

enum ucm_dtype { UCM_FLOAT32, UCM_FLOAT16, UCM_BFLOAT16 };

struct ucm_sparse_model {
    char *const *caches; /* for each layer, the page of block 0 */
    /* A key's offset in its page, in elements, is the sum of its head's, token's and channel's. */
    const int *head_offsets, *token_offsets, *channel_offsets;
    long long page_stride; /* in bytes */
    int dtype;             /* of keys and queries */
    int block_tokens, head_size, kv_heads, query_heads;
    int tokens_adjoin; /* token_offsets[t] is t */
    float scale;       /* of the logits */
    int summary, bits, channels, merge;
    int votes;    /* the latest queries that a score counts */
    int is_plain; /* uses the plain C kernels, without SIMD */

    /* Set by ucm_private_sparse_measure. */
    int group_tokens, hash_bits, unit_stride, head_bytes;
    int page_summaries; /* Summaries lie in pages of the KV cache, this many to each. */
};

/* A request that decodes one token in this step. It attends to all blocks but those from `first`
 * up to `end`, which are full, and of which it keeps `keep`. */
struct ucm_sparse_row {
    const int *pages; /* the engine's blocks that hold its summaries */
    float *queries;   /* [layer][votes][query_heads][head_size], scaled */
    float *scores;    /* [layer][end] */
    int *chosen;      /* [layer][keep]: a block of its own, or ~ the engine's block that has it */
    int input;        /* an index in the batch's `inputs` */
    int length;       /* in tokens, with the new one */
    int first, end, keep;
    int summarised; /* the blocks that earlier steps have summarised */
    int step;       /* how many of its queries were observed before this one */
    int picks;      /* whether selection fills `chosen`, or only `scores` */
};

/* Where the engine's batch has a request's block table and its new token. */
struct ucm_sparse_input {
    int table_row, token;
};

struct ucm_sparse_batch {
    const struct ucm_sparse_row *rows;
    const struct ucm_sparse_input *inputs;
    const int *table; /* the engine's block table */
    int table_stride, count;
};

#endif
