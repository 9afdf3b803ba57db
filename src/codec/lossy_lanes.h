/* Values as a lowest one plus a whole number of steps. Keys have a few channels that are far larger
 * than the rest, so each channel has its own scale; values have one for each group in a row.
 *
 * A checksum covers the decoded bytes, so every CPU must decode alike. A step has 8 bits of
 * precision, which makes its product with a code exact, and nothing is small enough to be flushed
 * to zero. The compiler vectorises the loops over floats. */
#ifndef UCM_CODEC_LOSSY_LANES_H
#define UCM_CODEC_LOSSY_LANES_H

#include "base/half.h"
#include "codec/lanes.h"

#define TINY 0x1p-100F
#define BF16_LIMIT 0x7180 /* 2^100 */
#define FP16_LIMIT 0x7C00 /* infinity */

/* Sorts as the float does, and is its own inverse. */
INLINE int16_t in_order(uint16_t bits)
{
    return (int16_t)(bits ^ (bits >> 15) * 0x7FFF);
}

INLINE float float_of(uint16_t bits, bool is_half)
{
    return is_half ? ucm_float_of_half(bits) : ucm_float_of_bits((uint32_t)bits << 16);
}

INLINE uint16_t bits_of(float value, bool is_half)
{
    uint32_t bits = ucm_bits_of_float(value);
    return is_half ? ucm_half_of_float(value)
                   : (uint16_t)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

static void survey_range(const struct ucm_tile *tile, const uint8_t *values,
                         struct ucm_survey *survey)
{
    size_t channels = tile->shape.channels;
    const word *restrict row = (const word *)values;
    int16_t *restrict lowest = survey->lowest, *restrict highest = survey->highest;
    for (size_t i = 0; i < channels && survey->rows == 0; i++)
        lowest[i] = highest[i] = in_order(row[i]);
    for (size_t rows = tile->rows; rows > 0; rows--, row += channels) {
        for (size_t i = 0; i < channels; i++) {
            int16_t value = in_order(row[i]);
            lowest[i] = (int16_t)(value < lowest[i] ? value : lowest[i]);
            highest[i] = (int16_t)(value > highest[i] ? value : highest[i]);
        }
    }
}

/* Both are bf16, and are rounded so as to cover the range. */
struct scale {
    uint16_t lowest, step;
};

INLINE struct scale scale_of(int16_t lowest, int16_t highest, unsigned bits, bool is_half)
{
    float low = float_of((uint16_t)in_order((uint16_t)lowest), is_half);
    float high = float_of((uint16_t)in_order((uint16_t)highest), is_half);
    if (low > -TINY && low < TINY)
        low = low < 0 ? -TINY : 0;
    uint16_t start = (uint16_t)((ucm_bits_of_float(low) + (low < 0 ? 0xFFFF : 0)) >> 16);
    float step = (high - float_of(start, false)) / (float)((1 << bits) - 1);
    return (struct scale){
        start, (uint16_t)((ucm_bits_of_float(step > TINY ? step : TINY) + 0xFFFF) >> 16)};
}

static bool choose_key_scales(const struct ucm_tile *tile, const struct ucm_survey *survey,
                              uint8_t *table)
{
    bool is_half = tile->shape.element == UCM_ELEMENT_FP16;
    int limit = is_half ? FP16_LIMIT : BF16_LIMIT;
    for (size_t i = 0; i < tile->shape.channels; i++)
        if (survey->lowest[i] < -limit || survey->highest[i] >= limit)
            return false;
    unsigned bits = ucm_lossy_tile(tile).key_bits;
    for (size_t i = 0; i < tile->shape.key_channels; i++) {
        struct scale scale = scale_of(survey->lowest[i], survey->highest[i], bits, is_half);
        memcpy(table + i * sizeof scale, &scale, sizeof scale);
    }
    return true;
}

static void pack(const uint16_t *codes, size_t count, unsigned bits, uint8_t *packed)
{
    for (size_t lane = 0; lane < UCM_LINE_VALUES; lane += LANES) {
        words pending = {0};
        unsigned filled = 0;
        size_t out = lane;
        for (size_t in = lane; in < count; in += UCM_LINE_VALUES) {
            words code = load(codes, in);
            pending |= code << (uint16_t)filled;
            if ((filled += bits) >= 16) {
                store(packed, out, pending);
                out += UCM_LINE_VALUES;
                filled -= 16;
                pending = code >> (uint16_t)(bits - filled);
            }
        }
        if (filled > 0)
            store(packed, out, pending);
    }
}

static void unpack(const uint8_t *packed, size_t count, unsigned bits, uint16_t *codes)
{
    for (size_t line = 0; line < count / UCM_LINE_VALUES; line++) {
        size_t in = line * bits / 16 * UCM_LINE_VALUES;
        uint16_t shift = line * bits % 16;
        for (size_t lane = 0; lane < UCM_LINE_VALUES; lane += LANES) {
            words code = load(packed, in + lane) >> shift;
            if (shift + bits > 16)
                code |= load(packed, in + UCM_LINE_VALUES + lane) << (uint16_t)(16 - shift);
            store(codes, line * UCM_LINE_VALUES + lane, code & (uint16_t)((1 << bits) - 1));
        }
    }
}

struct key_scales {
    float lowest[UCM_MAX_KEY_CHANNELS], step[UCM_MAX_KEY_CHANNELS];
};

INLINE void read_key_scales(const struct ucm_tile *tile, struct key_scales *scales)
{
    const word *table = (const word *)tile->table;
    for (size_t i = 0; i < tile->shape.key_channels; i++) {
        scales->lowest[i] = float_of(table[2 * i], false);
        scales->step[i] = float_of(table[2 * i + 1], false);
    }
}

INLINE uint16_t code_of(float value, float lowest, float step)
{
    return (uint16_t)(int)((value - lowest) / step + 0.5F);
}

INLINE struct scale encode_group(const word *restrict values, size_t count, unsigned bits,
                                 bool is_half, uint16_t *restrict codes)
{
    int16_t lowest = INT16_MAX, highest = INT16_MIN;
    for (size_t i = 0; i < count; i++) {
        int16_t value = in_order(values[i]);
        lowest = (int16_t)(value < lowest ? value : lowest);
        highest = (int16_t)(value > highest ? value : highest);
    }
    struct scale scale = scale_of(lowest, highest, bits, is_half);
    for (size_t i = 0; i < count; i++)
        codes[i] = code_of(float_of(values[i], is_half), float_of(scale.lowest, false),
                           float_of(scale.step, false));
    return scale;
}

INLINE size_t encode_lossy(const struct ucm_tile *tile, const uint8_t *values, uint8_t *stored,
                           bool is_half)
{
    struct ucm_lossy_tile lossy = ucm_lossy_tile(tile);
    size_t channels = tile->shape.channels, keys = tile->shape.key_channels;
    struct key_scales scales;
    read_key_scales(tile, &scales);
    uint16_t codes[UCM_TILE_VALUES], *value_codes = codes + lossy.keys;
    uint8_t *next_scale = stored;
    for (size_t row = 0; row < tile->rows; row++) {
        const word *restrict in = (const word *)values + row * channels;
        for (size_t i = 0; i < keys; i++)
            codes[row * keys + i] =
                code_of(float_of(in[i], is_half), scales.lowest[i], scales.step[i]);
        for (size_t at = keys; at < channels; at += lossy.group, value_codes += lossy.group) {
            struct scale scale =
                encode_group(in + at, lossy.group, lossy.value_bits, is_half, value_codes);
            memcpy(next_scale, &scale, sizeof scale);
            next_scale += sizeof scale;
        }
    }
    pack(codes, lossy.keys, lossy.key_bits, stored + lossy.keys_at);
    pack(codes + lossy.keys, lossy.values, lossy.value_bits, stored + lossy.values_at);
    return lossy.bytes;
}

INLINE void decode_lossy(const struct ucm_tile *tile, const uint8_t *stored, uint8_t *values,
                         bool is_half)
{
    struct ucm_lossy_tile lossy = ucm_lossy_tile(tile);
    size_t channels = tile->shape.channels, keys = tile->shape.key_channels;
    struct key_scales scales;
    read_key_scales(tile, &scales);
    uint16_t codes[UCM_TILE_VALUES], *value_codes = codes + lossy.keys;
    unpack(stored + lossy.keys_at, lossy.keys, lossy.key_bits, codes);
    unpack(stored + lossy.values_at, lossy.values, lossy.value_bits, value_codes);
    const word *scale = (const word *)stored;
    for (size_t row = 0; row < tile->rows; row++) {
        word *restrict out = (word *)values + row * channels;
        for (size_t i = 0; i < keys; i++)
            out[i] =
                bits_of((float)codes[row * keys + i] * scales.step[i] + scales.lowest[i], is_half);
        for (size_t at = keys; at < channels; at += lossy.group, value_codes += lossy.group) {
            float lowest = float_of(*scale++, false), step = float_of(*scale++, false);
            for (size_t i = 0; i < lossy.group; i++)
                out[at + i] = bits_of((float)value_codes[i] * step + lowest, is_half);
        }
    }
}

#endif
