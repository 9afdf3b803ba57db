/* CRC-32C and streaming copies for AVX2 and NEON: five primitives each, and one algorithm. */
#include "base/kernels_simd.h"

#include "base/util.h"

#define LINE_BYTES ((size_t)64)

#if defined(__x86_64__)

#include <immintrin.h>
#define SIMD_NAME "avx2"
#define SIMD __attribute__((target("avx2,sse4.2")))

static bool cpu_has_simd(void)
{
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("sse4.2");
}

SIMD static inline uint64_t checksum_word(uint64_t state, uint64_t word)
{
    return _mm_crc32_u64(state, word);
}

SIMD static inline uint64_t checksum_byte(uint64_t state, uint8_t byte)
{
    return _mm_crc32_u8((uint32_t)state, byte);
}

SIMD static inline void stream_line(uint8_t *to, const uint8_t *from)
{
    __m256i low = _mm256_loadu_si256((const __m256i_u *)from);
    __m256i high = _mm256_loadu_si256((const __m256i_u *)(from + 32));
    _mm256_stream_si256((__m256i *)to, low);
    _mm256_stream_si256((__m256i *)(to + 32), high);
}

static void simd_fence(void)
{
    _mm_sfence();
}

#elif defined(__aarch64__)

#include <arm_acle.h>
#include <arm_neon.h>
#include <sys/auxv.h>
#define SIMD_NAME "neon"
#define SIMD /* the build enables the CRC extension for this file alone */

static bool cpu_has_simd(void)
{
    return (getauxval(AT_HWCAP) & HWCAP_CRC32) != 0;
}

static inline uint64_t checksum_word(uint64_t state, uint64_t word)
{
    return __crc32cd((uint32_t)state, word);
}

static inline uint64_t checksum_byte(uint64_t state, uint8_t byte)
{
    return __crc32cb((uint32_t)state, byte);
}

static inline void stream_line(uint8_t *to, const uint8_t *from)
{
    /* No intrinsic gives a non-temporal store. */
    __asm__ volatile("stnp %q1, %q2, [%0]\n\tstnp %q3, %q4, [%0, #32]"
                     :
                     : "r"(to), "w"(vld1q_u8(from)), "w"(vld1q_u8(from + 16)),
                       "w"(vld1q_u8(from + 32)), "w"(vld1q_u8(from + 48))
                     : "memory");
}

static void simd_fence(void)
{
    __asm__ volatile("dmb ishst" ::: "memory");
}

#endif

#ifndef SIMD_NAME

const struct ucm_kernels *ucm_detect_simd_kernels(void)
{
    return NULL;
}

#else

#define ALWAYS_INLINE __attribute__((always_inline)) inline

/* The CRC instruction takes three cycles but starts every cycle, so three neighbouring lanes are
 * checksummed at once. A CRC is linear: a table advances one lane's state over the length of the
 * next, and the two are then joined by XOR. */
struct stride {
    size_t lane_bytes;
    uint32_t advance[4][256];
};

static struct stride strides[] = {{.lane_bytes = 4096}, {.lane_bytes = 256}};

SIMD static void prepare_stride(struct stride *stride)
{
    for (unsigned bit = 0; bit < 32; bit++) {
        uint64_t state = UINT64_C(1) << bit;
        for (size_t done = 0; done < stride->lane_bytes; done += sizeof(uint64_t))
            state = checksum_word(state, 0);
        for (unsigned value = 0; value < 256; value++)
            if (value >> (bit % 8) & 1)
                stride->advance[bit / 8][value] ^= (uint32_t)state;
    }
}

static inline uint64_t advance(const struct stride *stride, uint64_t state)
{
    return stride->advance[0][state & 0xFF] ^ stride->advance[1][state >> 8 & 0xFF] ^
           stride->advance[2][state >> 16 & 0xFF] ^ stride->advance[3][state >> 24 & 0xFF];
}

