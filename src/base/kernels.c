#include "base/kernels.h"

#include <pthread.h>
#include <string.h>

#define CASTAGNOLI_REFLECTED UINT32_C(0x82F63B78)

static uint32_t byte_table[256];
static const struct ucm_kernels *fastest;
static pthread_once_t once = PTHREAD_ONCE_INIT;

static uint32_t plain_checksum(uint32_t crc, const void *data, size_t bytes)
{
    const uint8_t *next = data;
    uint32_t state = ~crc;
    for (size_t i = 0; i < bytes; i++)
        state = byte_table[(state ^ next[i]) & 0xFF] ^ (state >> 8);
    return ~state;
}

static void plain_copy(void *to, const void *from, size_t bytes)
{
    memcpy(to, from, bytes);
}

static uint32_t plain_copy_and_checksum(uint32_t crc, void *to, const void *from, size_t bytes)
{
    memcpy(to, from, bytes);
    return plain_checksum(crc, to, bytes);
}

static void plain_fence(void)
{
}

static const struct ucm_kernels plain = {"plain", plain_checksum, plain_copy,
                                         plain_copy_and_checksum, plain_fence};

static void prepare(void)
{
    for (uint32_t value = 0; value < 256; value++) {
        uint32_t state = value;
        for (int bit = 0; bit < 8; bit++)
            state = (state >> 1) ^ (state & 1 ? CASTAGNOLI_REFLECTED : 0);
        byte_table[value] = state;
    }
    const struct ucm_kernels *simd = ucm_detect_simd_kernels();
    fastest = simd ? simd : &plain;
}

const struct ucm_kernels *ucm_kernels(void)
{
    pthread_once(&once, prepare);
    return fastest;
}

const struct ucm_kernels *ucm_plain_kernels(void)
{
    pthread_once(&once, prepare);
    return &plain;
}
