/* Vectors of LANES numbers, which the file that includes this defines: 8 for AVX2, 4 for NEON, or 1
 * for plain C. */
#ifndef UCM_SPARSE_LANES_H
#define UCM_SPARSE_LANES_H

#include "sparse/half.h"
#include "sparse/types.h"

#include <stddef.h>

#if LANES == 8
#include <immintrin.h>
#elif LANES == 4
#include <arm_neon.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#define STRIP UCM_SPARSE_STRIP
#define STRIP_VECTORS (STRIP / LANES)
#define LOWEST (-3e38F)

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef uint16_t shorts __attribute__((vector_size(2 * LANES)));
typedef int16_t pairs __attribute__((vector_size(4 * LANES))); /* two to a lane */

INLINE floats load(const void *from)
{
    floats vector;
    memcpy(&vector, from, sizeof vector);
    return vector;
}

INLINE void store(void *to, floats vector)
{
    memcpy(to, &vector, sizeof vector);
}

INLINE floats all(float value)
{
    return value - (floats){0}; /* a sum would turn -0 into 0, so it could not be left out */
}

INLINE floats load_halves(const uint16_t *from)
{
#if LANES == 8
    return _mm256_cvtph_ps(_mm_loadu_si128((const void *)from));
#elif LANES == 4
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
#else
    return all(ucm_float_of_half(*from));
#endif
}

INLINE floats load_bfloats(const uint16_t *from)
{
    shorts vector;
    memcpy(&vector, from, sizeof vector);
    return (floats)(__builtin_convertvector(vector, words) << 16);
}

INLINE floats choose(ints mask, floats if_set, floats if_clear)
{
    return (floats)(((ints)if_set & mask) | ((ints)if_clear & ~mask));
}

/* Each gives `b` if either is NaN. */
INLINE floats larger(floats a, floats b)
{
#if LANES == 8
    return _mm256_max_ps(a, b);
#else
    return choose(a > b, a, b);
#endif
}

INLINE floats smaller(floats a, floats b)
{
#if LANES == 8
    return _mm256_min_ps(a, b);
#else
    return choose(a < b, a, b);
#endif
}

#if LANES == 8
#define ACROSS(vector, combine)                                                    \
    (vector) = combine(vector, (floats)_mm256_permute2f128_ps(vector, vector, 1)); \
    (vector) = combine(vector, (floats)_mm256_permute_ps(vector, 0x4e));           \
    (vector) = combine(vector, (floats)_mm256_permute_ps(vector, 0xb1))
#elif LANES == 4
#define ACROSS(vector, combine)                                       \
    (vector) = combine(vector, (floats)vextq_f32(vector, vector, 2)); \
    (vector) = combine(vector, (floats)vrev64q_f32(vector))
#else
#define ACROSS(vector, combine)
#endif

INLINE floats plus(floats a, floats b)
{
    return a + b;
}

INLINE float sum_of(floats vector)
{
    ACROSS(vector, plus);
    return vector[0];
}

INLINE float largest_of(floats vector)
{
    ACROSS(vector, larger);
    return vector[0];
}

/* e to a power of 0 or less, within 5e-6 of itself. Below -80 it is 0. */
INLINE floats exponential(floats power)
{
    floats twos = larger(power, all(-80)) * 1.44269504F;
    floats rounded = twos + 0x1.8p23F; /* which leaves the nearest integer in the lowest bits */
    floats x = twos - (rounded - 0x1.8p23F), square = x * x;
    floats series = (x * 1.33335581e-3F + 9.61812911e-3F) + square * 1.54035304e-4F;
    series = (x * 5.55041087e-2F + 0.240226507F) + square * series;
    series = (x * 0.693147181F + 1) + square * series;
    return (floats)((ints)((words)series + ((words)rounded << 23)) & (power > -80));
}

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
