#include "store/scratch.h"

#include "base/sys.h"
#include "base/util.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>

#define PASSING_LIMIT (64 * UCM_MIB) /* spare ones included; a single record may be larger */
#define LINGERING_LIMIT (4 * UCM_GIB)

struct ucm_scratch_buffer {
    struct iovec run;
    struct ucm_scratch_buffer *next;
    bool lingering;
};

static void free_buffer(struct ucm_scratch_buffer *buffer)
{
    munmap(buffer->run.iov_base, buffer->run.iov_len);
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
    buffer->run = (struct iovec){memory, bytes};
    return buffer;
}

static struct ucm_scratch_buffer *unlink_spare(struct ucm_scratch *scratch,
                                               struct ucm_scratch_buffer **link)
{
    struct ucm_scratch_buffer *buffer = *link;
    *link = buffer->next;
    scratch->spare_bytes -= buffer->run.iov_len;
    return buffer;
}

/* New memory is slow at its first touch, so buffers are kept; records mostly have one size. */
static struct ucm_scratch_buffer *reuse_or_make(struct ucm_scratch *scratch, size_t bytes)
{
    for (struct ucm_scratch_buffer **link = &scratch->spare; *link; link = &(*link)->next)
        if ((*link)->run.iov_len == bytes)
            return unlink_spare(scratch, link);
    while (scratch->spare && scratch->spare_bytes + scratch->passing_bytes + bytes > PASSING_LIMIT)
        free_buffer(unlink_spare(scratch, &scratch->spare));
    return make_buffer(bytes);
}

void ucm_scratch_init(struct ucm_scratch *scratch)
{
    *scratch = (struct ucm_scratch){0};
    pthread_mutex_init(&scratch->lock, NULL);
}

void ucm_scratch_destroy(struct ucm_scratch *scratch)
{
    while (scratch->spare)
        free_buffer(unlink_spare(scratch, &scratch->spare));
    pthread_mutex_destroy(&scratch->lock);
}

int ucm_scratch_take(struct ucm_scratch *scratch, size_t bytes, bool lingering,
                     struct ucm_lease *out)
{
    size_t *taken = lingering ? &scratch->lingering_bytes : &scratch->passing_bytes;
    struct ucm_scratch_buffer *buffer = NULL;
    int rc = -ENOMEM;
    pthread_mutex_lock(&scratch->lock);
    if (*taken > 0 && *taken + bytes > (lingering ? LINGERING_LIMIT : PASSING_LIMIT))
        rc = lingering ? -ENOSPC : -EAGAIN;
    else if ((buffer = reuse_or_make(scratch, bytes)))
        *taken += bytes;
    pthread_mutex_unlock(&scratch->lock);
    if (!buffer)
        return rc;
    buffer->lingering = lingering;
    *out = (struct ucm_lease){.runs = &buffer->run, .run_count = 1, .bytes = bytes};
    return 0;
}

void ucm_scratch_return(struct ucm_scratch *scratch, struct ucm_lease *lease)
{
    struct ucm_scratch_buffer *buffer = UCM_CONTAINER(lease->runs, struct ucm_scratch_buffer, run);
    pthread_mutex_lock(&scratch->lock);
    *(buffer->lingering ? &scratch->lingering_bytes : &scratch->passing_bytes) -= lease->bytes;
    size_t held = scratch->spare_bytes + scratch->passing_bytes;
    bool keep = held == 0 || held + lease->bytes <= PASSING_LIMIT;
    if (keep) {
        buffer->next = scratch->spare;
        scratch->spare = buffer;
        scratch->spare_bytes += lease->bytes;
    }
    pthread_mutex_unlock(&scratch->lock);
    if (!keep)
        free_buffer(buffer);
}
