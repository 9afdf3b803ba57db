/* The work that runs per byte. Every instruction set gives the same results as the plain twin. */
#ifndef UCM_BASE_KERNELS_H
#define UCM_BASE_KERNELS_H

#include <stddef.h>
#include <stdint.h>

struct ucm_kernels {
    const char *name;
    /* CRC-32C of the bytes that gave `crc` followed by these; 0 is the checksum of no bytes. */
    uint32_t (*checksum)(uint32_t crc, const void *data, size_t bytes);
    /* Copies past the CPU's caches. Other threads see the bytes only after `fence`. */
    void (*copy)(void *to, const void *from, size_t bytes);
    /* Both, in one pass. */
    uint32_t (*copy_and_checksum)(uint32_t crc, void *to, const void *from, size_t bytes);
    void (*fence)(void);
};

const struct ucm_kernels *ucm_kernels(void); /* the fastest that this CPU runs */
const struct ucm_kernels *ucm_plain_kernels(void);

static inline uint32_t ucm_crc32c(uint32_t crc, const void *data, size_t bytes)
{
    return ucm_kernels()->checksum(crc, data, bytes);
}

/* From kernels_simd.c: NULL where the CPU lacks the instructions. Called once. */
const struct ucm_kernels *ucm_detect_simd_kernels(void);

#endif
