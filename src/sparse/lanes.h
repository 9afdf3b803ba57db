/* Vectors of LANES numbers, which the file that includes this defines: 16 for AVX-512, 8 for AVX2,
 * 4 for NEON, or 1 for plain C. */
#ifndef UCM_SPARSE_LANES_H
#define UCM_SPARSE_LANES_H

#include "sparse/element.h"
#include "sparse/types.h"

#include <stddef.h>

#if LANES >= 8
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
#if LANES == 16
    return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)from));
#elif LANES == 8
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

INLINE floats load_elements(int dtype, const void *array, int64_t first)
{
    if (dtype == UCM_FLOAT32)
        return load((const float *)array + first);
    const uint16_t *narrow = (const uint16_t *)array + first;
    return dtype == UCM_FLOAT16 ? load_halves(narrow) : load_bfloats(narrow);
}

INLINE floats choose(ints mask, floats if_set, floats if_clear)
{
    return (floats)(((ints)if_set & mask) | ((ints)if_clear & ~mask));
}

/* Each gives `b` if either is NaN. */
INLINE floats larger(floats a, floats b)
{
#if LANES == 16
    return _mm512_max_ps(a, b);
#elif LANES == 8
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

#if LANES == 16
#define ACROSS(vector, combine)                                                     \
    (vector) = combine(vector, (floats)_mm512_shuffle_f32x4(vector, vector, 0x4e)); \
    (vector) = combine(vector, (floats)_mm512_shuffle_f32x4(vector, vector, 0xb1)); \
    (vector) = combine(vector, (floats)_mm512_permute_ps(vector, 0x4e));            \
    (vector) = combine(vector, (floats)_mm512_permute_ps(vector, 0xb1))
#elif LANES == 8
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

#endif
