/* bf16 in 11 bits. The sign and the mantissa are noise, and are kept as they are. The exponent
 * nearly always lies among eight that start at its channel's base, and the others are patched. */
#ifndef UCM_CODEC_LOSSLESS_LANES_H
#define UCM_CODEC_LOSSLESS_LANES_H

#include "codec/lanes.h"

#define SIGN_AND_MANTISSA 0x807F
#define CODES_IN_A_WORD 5  /* the spare bit of three words holds the sixteenth */
#define LEAST_EXPONENT 103 /* 2^-24, so that a few zeros do not drag a mean down */
#define CODE_LINE 8        /* after those of signs and mantissas */

INLINE words exponents_of(words values)
{
    return values >> 7 & 0xFF;
}

/* Moves a sign and a mantissa to where another value's exponent would be, and back. */
INLINE words swap_bytes(words value)
{
#ifdef __AVX2__
    return (words)_mm256_shuffle_epi8(
        (__m256i)value, _mm256_broadcastsi128_si256(
                            _mm_setr_epi8(1, 0, 3, 2, 5, 4, 7, 6, 9, 8, 11, 10, 13, 12, 15, 14)));
#else
    return value << 8 | value >> 8;
#endif
}

INLINE words load_bases(const uint8_t *bases)
{
#ifdef __AVX2__ /* GCC would convert in two halves */
    return (words)_mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i_u *)bases));
#else
    return __builtin_convertvector(*(const octets *)bases, words);
#endif
}

INLINE size_t next_channel(size_t channel, size_t channels)
{
    return channel + UCM_LINE_VALUES == channels ? 0 : channel + UCM_LINE_VALUES;
}

static void survey_exponents(const struct ucm_tile *tile, const uint8_t *values,
                             struct ucm_survey *survey)
{
    size_t channels = tile->shape.channels, stride = survey->stride;
    uint16_t *restrict sums = survey->exponent_sums;
    for (size_t row = (stride - survey->rows % stride) % stride; row < tile->rows; row += stride) {
        const word *restrict in = (const word *)values + row * channels;
        for (size_t i = 0; i < channels; i++) {
            int16_t exponent = (int16_t)(in[i] >> 7 & 0xFF);
            sums[i] = (uint16_t)(sums[i] + (exponent > LEAST_EXPONENT ? exponent : LEAST_EXPONENT));
        }
        survey->sampled++;
    }
}

/* The exponents of bell-shaped values trail far below their mean, and end soon above it. The
 * largest would be as good a guide, but not where the shape is a guess and a channel is several. */
static void choose_bases(const struct ucm_tile *tile, const struct ucm_survey *survey,
                         uint8_t *bases)
{
    uint32_t reciprocal = (uint32_t)ucm_divide_up(1 << 16, survey->sampled);
    for (size_t i = 0; i < tile->shape.channels; i++) {
        int base = (int)((survey->exponent_sums[i] * reciprocal + (1 << 12)) >> 16) - 4;
        bases[i] = (uint8_t)(base > 248 ? 248 : base);
    }
}

/* Bit n of a lane of the result is set if its value in line n needs a patch. */
INLINE words encode_lanes(const uint8_t *values, const uint8_t *bases, size_t channels,
                          size_t *channel, uint8_t *group)
{
    words codes[3] = {0}, misfits = {0}, earlier = {0};
#pragma GCC unroll 16
    for (unsigned line = 0; line < 16; line++) {
        words value = load(values, line * UCM_LINE_VALUES);
        words code = exponents_of(value) - load_bases(bases + *channel);
        *channel = next_channel(*channel, channels);
        misfits |= ~(words)((code & 7) == code) & (uint16_t)(1 << line);
        code &= 7;
        if (line < 15)
            codes[line / CODES_IN_A_WORD] |= code << 3 * (line % CODES_IN_A_WORD);
        for (unsigned bit = 0; bit < 3 && line == 15; bit++)
            store(group, (CODE_LINE + bit) * UCM_LINE_VALUES, codes[bit] | code >> bit << 15);
        value &= SIGN_AND_MANTISSA;
        if (line % 2 == 1)
            store(group, line / 2 * UCM_LINE_VALUES, earlier | swap_bytes(value));
        earlier = value;
    }
    return misfits;
}

