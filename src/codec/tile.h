/* Compression of KV, a tile at a time. docs/internals/formats.md gives the bytes.
 *
 * A tile is some rows of one head of one block. All of a head's tiles in a record share a table
 * with an entry for each channel, because a channel's values are of like size from token to token.
 * No pointer needs any alignment. */
#ifndef UCM_CODEC_TILE_H
#define UCM_CODEC_TILE_H

#include "ucm/store.h"

/* Stored records have these numbers. */
enum ucm_codec { UCM_CODEC_RAW, UCM_CODEC_LOSSLESS, UCM_CODEC_INT8, UCM_CODEC_K6V4, UCM_CODECS };

#define UCM_TILE_VALUES 8192
#define UCM_TILE_BYTES (2 * (size_t)UCM_TILE_VALUES)
#define UCM_TILE_PREFIX_BYTES 2 /* tell a tile's stored length, and no tile is shorter */
#define UCM_MAX_STORED_TILE_BYTES (UCM_TILE_PREFIX_BYTES + UCM_TILE_BYTES)
#define UCM_CHANNEL_STEP 16
#define UCM_MAX_KEY_CHANNELS 1024

struct ucm_tile {
    enum ucm_codec codec;
    struct ucm_shard_shape shape;
    size_t rows;
    const uint8_t *table; /* its head's */
};

static inline size_t ucm_tile_values(const struct ucm_tile *tile)
{
    return tile->rows * tile->shape.channels;
}

#endif
