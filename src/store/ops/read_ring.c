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

static size_t memory_for(const struct ucm_shape *shape, size_t kept_bytes)
{
    return ucm_min(shape->header_bytes + ucm_round_up(kept_bytes, UCM_IO_ALIGNMENT), shape->bytes);
}

static int list_runs(const struct ucm_shape *shape, struct ucm_read_ring *ring)
{
    size_t body = shape->bytes - shape->header_bytes;
    size_t ring_bytes = ring->scratch.bytes - shape->header_bytes;
    size_t count = 1 + ucm_divide_up(body, ucm_max(ring_bytes, 1));
    struct iovec *runs = UCM_SYS_POINTER(calloc, count, sizeof *runs);
    if (!runs)
        return -ENOMEM;
    char *memory = ring->scratch.runs->iov_base;
    runs[0] = (struct iovec){memory, shape->header_bytes};
    for (size_t i = 1; i < count; i++)
        runs[i] = (struct iovec){memory + shape->header_bytes,
                                 ucm_min(ring_bytes, body - (i - 1) * ring_bytes)};
    ring->record =
        (struct ucm_record_buffer){.runs = runs, .run_count = count, .bytes = shape->bytes};
    return 0;
}

int ucm_read_ring_open(const struct ucm_span *span, struct ucm_read_ring *ring)
{
    *ring = (struct ucm_read_ring){0};
    struct ucm_shape shape = ucm_span_shape(span);
    size_t kept = span->task->store->read_step_bytes + UCM_TILE_BYTES + largest_shard(shape.layout);
    int rc = ucm_task_take_scratch(span->task, memory_for(&shape, kept), false, &ring->scratch);
    return rc < 0 ? rc : list_runs(&shape, ring);
}

int ucm_read_ring_open_now(const struct ucm_span *span, size_t record_bytes, size_t kept_bytes,
                           struct ucm_read_ring *ring)
{
    *ring = (struct ucm_read_ring){0};
    struct ucm_shape shape = ucm_span_shape(span);
    shape.bytes = record_bytes;
    size_t bytes = memory_for(&shape, kept_bytes);
    int rc = ucm_scratch_take_now(&span->task->store->scratch, bytes, &ring->scratch);
    return rc < 0 ? rc : list_runs(&shape, ring);
}

void ucm_read_ring_close(struct ucm_store *store, struct ucm_read_ring *ring)
{
    free(ring->record.runs);
    ucm_store_return_buffer(store, &ring->scratch);
    *ring = (struct ucm_read_ring){0};
}
