#include "store/scratch.h"

#include "base/clock.h"
#include "base/sys.h"
#include "base/util.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>

#define TRANSIENT_LIMIT (64 * UCM_MIB) /* spare ones included; a single record may be larger */
#define PARTIAL_LIMIT (4 * UCM_GIB)
#define TIMEOUT (20 * UCM_MILLISECOND)
/* A direct read into small pages can be several times slower, even if only its end lies in them. */
#define MIN_HUGE_BYTES (128 * UCM_KIB)

struct ucm_scratch_mapping {
    struct iovec run;
    size_t mapped_bytes;
    struct ucm_scratch_mapping *next;
    bool is_partial;
};

static void free_mapping(struct ucm_scratch_mapping *mapping)
{
    munmap(mapping->run.iov_base, mapping->mapped_bytes);
    free(mapping);
}

static struct ucm_scratch_mapping *make_mapping(size_t bytes)
{
    struct ucm_scratch_mapping *mapping = UCM_SYS_POINTER(malloc, sizeof *mapping);
    if (!mapping)
        return NULL;
    void *memory = ucm_map(-1, bytes);
    if (!memory) {
        free(mapping);
        return NULL;
    }
    UCM_SYS(madvise, memory, bytes, MADV_HUGEPAGE);
    mapping->run.iov_base = memory;
    mapping->mapped_bytes = bytes;
    return mapping;
}

static struct ucm_scratch_mapping *unlink_spare(struct ucm_scratch *scratch,
                                                struct ucm_scratch_mapping **link)
{
    struct ucm_scratch_mapping *mapping = *link;
    *link = mapping->next;
    scratch->spare_bytes -= mapping->mapped_bytes;
    return mapping;
}

/* New memory is slow at its first touch, so buffers are kept; records mostly have one size. */
static struct ucm_scratch_mapping *reuse_or_make(struct ucm_scratch *scratch, size_t bytes)
{
    for (struct ucm_scratch_mapping **link = &scratch->spare; *link; link = &(*link)->next)
        if ((*link)->mapped_bytes == bytes)
            return unlink_spare(scratch, link);
    while (scratch->spare &&
           scratch->spare_bytes + scratch->transient_bytes + bytes > TRANSIENT_LIMIT)
        free_mapping(unlink_spare(scratch, &scratch->spare));
    return make_mapping(bytes);
}

void ucm_scratch_init(struct ucm_scratch *scratch)
{
    *scratch = (struct ucm_scratch){0};
    pthread_mutex_init(&scratch->lock, NULL);
    ucm_cond_init(&scratch->room);
}

void ucm_scratch_destroy(struct ucm_scratch *scratch)
{
    while (scratch->spare)
        free_mapping(unlink_spare(scratch, &scratch->spare));
    pthread_cond_destroy(&scratch->room);
    pthread_mutex_destroy(&scratch->lock);
}

static bool exceeds(size_t taken, size_t more, size_t limit)
{
    return taken > 0 && taken + more > limit;
}

int ucm_scratch_take(struct ucm_scratch *scratch, size_t bytes, bool is_partial,
                     struct ucm_record_buffer *out)
{
    size_t *taken = is_partial ? &scratch->partial_bytes : &scratch->transient_bytes;
    bool is_huge = !is_partial && bytes >= MIN_HUGE_BYTES;
    size_t mapped = is_huge ? ucm_round_up(bytes, UCM_HUGE_PAGE_BYTES) : bytes;
    struct ucm_scratch_mapping *mapping = NULL;
    int rc = -ENOMEM;
    pthread_mutex_lock(&scratch->lock);
    if (!is_partial && exceeds(*taken, mapped, TRANSIENT_LIMIT))
        ucm_cond_wait_until(&scratch->room, &scratch->lock, ucm_now() + TIMEOUT);
    if (exceeds(*taken, mapped, is_partial ? PARTIAL_LIMIT : TRANSIENT_LIMIT))
        rc = is_partial ? -ENOSPC : -EAGAIN;
    else if ((mapping = reuse_or_make(scratch, mapped)))
        *taken += mapped;
    if (mapping && !is_partial && !exceeds(*taken, mapped, TRANSIENT_LIMIT))
        pthread_cond_signal(&scratch->room); /* one large mapping may have made room for many */
    pthread_mutex_unlock(&scratch->lock);
    if (!mapping)
        return rc;
    mapping->is_partial = is_partial;
    mapping->run.iov_len = bytes;
    *out = (struct ucm_record_buffer){.runs = &mapping->run, .run_count = 1, .bytes = bytes};
    return 0;
}

void ucm_scratch_return(struct ucm_scratch *scratch, struct ucm_record_buffer *buffer)
{
    struct ucm_scratch_mapping *mapping =
        UCM_CONTAINER(buffer->runs, struct ucm_scratch_mapping, run);
    pthread_mutex_lock(&scratch->lock);
    *(mapping->is_partial ? &scratch->partial_bytes : &scratch->transient_bytes) -=
        mapping->mapped_bytes;
    size_t held = scratch->spare_bytes + scratch->transient_bytes;
    bool keep = held == 0 || held + mapping->mapped_bytes <= TRANSIENT_LIMIT;
    if (keep) {
        mapping->next = scratch->spare;
        scratch->spare = mapping;
        scratch->spare_bytes += mapping->mapped_bytes;
    }
    pthread_cond_signal(&scratch->room);
    pthread_mutex_unlock(&scratch->lock);
    if (!keep)
        free_mapping(mapping);
}
