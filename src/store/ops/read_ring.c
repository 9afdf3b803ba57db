#include "store/ops/read_ring.h"

#include "base/sys.h"
#include "base/util.h"

#include <stdlib.h>

static size_t largest_shard(const struct ucm_layout *layout)
{
    size_t largest = 0;
    for (uint32_t shard = 0; shard < layout->shard_count; shard++)
        largest = ucm_max(largest, ucm_shard_bytes(layout, shard));
    return largest;
}

int ucm_read_ring_open(const struct ucm_span *span, struct ucm_read_ring *ring)
{
    *ring = (struct ucm_read_ring){0};
    struct ucm_shape shape = ucm_span_shape(span);
    size_t body = shape.bytes - shape.header_bytes;
    size_t ring_bytes = ucm_round_up(
        span->task->store->read_step_bytes + largest_shard(shape.layout), UCM_IO_ALIGNMENT);
    int rc = ucm_task_take_scratch(span->task, shape.header_bytes + ucm_min(ring_bytes, body),
                                   false, &ring->scratch);
    if (rc < 0)
        return rc;

    size_t count = 1 + ucm_divide_up(body, ring_bytes);
    struct iovec *runs = UCM_SYS_POINTER(calloc, count, sizeof *runs);
    if (!runs)
        return -ENOMEM;
    char *memory = ring->scratch.runs->iov_base;
    runs[0] = (struct iovec){memory, shape.header_bytes};
    for (size_t i = 1; i < count; i++)
        runs[i] = (struct iovec){memory + shape.header_bytes,
                                 ucm_min(ring_bytes, body - (i - 1) * ring_bytes)};
    ring->record =
        (struct ucm_record_buffer){.runs = runs, .run_count = count, .bytes = shape.bytes};
    return 0;
}

void ucm_read_ring_close(struct ucm_store *store, struct ucm_read_ring *ring)
{
    free(ring->record.runs);
    ucm_store_return_buffer(store, &ring->scratch);
}
