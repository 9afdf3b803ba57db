#include "codec/codec.h"

#include "codec/sizes.h"

#define MAX_TABLE_CHANNELS 65536 /* of all heads */
#define GUESSED_CHANNELS 64

static bool has_rows(struct ucm_shard_shape shape, uint64_t cell_bytes)
{
    uint64_t channels = (uint64_t)shape.heads * shape.channels;
    return channels > 0 && channels <= MAX_TABLE_CHANNELS && shape.channels <= UCM_TILE_VALUES &&
           (shape.channels | shape.key_channels) % UCM_CHANNEL_STEP == 0 &&
           shape.key_channels <= ucm_min(shape.channels, UCM_MAX_KEY_CHANNELS) && cell_bytes > 0 &&
           cell_bytes % (2 * channels) == 0;
}

bool ucm_codec_fits(enum ucm_codec codec, struct ucm_shard_shape shape, uint64_t cell_bytes)
{
    if (codec == UCM_CODEC_RAW)
        return true;
    if (codec >= UCM_CODECS || !has_rows(shape, cell_bytes))
        return false;
    if (codec == UCM_CODEC_LOSSLESS)
        return shape.element == UCM_ELEMENT_BF16 || shape.element == UCM_ELEMENT_UNKNOWN;
    /* Keys that share a scale across their channels lose too much in a few bits. */
    return (shape.element == UCM_ELEMENT_BF16 || shape.element == UCM_ELEMENT_FP16) &&
           (codec == UCM_CODEC_INT8 || shape.key_channels > 0);
}

/* A shard in two segments is usually keys and values, which differ in size. */
struct ucm_shard_shape ucm_codec_shape(struct ucm_shard_shape given, uint32_t segments,
                                       uint64_t cell_bytes)
{
    if (has_rows(given, cell_bytes))
        return given;
    struct ucm_shard_shape guess = {given.element, (uint16_t)segments, GUESSED_CHANNELS, 0};
    if (!has_rows(guess, cell_bytes))
        guess.heads = 1;
    return guess;
}

size_t ucm_head_table_bytes(enum ucm_codec codec, struct ucm_shard_shape shape)
{
    if (ucm_codec_is_lossy(codec))
        return 2 * sizeof(uint16_t) * shape.key_channels;
    return codec == UCM_CODEC_LOSSLESS ? shape.channels : 0;
}

size_t ucm_tile_stored_bytes(const struct ucm_tile *tile, const uint8_t *prefix)
{
    if (ucm_codec_is_lossy(tile->codec))
        return ucm_lossy_tile(tile).bytes;
    uint16_t patches;
    memcpy(&patches, prefix, sizeof patches);
    size_t values = ucm_tile_values(tile);
    bool is_possible = patches == UCM_RAW_TILE || patches <= ucm_most_patches(values);
    return is_possible ? ucm_lossless_bytes(values, patches) : 0;
}

const struct ucm_codec_kernels *ucm_codec_kernels(void)
{
#ifdef __x86_64__
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma"))
        return &ucm_codec_plain_kernels;
#endif
    return &ucm_codec_simd_kernels;
}
