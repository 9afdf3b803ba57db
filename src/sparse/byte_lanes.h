/* Arithmetic on the bytes and bits of lanes.h's vectors, up to 8 lanes. */
#ifndef UCM_SPARSE_BYTE_LANES_H
#define UCM_SPARSE_BYTE_LANES_H

#include "sparse/lanes.h"

typedef int16_t pairs __attribute__((vector_size(4 * LANES))); /* two to a lane */

/* A strip of numbers that fit, each to the nearest. */
INLINE void store_bytes(int8_t *to, const floats *strip)
{
#if LANES == 8
    __m256i narrow = _mm256_packs_epi32(_mm256_cvtps_epi32(strip[0]), _mm256_cvtps_epi32(strip[1]));
    narrow = _mm256_permutevar8x32_epi32(_mm256_packs_epi16(narrow, narrow),
                                         (__m256i)(ints){0, 4, 1, 5});
    _mm_storeu_si128((void *)to, _mm256_castsi256_si128(narrow));
#elif LANES == 4
    for (size_t i = 0; i < STRIP_VECTORS; i += 2) {
        int16x4_t first = vqmovn_s32(vcvtnq_s32_f32(strip[i]));
        vst1_s8(to + i * LANES, vqmovn_s16(vqmovn_high_s32(first, vcvtnq_s32_f32(strip[i + 1]))));
    }
#else
    for (int i = 0; i < STRIP; i++) /* a float of this size has steps of 1 */
        to[i] = (int8_t)ucm_bits_of_float(strip[i][0] + 0x1.8p23F);
#endif
}

/* Multiplies each lane's four bytes, all below 128, by the four factors, and adds them in twos. */
INLINE pairs multiply_bytes(words bytes, const int8_t *factors)
{
#if LANES > 1
    int32_t four;
    memcpy(&four, factors, sizeof four);
#endif
#if LANES == 8
    return (pairs)_mm256_maddubs_epi16((__m256i)bytes, _mm256_set1_epi32(four));
#elif LANES == 4
    int8x16_t left = (int8x16_t)bytes, right = (int8x16_t)vdupq_n_s32(four);
    return vpaddq_s16(vmull_s8(vget_low_s8(left), vget_low_s8(right)), vmull_high_s8(left, right));
#else
    int products[4];
    for (int i = 0; i < 4; i++)
        products[i] = (int)(bytes[0] >> 8 * i & 0xff) * factors[i];
    return (pairs){(int16_t)(products[0] + products[1]), (int16_t)(products[2] + products[3])};
#endif
}

INLINE floats add_pairs(pairs both)
{
    return __builtin_convertvector(((ints)both >> 16) + ((ints)((words)both << 16) >> 16), floats);
}

INLINE words count_bits(words bits)
{
    bits -= bits >> 1 & 0x55555555;
    bits = (bits & 0x33333333) + (bits >> 2 & 0x33333333);
    return ((bits + (bits >> 4)) & 0x0f0f0f0f) * 0x01010101 >> 24;
}

#endif
