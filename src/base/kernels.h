/* Checksums and copies. Every instruction set gives the same results as the plain C version. */
#ifndef UCM_BASE_KERNELS_H
#define UCM_BASE_KERNELS_H

#include "base/kernels_simd.h"

const struct ucm_kernels *ucm_kernels(void); /* the fastest that this CPU runs */
const struct ucm_kernels *ucm_plain_kernels(void);

static inline uint32_t ucm_crc32c(uint32_t crc, const void *data, size_t bytes)
{
    return ucm_kernels()->checksum(crc, data, bytes);
}

#endif
