/* A lease's runs, addressed as the one range of bytes that they hold. */
#ifndef UCM_RECORD_BUFFER_H
#define UCM_RECORD_BUFFER_H

#include "tier/tier.h"

/* Starts as {.run = lease->runs}, and only moves forward. */
struct ucm_lease_cursor {
    const struct iovec *run;
    size_t run_offset;
};

/* The memory at `offset`: `bytes` of it, or as many as its run still has. */
struct iovec ucm_lease_span(struct ucm_lease_cursor *cursor, size_t offset, size_t bytes);

void ucm_lease_get(const struct ucm_lease *lease, size_t offset, void *to, size_t bytes);
void ucm_lease_put(const struct ucm_lease *lease, size_t offset, const void *from, size_t bytes);
void ucm_lease_zero(const struct ucm_lease *lease, size_t offset, size_t bytes);
uint32_t ucm_lease_sum(const struct ucm_lease *lease, size_t offset, size_t bytes, uint32_t crc);

#endif
