/* The lengths of a stored tile's parts, which the kernels and their callers must agree on. */
#ifndef UCM_CODEC_SIZES_H
#define UCM_CODEC_SIZES_H

#include "base/util.h"
#include "codec/tile.h"

/* Sixteen words of 16 bits. Bits are packed down each lane, so no kernel moves data across lanes.
 */
#define UCM_LINE_VALUES ((size_t)16)
#define UCM_LINE_BYTES (2 * UCM_LINE_VALUES)

#define UCM_GROUP_VALUES (16 * UCM_LINE_VALUES)
#define UCM_GROUP_BYTES (11 * UCM_LINE_BYTES)
#define UCM_PATCH_BYTES 3
#define UCM_RAW_TILE UINT16_MAX /* in place of the number of patches */

/* With more, a tile would hardly shrink. */
static inline size_t ucm_most_patches(size_t values)
{
    return values / UCM_GROUP_VALUES * (UCM_GROUP_VALUES / 6);
}

static inline size_t ucm_lossless_bytes(size_t values, size_t patches)
{
    if (patches == UCM_RAW_TILE)
        return UCM_TILE_PREFIX_BYTES + 2 * values;
    return UCM_TILE_PREFIX_BYTES + values / UCM_GROUP_VALUES * UCM_GROUP_BYTES +
           2 * (values % UCM_GROUP_VALUES) + patches * UCM_PATCH_BYTES;
}

static inline size_t ucm_packed_bytes(size_t values, unsigned bits)
{
    return ucm_divide_up(values * bits, 16 * UCM_LINE_VALUES) * UCM_LINE_BYTES;
}

struct ucm_lossy_tile {
    unsigned key_bits, value_bits;
    size_t keys, values;       /* how many */
    size_t group, group_count; /* a row's values share a scale in groups of this many */
    size_t keys_at, values_at, bytes;
};

static inline struct ucm_lossy_tile ucm_lossy_tile(const struct ucm_tile *tile)
{
    size_t value_channels = (size_t)tile->shape.channels - tile->shape.key_channels;
    bool is_int8 = tile->codec == UCM_CODEC_INT8;
    struct ucm_lossy_tile lossy = {.key_bits = is_int8 ? 8 : 6,
                                   .value_bits = is_int8 ? 8 : 4,
                                   .keys = tile->rows * tile->shape.key_channels,
                                   .values = tile->rows * value_channels,
                                   .group = 128};
    while (value_channels % lossy.group != 0)
        lossy.group -= UCM_CHANNEL_STEP;
    lossy.group_count = lossy.values / lossy.group;
    lossy.keys_at = lossy.group_count * 2 * sizeof(uint16_t);
    lossy.values_at = lossy.keys_at + ucm_packed_bytes(lossy.keys, lossy.key_bits);
    lossy.bytes = lossy.values_at + ucm_packed_bytes(lossy.values, lossy.value_bits);
    return lossy;
}

#endif
