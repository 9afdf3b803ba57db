#include "answers/dot_products.h"

void ucm_dot_products_plain(const int8_t *query, const int8_t *codes, size_t stride, size_t rows,
                            int32_t *out)
{
    for (size_t row = 0; row < rows; row++, codes += stride) {
        int32_t sum = 0;
        for (size_t i = 0; i < stride; i++)
            sum += query[i] * codes[i];
        out[row] = sum;
    }
}

#if defined(__x86_64__)
#include <immintrin.h>

__attribute__((target("avx2"))) static void scan_avx2(const int8_t *query, const int8_t *codes,
                                                      size_t stride, size_t rows, int32_t *out)
{
    const __m256i ones = _mm256_set1_epi16(1);
    for (size_t row = 0; row < rows; row++, codes += stride) {
        __m256i sums = _mm256_setzero_si256();
        for (size_t i = 0; i < stride; i += UCM_DOT_STEP) {
            __m256i asked = _mm256_loadu_si256((const __m256i *)(query + i));
            __m256i stored = _mm256_loadu_si256((const __m256i *)(codes + i));
            /* The instruction takes one side unsigned, so that side's signs move to the other. */
            __m256i pairs =
                _mm256_maddubs_epi16(_mm256_abs_epi8(asked), _mm256_sign_epi8(stored, asked));
            sums = _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, ones));
        }
        __m128i four =
            _mm_add_epi32(_mm256_castsi256_si128(sums), _mm256_extracti128_si256(sums, 1));
        __m128i two = _mm_add_epi32(four, _mm_srli_si128(four, 8));
        out[row] = _mm_cvtsi128_si32(_mm_add_epi32(two, _mm_srli_si128(two, 4)));
    }
}
#elif defined(__aarch64__)
#include <arm_neon.h>

static void scan_neon(const int8_t *query, const int8_t *codes, size_t stride, size_t rows,
                      int32_t *out)
{
    for (size_t row = 0; row < rows; row++, codes += stride) {
        int32x4_t sums = vdupq_n_s32(0);
        for (size_t i = 0; i < stride; i += sizeof(int8x16_t)) {
            int8x16_t asked = vld1q_s8(query + i), stored = vld1q_s8(codes + i);
            int16x8_t pairs = vmull_s8(vget_low_s8(asked), vget_low_s8(stored));
            sums = vpadalq_s16(sums, vmlal_high_s8(pairs, asked, stored));
        }
        out[row] = vaddvq_s32(sums);
    }
}
#endif

void ucm_dot_products(const int8_t *query, const int8_t *codes, size_t stride, size_t rows,
                      int32_t *out)
{
#if defined(__x86_64__)
    (__builtin_cpu_supports("avx2") ? scan_avx2 : ucm_dot_products_plain)(query, codes, stride,
                                                                          rows, out);
#elif defined(__aarch64__)
    scan_neon(query, codes, stride, rows, out);
#else
    ucm_dot_products_plain(query, codes, stride, rows, out);
#endif
}
