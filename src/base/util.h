#ifndef UCM_BASE_UTIL_H
#define UCM_BASE_UTIL_H

#include "ucm/base.h"

#include <stdbool.h>
#include <stdio.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "stored integers are little-endian");

#define UCM_KIB (UINT64_C(1) << 10)
#define UCM_MIB (UINT64_C(1) << 20)
#define UCM_GIB (UINT64_C(1) << 30)
#define UCM_HUGE_PAGE_BYTES ((size_t)2 << 20)

#define UCM_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define UCM_CONTAINER(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))

static inline uint64_t ucm_min(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline uint64_t ucm_max(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

static inline uint64_t ucm_divide_up(uint64_t value, uint64_t unit)
{
    return (value + unit - 1) / unit;
}

static inline uint64_t ucm_round_up(uint64_t value, uint64_t unit)
{
    return ucm_divide_up(value, unit) * unit;
}

static inline double ucm_gib(uint64_t bytes)
{
    return (double)bytes / (double)UCM_GIB;
}

static inline bool ucm_id_equal(const ucm_id *a, const ucm_id *b)
{
    return memcmp(a, b, sizeof *a) == 0;
}

/* Keys are digests, so any four of their bytes spread evenly over a table. */
static inline uint32_t ucm_id_bucket(const ucm_id *key, uint32_t buckets)
{
    uint32_t word;
    memcpy(&word, key->bytes + 8, sizeof word);
    return (uint32_t)((uint64_t)word * buckets >> 32);
}

struct ucm_hex {
    char text[2 * sizeof(ucm_id) + 1];
};

static inline struct ucm_hex ucm_id_hex(const ucm_id *id)
{
    struct ucm_hex hex = {{0}};
    for (size_t i = 0; i < sizeof *id; i++) {
        hex.text[2 * i] = "0123456789abcdef"[id->bytes[i] >> 4];
        hex.text[2 * i + 1] = "0123456789abcdef"[id->bytes[i] & 15];
    }
    return hex;
}

/* Reads a key at the start of the text. False unless that has just so many lower-case digits. */
static inline bool ucm_id_from_hex(const char *text, ucm_id *id)
{
    if (strspn(text, "0123456789abcdef") != 2 * sizeof *id)
        return false;
    for (size_t i = 0; i < 2 * sizeof *id; i++) {
        int digit = text[i] <= '9' ? text[i] - '0' : text[i] - 'a' + 10;
        id->bytes[i / 2] = (uint8_t)(i % 2 ? id->bytes[i / 2] | digit : digit << 4);
    }
    return true;
}

#endif
