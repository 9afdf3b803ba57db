#ifndef UCM_BASE_KERNELS_SIMD_H
#define UCM_BASE_KERNELS_SIMD_H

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

/* NULL where the CPU lacks the instructions. Called once. */
const struct ucm_kernels *ucm_detect_simd_kernels(void);

#endif