INLINE void decode_lanes(const uint8_t *group, const uint8_t *bases, size_t channels,
                         size_t *channel, uint8_t *values)
{
    words codes[3];
    for (unsigned i = 0; i < 3; i++)
        codes[i] = load(group, (CODE_LINE + i) * UCM_LINE_VALUES);
#pragma GCC unroll 16
    for (unsigned line = 0; line < 16; line++) {
        words code = line < 15 ? codes[line / CODES_IN_A_WORD] >> 3 * (line % CODES_IN_A_WORD) & 7
                               : codes[0] >> 15 | codes[1] >> 15 << 1 | codes[2] >> 15 << 2;
        words pair = load(group, line / 2 * UCM_LINE_VALUES);
        words rest = (line % 2 ? swap_bytes(pair) : pair) & SIGN_AND_MANTISSA;
        store(values, line * UCM_LINE_VALUES, rest | (code + load_bases(bases + *channel)) << 7);
        *channel = next_channel(*channel, channels);
    }
}

/* Returns how many there are, or UCM_RAW_TILE. */
static size_t write_patches(const uint64_t *misfits, size_t count, const uint8_t *values,
                            uint8_t *patch)
{
    size_t mask_count = count / 64, patches = 0;
    for (size_t i = 0; i < mask_count; i++)
        patches += (size_t)__builtin_popcountll(misfits[i]);
    if (patches > ucm_most_patches(count))
        return UCM_RAW_TILE;
    for (size_t i = 0; i < mask_count; i++) {
        for (uint64_t mask = misfits[i]; mask; mask &= mask - 1, patch += UCM_PATCH_BYTES) {
            size_t bit = (size_t)__builtin_ctzll(mask);
            size_t index =
                i / 4 * UCM_GROUP_VALUES + bit % 16 * UCM_LINE_VALUES + i % 4 * 4 + bit / 16;
            *(word *)patch = (uint16_t)index;
            patch[2] = (uint8_t)(((const word *)values)[index] >> 7);
        }
    }
    return patches;
}

static size_t encode_lossless(const struct ucm_tile *tile, const uint8_t *values, uint8_t *stored)
{
    size_t count = ucm_tile_values(tile), grouped = count - count % UCM_GROUP_VALUES;
    const uint8_t *bases = tile->table;
    size_t channels = tile->shape.channels, channel = 0;
    uint64_t misfits[UCM_TILE_VALUES / 64];
    uint8_t *next = stored + UCM_TILE_PREFIX_BYTES;
    for (size_t at = 0; at < grouped; at += UCM_GROUP_VALUES, next += UCM_GROUP_BYTES) {
        for (size_t lane = 0, first = channel; lane < UCM_LINE_VALUES; lane += LANES) {
            channel = first;
            store(misfits, at / 16 + lane,
                  encode_lanes(values + 2 * (at + lane), bases + lane, channels, &channel,
                               next + 2 * lane));
        }
    }
    memcpy(next, values + 2 * grouped, 2 * (count - grouped));
    size_t patches = write_patches(misfits, grouped, values, next + 2 * (count - grouped));
    if (patches == UCM_RAW_TILE)
        memcpy(stored + UCM_TILE_PREFIX_BYTES, values, 2 * count);
    *(word *)stored = (uint16_t)patches;
    return ucm_lossless_bytes(count, patches);
}

static void decode_lossless(const struct ucm_tile *tile, const uint8_t *stored, uint8_t *values)
{
    size_t count = ucm_tile_values(tile), patches = *(const word *)stored;
    size_t grouped = patches == UCM_RAW_TILE ? 0 : count - count % UCM_GROUP_VALUES;
    const uint8_t *bases = tile->table, *next = stored + UCM_TILE_PREFIX_BYTES;
    size_t channels = tile->shape.channels, channel = 0;
    for (size_t at = 0; at < grouped; at += UCM_GROUP_VALUES, next += UCM_GROUP_BYTES) {
        for (size_t lane = 0, first = channel; lane < UCM_LINE_VALUES; lane += LANES) {
            channel = first;
            decode_lanes(next + 2 * lane, bases + lane, channels, &channel,
                         values + 2 * (at + lane));
        }
    }
    memcpy(values + 2 * grouped, next, 2 * (count - grouped));
    next += 2 * (count - grouped);
    for (size_t i = 0; i < patches && grouped > 0; i++, next += UCM_PATCH_BYTES) {
        word *value = (word *)values + ucm_min(*(const word *)next, grouped - 1);
        *value = (uint16_t)((*value & SIGN_AND_MANTISSA) | next[2] << 7);
    }
}

#endif
