/* The codecs' kernels, and the shapes that they take. */
#ifndef UCM_CODEC_CODEC_H
#define UCM_CODEC_CODEC_H

#include "codec/tile.h"

#include <stdbool.h>

/* What a head's table is made from. It starts as zeros, but for `stride`. */
struct ucm_survey {
    size_t stride; /* the lossless codec looks at one row in this many, and at 256 at most */
    size_t rows, sampled;
    uint16_t exponent_sums[UCM_TILE_VALUES];
    int16_t lowest[UCM_TILE_VALUES], highest[UCM_TILE_VALUES]; /* in the order of their floats */
};

struct ucm_codec_kernels {
    void (*survey)(const struct ucm_tile *tile, const uint8_t *values, struct ucm_survey *survey);
    /* False if a lossy codec cannot hold the values, as with a NaN. */
    bool (*make_table)(const struct ucm_tile *tile, const struct ucm_survey *survey,
                       uint8_t *table);
    /* Returns the stored length. */
    size_t (*encode)(const struct ucm_tile *tile, const uint8_t *values, uint8_t *stored);
    /* Safe for any bytes of a length that ucm_tile_stored_bytes gave. */
    void (*decode)(const struct ucm_tile *tile, const uint8_t *stored, uint8_t *values);
};

/* Both give the same bytes. */
extern const struct ucm_codec_kernels ucm_codec_plain_kernels, ucm_codec_simd_kernels;
const struct ucm_codec_kernels *ucm_codec_kernels(void); /* the fastest that this CPU runs */

static inline bool ucm_codec_is_lossy(enum ucm_codec codec)
{
    return codec > UCM_CODEC_LOSSLESS;
}

/* Whether the codec can take a cell of this shape and length. */
bool ucm_codec_fits(enum ucm_codec codec, struct ucm_shard_shape shape, uint64_t cell_bytes);
/* The shape, or else a guess at one, that the lossless codec can take if any can. */
struct ucm_shard_shape ucm_codec_shape(struct ucm_shard_shape given, uint32_t segments,
                                       uint64_t cell_bytes);
size_t ucm_head_table_bytes(enum ucm_codec codec, struct ucm_shard_shape shape);
/* From its first bytes. 0 if no encoder wrote them. */
size_t ucm_tile_stored_bytes(const struct ucm_tile *tile, const uint8_t *prefix);

#endif
