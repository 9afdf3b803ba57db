/* How a shard is cut into tiles. As stored, it is each head's table and then its tiles in order. */
#ifndef UCM_RECORD_TILES_H
#define UCM_RECORD_TILES_H

#include "base/util.h"
#include "record/header.h"

static inline size_t ucm_shard_tables_bytes(const struct ucm_stored_shard *shard)
{
    return shard->heads * ucm_head_table_bytes(shard->codec, ucm_stored_shape(shard));
}

/* The tile that starts at this offset in a shard's raw bytes. */
static inline struct ucm_tile ucm_tile_at(const struct ucm_stored_shard *shard,
                                          const uint8_t *tables, uint32_t offset)
{
    struct ucm_shard_shape shape = ucm_stored_shape(shard);
    uint32_t head_bytes = shard->cell_bytes / shape.heads;
    size_t rows_left = (head_bytes - offset % head_bytes) / (2U * shape.channels);
    size_t head = offset % shard->cell_bytes / head_bytes;
    return (struct ucm_tile){shard->codec, shape,
                             ucm_min(rows_left, (size_t)UCM_TILE_VALUES / shape.channels),
                             tables + head * ucm_head_table_bytes(shard->codec, shape)};
}

#endif
