#include "store/scratch.h"

#include "base/clock.h"
#include "base/sys.h"

#include <stdlib.h>

#define ARENA_BYTES (UCM_SCRATCH_UNITS * UCM_SCRATCH_UNIT_BYTES)
#define PARTIAL_LIMIT (4 * UCM_GIB)
#define TIMEOUT (20 * UCM_MILLISECOND)

/* A record that is larger than the arena takes all its units, and memory from the heap. */
struct allocation {
    struct iovec run;
    size_t first_unit, units, partial_bytes;
    void *heap;
};

void ucm_scratch_init(struct ucm_scratch *scratch)
{
    *scratch = (struct ucm_scratch){0};
    pthread_mutex_init(&scratch->lock, NULL);
    ucm_cond_init(&scratch->room);
}

static bool map_arena(struct ucm_scratch *scratch)
{
    /* A direct read into small pages can be several times slower. */
    if (!scratch->arena && (scratch->arena = ucm_map(-1, ARENA_BYTES)))
        UCM_SYS(madvise, scratch->arena, ARENA_BYTES, MADV_HUGEPAGE);
    return scratch->arena != NULL;
}

void ucm_scratch_pin(struct ucm_scratch *scratch, struct ucm_device *device)
{
    if (device->ops->pin && map_arena(scratch) &&
        device->ops->pin(device, scratch->arena, ARENA_BYTES) == 0)
        scratch->pinned_for = device;
}

void ucm_scratch_destroy(struct ucm_scratch *scratch)
{
    if (scratch->pinned_for)
        scratch->pinned_for->ops->unpin(scratch->pinned_for, scratch->arena);
    if (scratch->arena)
        munmap(scratch->arena, ARENA_BYTES);
    pthread_cond_destroy(&scratch->room);
    pthread_mutex_destroy(&scratch->lock);
}

/* The first that fit, so that few pages are ever touched. */
static bool take_units(struct ucm_scratch *scratch, struct allocation *allocation)
{
    for (size_t unit = 0, vacant = 0; unit < UCM_SCRATCH_UNITS; unit++) {
        vacant = scratch->is_taken[unit] ? 0 : vacant + 1;
        if (vacant == allocation->units) {
            allocation->first_unit = unit + 1 - vacant;
            memset(scratch->is_taken + allocation->first_unit, true, vacant);
            return true;
        }
    }
    return false;
}

static int take_room(struct ucm_scratch *scratch, struct allocation *allocation, int64_t timeout)
{
    int rc = 0;
    pthread_mutex_lock(&scratch->lock);
    if (allocation->units > 0) {
        rc = map_arena(scratch) ? 0 : -ENOMEM;
        for (int64_t deadline = ucm_now() + timeout; rc == 0 && !take_units(scratch, allocation);)
            rc = ucm_cond_wait_until(&scratch->room, &scratch->lock, deadline) ? 0 : -EAGAIN;
    } else if (scratch->partial_bytes + allocation->partial_bytes > PARTIAL_LIMIT) {
        rc = -ENOSPC;
    } else {
        scratch->partial_bytes += allocation->partial_bytes;
    }
    pthread_mutex_unlock(&scratch->lock);
    return rc;
}

static void release(struct ucm_scratch *scratch, struct allocation *allocation)
{
    free(allocation->heap);
    pthread_mutex_lock(&scratch->lock);
    memset(scratch->is_taken + allocation->first_unit, false, allocation->units);
    scratch->partial_bytes -= allocation->partial_bytes;
    pthread_cond_broadcast(&scratch->room);
    pthread_mutex_unlock(&scratch->lock);
    free(allocation);
}

static int take(struct ucm_scratch *scratch, struct allocation wanted, int64_t timeout,
                struct ucm_record_buffer *out)
{
    struct allocation *allocation = UCM_SYS_POINTER(malloc, sizeof *allocation);
    if (!allocation)
        return -ENOMEM;
    *allocation = wanted;
    int rc = take_room(scratch, allocation, timeout);
    if (rc < 0) {
        free(allocation);
        return rc;
    }
    size_t bytes = wanted.run.iov_len;
    if (bytes > wanted.units * UCM_SCRATCH_UNIT_BYTES)
        allocation->run.iov_base = allocation->heap = ucm_buffer_allocate(bytes);
    else
        allocation->run.iov_base = scratch->arena + allocation->first_unit * UCM_SCRATCH_UNIT_BYTES;
    if (!allocation->run.iov_base) {
        release(scratch, allocation);
        return -ENOMEM;
    }
    *out = (struct ucm_record_buffer){.runs = &allocation->run, .run_count = 1, .bytes = bytes};
    return 0;
}

static struct allocation in_arena(size_t bytes)
{
    size_t units = ucm_divide_up(bytes, UCM_SCRATCH_UNIT_BYTES);
    return (struct allocation){.run.iov_len = bytes, .units = ucm_min(units, UCM_SCRATCH_UNITS)};
}

int ucm_scratch_take(struct ucm_scratch *scratch, size_t bytes, bool is_partial,
                     struct ucm_record_buffer *out)
{
    struct allocation partial = {.run.iov_len = bytes, .partial_bytes = bytes};
    return take(scratch, is_partial ? partial : in_arena(bytes), TIMEOUT, out);
}

int ucm_scratch_take_now(struct ucm_scratch *scratch, size_t bytes, struct ucm_record_buffer *out)
{
    if (bytes <= ARENA_BYTES / 8 && take(scratch, in_arena(bytes), 0, out) == 0)
        return 0;
    return take(scratch, (struct allocation){.run.iov_len = bytes}, 0, out);
}

void ucm_scratch_return(struct ucm_scratch *scratch, struct ucm_record_buffer *buffer)
{
    release(scratch, UCM_CONTAINER(buffer->runs, struct allocation, run));
}
