#ifndef UCM_RECORD_LAYOUT_H
#define UCM_RECORD_LAYOUT_H

#include "ucm/store.h"

#include <stdatomic.h>

struct ucm_layout {
    atomic_uint handle_kind;
    atomic_uint references;
    uint32_t part_count, record_blocks, shard_count;
    struct ucm_part *parts;
    uint64_t *segment_bytes;
    /* These two have an entry past the last shard. */
    uint32_t *first_segment;
    uint64_t *shard_offset; /* the bytes of one block's earlier shards */

    /* The same blocks as writers with another number of heads a rank store them. Such a layout has
     * the parts that overlap ours. */
    struct ucm_layout *next_split;
    _Atomic(const struct ucm_layout *) latest_split; /* that a load found below Cache */
};

struct ucm_layout *ucm_layout_retain(const struct ucm_layout *layout);
void ucm_layout_release(struct ucm_layout *layout);

static inline uint64_t ucm_shard_bytes(const struct ucm_layout *layout, uint32_t shard)
{
    return layout->shard_offset[shard + 1] - layout->shard_offset[shard];
}

#endif
