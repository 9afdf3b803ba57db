#ifndef UCM_RECORD_LAYOUT_H
#define UCM_RECORD_LAYOUT_H

#include "ucm/store.h"

#include <stdatomic.h>

#define UCM_RECORD_FORMAT 2 /* the one that is written */

struct ucm_layout {
    atomic_uint handle_kind;
    atomic_uint references;
    uint32_t format;
    uint32_t secret; /* its place in a store's keyring */
    uint32_t part_count, record_blocks, shard_count;
    struct ucm_part *parts;
    uint64_t *segment_bytes;
    /* These two have an entry past the last shard. */
    uint32_t *first_segment;
    uint64_t *shard_offset; /* the bytes of one block's earlier shards */
    struct ucm_shard_shape *shapes;

    /* The same blocks as other writers store them: with another number of heads a rank, with the
     * second secret, or in format 1. Such a layout has the parts that overlap ours, and no shapes.
     */
    struct ucm_layout *next_split;
    _Atomic(const struct ucm_layout *) latest_split; /* that a load found below Cache */
    atomic_bool latest_was_raw;
};

struct ucm_layout *ucm_layout_retain(const struct ucm_layout *layout);
void ucm_layout_release(struct ucm_layout *layout);

static inline uint64_t ucm_shard_bytes(const struct ucm_layout *layout, uint32_t shard)
{
    return layout->shard_offset[shard + 1] - layout->shard_offset[shard];
}

#endif