static inline uint64_t load_word(const uint8_t *from)
{
    uint64_t word;
    memcpy(&word, from, sizeof word);
    return word;
}

SIMD static inline uint64_t checksum_one_lane(uint64_t state, const uint8_t *from, size_t bytes)
{
    size_t at = 0;
    for (; at + sizeof(uint64_t) <= bytes; at += sizeof(uint64_t))
        state = checksum_word(state, load_word(from + at));
    for (; at < bytes; at++)
        state = checksum_byte(state, from[at]);
    return state;
}

/* Checksums whole strides, copying them too if `copying`. Returns the bytes that it covered. */
SIMD static ALWAYS_INLINE size_t checksum_strides(uint64_t *state, uint8_t *to, const uint8_t *from,
                                                  size_t bytes, bool copying)
{
    size_t done = 0;
    for (const struct stride *stride = strides; stride < strides + UCM_COUNT(strides); stride++) {
        size_t lane = stride->lane_bytes;
        for (; bytes - done >= 3 * lane; done += 3 * lane) {
            uint64_t first = *state, second = 0, third = 0;
            for (size_t at = done; at < done + lane; at += LINE_BYTES) {
#pragma GCC unroll 8
                for (size_t word = 0; word < LINE_BYTES; word += sizeof(uint64_t)) {
                    first = checksum_word(first, load_word(from + at + word));
                    second = checksum_word(second, load_word(from + at + lane + word));
                    third = checksum_word(third, load_word(from + at + 2 * lane + word));
                }
                /* The copy goes straight through the stride: with a stream of non-temporal stores
                 * for each lane, it is five times slower on Zen 3. The hardware's prefetcher cannot
                 * follow the lanes, so the next stride is asked for in the same order. */
                size_t line = done + 3 * (at - done);
                for (size_t i = 0; i < 3; i++, line += LINE_BYTES) {
                    __builtin_prefetch((const void *)((uintptr_t)from + line + 3 * lane));
                    if (copying)
                        stream_line(to + line, from + line);
                }
            }
            *state = advance(stride, advance(stride, first) ^ second) ^ third;
        }
    }
    return done;
}

SIMD static uint32_t simd_checksum(uint32_t crc, const void *data, size_t bytes)
{
    uint64_t state = ~crc;
    size_t done = checksum_strides(&state, NULL, data, bytes, false);
    return ~(uint32_t)checksum_one_lane(state, (const uint8_t *)data + done, bytes - done);
}

static size_t bytes_before_line(const void *to, size_t bytes)
{
    return ucm_min(bytes, -(uintptr_t)to % LINE_BYTES);
}

SIMD static void simd_copy(void *to, const void *from, size_t bytes)
{
    uint8_t *target = to;
    const uint8_t *source = from;
    size_t at = bytes_before_line(to, bytes);
    memcpy(target, source, at);
    for (; at + LINE_BYTES <= bytes; at += LINE_BYTES)
        stream_line(target + at, source + at);
    memcpy(target + at, source + at, bytes - at);
}

SIMD static uint32_t simd_copy_and_checksum(uint32_t crc, void *to, const void *from, size_t bytes)
{
    uint8_t *target = to;
    const uint8_t *source = from;
    size_t at = bytes_before_line(to, bytes);
    memcpy(target, source, at);
    uint64_t state = checksum_one_lane(~crc, source, at);
    at += checksum_strides(&state, target + at, source + at, bytes - at, true);
    simd_copy(target + at, source + at, bytes - at);
    return ~(uint32_t)checksum_one_lane(state, source + at, bytes - at);
}

const struct ucm_kernels *ucm_detect_simd_kernels(void)
{
    static const struct ucm_kernels simd = {SIMD_NAME, simd_checksum, simd_copy,
                                            simd_copy_and_checksum, simd_fence};
    if (!cpu_has_simd())
        return NULL;
    for (size_t i = 0; i < UCM_COUNT(strides); i++)
        prepare_stride(&strides[i]);
    return &simd;
}

#endif
