#include "store/scratch.h"

#include "base/clock.h"
#include "base/placement.h"
#include "base/sys.h"
#include "base/util.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>

#define PASSING_LIMIT (64 * UCM_MIB) /* spare ones included; a single record may be larger */
#define LINGERING_LIMIT (4 * UCM_GIB)
#define PATIENCE (20 * UCM_MILLISECOND)
/* A direct read into small pages can be several times slower, even if only its end lies in them. */
#define LEAST_HUGE_BYTES (128 * UCM_KIB)

struct ucm_scratch_buffer {
    struct iovec run;
    size_t mapped_bytes;
    struct ucm_scratch_buffer *next;
    bool lingering;
};

static void free_buffer(struct ucm_scratch_buffer *buffer)
{
    munmap(buffer->run.iov_base, buffer->mapped_bytes);
    free(buffer);
}

static struct ucm_scratch_buffer *make_buffer(size_t bytes)
{
    struct ucm_scratch_buffer *buffer = UCM_SYS_POINTER(malloc, sizeof *buffer);
    if (!buffer)
        return NULL;
    void *memory = ucm_map(-1, bytes);
    if (!memory) {
        free(buffer);
        return NULL;
    }
    UCM_SYS(madvise, memory, bytes, MADV_HUGEPAGE);
    buffer->run.iov_base = memory;
    buffer->mapped_bytes = bytes;
    return buffer;
}

static struct ucm_scratch_buffer *unlink_spare(struct ucm_scratch *scratch,
                                               struct ucm_scratch_buffer **link)
{
    struct ucm_scratch_buffer *buffer = *link;
    *link = buffer->next;
    scratch->spare_bytes -= buffer->mapped_bytes;
    return buffer;
}

/* New memory is slow at its first touch, so buffers are kept; records mostly have one size. */
static struct ucm_scratch_buffer *reuse_or_make(struct ucm_scratch *scratch, size_t bytes)
{
    for (struct ucm_scratch_buffer **link = &scratch->spare; *link; link = &(*link)->next)
        if ((*link)->mapped_bytes == bytes)
            return unlink_spare(scratch, link);
    while (scratch->spare && scratch->spare_bytes + scratch->passing_bytes + bytes > PASSING_LIMIT)
        free_buffer(unlink_spare(scratch, &scratch->spare));
    return make_buffer(bytes);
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
        free_buffer(unlink_spare(scratch, &scratch->spare));
    pthread_cond_destroy(&scratch->room);
    pthread_mutex_destroy(&scratch->lock);
}

static bool exceeds(size_t taken, size_t more, size_t limit)
{
    return taken > 0 && taken + more > limit;
}

int ucm_scratch_take(struct ucm_scratch *scratch, size_t bytes, bool lingering,
                     struct ucm_lease *out)
{
    size_t *taken = lingering ? &scratch->lingering_bytes : &scratch->passing_bytes;
    bool is_huge = !lingering && bytes >= LEAST_HUGE_BYTES;
    size_t mapped = is_huge ? ucm_round_up(bytes, UCM_HUGE_PAGE_BYTES) : bytes;
    struct ucm_scratch_buffer *buffer = NULL;
    int rc = -ENOMEM;
    pthread_mutex_lock(&scratch->lock);
    if (!lingering && exceeds(*taken, mapped, PASSING_LIMIT))
        ucm_cond_wait_until(&scratch->room, &scratch->lock, ucm_now() + PATIENCE);
    if (exceeds(*taken, mapped, lingering ? LINGERING_LIMIT : PASSING_LIMIT))
        rc = lingering ? -ENOSPC : -EAGAIN;
    else if ((buffer = reuse_or_make(scratch, mapped)))
        *taken += mapped;
    if (buffer && !lingering && !exceeds(*taken, mapped, PASSING_LIMIT))
        pthread_cond_signal(&scratch->room); /* one large buffer may have made room for many */
    pthread_mutex_unlock(&scratch->lock);
    if (!buffer)
        return rc;
    buffer->lingering = lingering;
    buffer->run.iov_len = bytes;
    *out = (struct ucm_lease){.runs = &buffer->run, .run_count = 1, .bytes = bytes};
    return 0;
}

void ucm_scratch_return(struct ucm_scratch *scratch, struct ucm_lease *lease)
{
    struct ucm_scratch_buffer *buffer = UCM_CONTAINER(lease->runs, struct ucm_scratch_buffer, run);
    pthread_mutex_lock(&scratch->lock);
    *(buffer->lingering ? &scratch->lingering_bytes : &scratch->passing_bytes) -=
        buffer->mapped_bytes;
    size_t held = scratch->spare_bytes + scratch->passing_bytes;
    bool keep = held == 0 || held + buffer->mapped_bytes <= PASSING_LIMIT;
    if (keep) {
        buffer->next = scratch->spare;
        scratch->spare = buffer;
        scratch->spare_bytes += buffer->mapped_bytes;
    }
    pthread_cond_signal(&scratch->room);
    pthread_mutex_unlock(&scratch->lock);
    if (!keep)
        free_buffer(buffer);
}
