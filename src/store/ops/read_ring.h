/* A small ring buffer that stands for a whole record, because its runs repeat. Bytes that are
 * passed on as they arrive then never leave the CPU's cache, and a record of any size fits. */
#ifndef UCM_STORE_OPS_READ_RING_H
#define UCM_STORE_OPS_READ_RING_H

#include "store/task.h"

struct ucm_read_ring {
    struct ucm_record_buffer scratch;
    /* Keeps the header, the latest step, and the cell or the tile that it began in. */
    struct ucm_record_buffer record;
};

/* Both need ucm_read_ring_close, even if they fail. The first is for the raw record. The second
 * never waits for memory, since its caller may hold some. */
int ucm_read_ring_open(const struct ucm_span *span, struct ucm_read_ring *ring);
int ucm_read_ring_open_now(const struct ucm_span *span, size_t record_bytes, size_t kept_bytes,
                           struct ucm_read_ring *ring);
void ucm_read_ring_close(struct ucm_store *store, struct ucm_read_ring *ring);

#endif
