/* A record buffer's runs, addressed as the one range of bytes that they hold. */
#ifndef UCM_RECORD_BUFFER_H
#define UCM_RECORD_BUFFER_H

#include "ucm/tier.h"

/* Memory that holds one record. A run never spans two allocations. */
struct ucm_record_buffer {
    struct iovec *runs;
    size_t run_count;
    size_t bytes;
    struct ucm_tier *cache; /* NULL for the store's own scratch memory */
    uint32_t slot;
    bool unchecked; /* from an adopted pool, and not verified since */
};

/* Aligned for direct I/O, as `bytes` must be. The caller frees it. */
void *ucm_buffer_allocate(size_t bytes);

void ucm_buffer_get(const struct ucm_record_buffer *buffer, size_t offset, void *to, size_t bytes);
void ucm_buffer_put(const struct ucm_record_buffer *buffer, size_t offset, const void *from,
                    size_t bytes);
void ucm_buffer_zero(const struct ucm_record_buffer *buffer, size_t offset, size_t bytes);
uint32_t ucm_buffer_checksum(const struct ucm_record_buffer *buffer, size_t offset, size_t bytes,
                             uint32_t crc);

#endif
