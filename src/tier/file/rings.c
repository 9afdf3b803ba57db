#include "tier/file/rings.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/sys.h"
#include "base/thread_pool.h"
#include "tier/file/mount.h"

#include <stdlib.h>

#define MAX_CHANNELS 16
#define BUFFER_BYTES (UCM_RING_DEPTH * UCM_RING_PIECE_BYTES)
#define ANY_NODE (-1)
#define CLOSING_TIMEOUT (2 * UCM_SECOND)

struct ucm_rings {
    struct ucm_hf3fs library;
    char mount[UCM_HF3FS_MOUNT_BYTES];
    pthread_mutex_t lock;
    pthread_cond_t returned;
    struct ucm_hf3fs_channel *idle;
    unsigned lent, generation;
    struct ucm_job closing;
};

static int make_buffer(const struct ucm_rings *rings, struct ucm_hf3fs_buffer *buffer)
{
    int rc = rings->library.iovcreate(buffer, rings->mount, BUFFER_BYTES, 0, ANY_NODE);
    if (rc < 0)
        return rc;
    rings->library.iovunlink(buffer); /* or a process that is killed leaves it in /dev/shm */
    /* A full /dev/shm would otherwise be SIGBUS. Kernels before 5.14 cannot tell. */
    rc = UCM_SYS(madvise, buffer->base, BUFFER_BYTES, MADV_POPULATE_WRITE);
    if (rc != -EFAULT && rc != -ENOMEM)
        return 0;
    rings->library.iovdestroy(buffer);
    return -ENOMEM;
}

/* With a batch of 0, the daemon starts on each request as soon as it sees it. */
static int make_ring(const struct ucm_rings *rings, struct ucm_hf3fs_ring *ring, bool reads)
{
    return rings->library.iorcreate4(ring, rings->mount, UCM_RING_DEPTH, reads, 0, 0, ANY_NODE, 0);
}

static int make_channel(const struct ucm_rings *rings, unsigned generation,
                        struct ucm_hf3fs_channel **out)
{
    struct ucm_hf3fs_channel *channel = UCM_SYS_POINTER(calloc, 1, sizeof *channel);
    int rc = channel ? make_buffer(rings, &channel->buffer) : -ENOMEM;
    if (rc == 0) {
        if ((rc = make_ring(rings, &channel->reads, true)) == 0) {
            if ((rc = make_ring(rings, &channel->writes, false)) == 0) {
                channel->generation = generation;
                *out = channel;
                return 0;
            }
            rings->library.iordestroy(&channel->reads);
        }
        rings->library.iovdestroy(&channel->buffer);
    }
    free(channel);
    return rc;
}

/* The daemon has a mapping of its own, where any late I/O then lands. */
static void destroy_channels(const struct ucm_rings *rings, struct ucm_hf3fs_channel *list)
{
    for (struct ucm_hf3fs_channel *next; list; list = next) {
        next = list->next;
        rings->library.iordestroy(&list->reads);
        rings->library.iordestroy(&list->writes);
        rings->library.iovdestroy(&list->buffer);
        free(list);
    }
}

static void end_loan(struct ucm_rings *rings)
{
    pthread_mutex_lock(&rings->lock);
    rings->lent--;
    pthread_cond_signal(&rings->returned);
    pthread_mutex_unlock(&rings->lock);
}

int ucm_rings_borrow(struct ucm_rings *rings, int64_t deadline, struct ucm_hf3fs_channel **out)
{
    pthread_mutex_lock(&rings->lock);
    while (rings->lent == MAX_CHANNELS &&
           ucm_cond_wait_until(&rings->returned, &rings->lock, deadline))
        continue;
    bool has_room = rings->lent < MAX_CHANNELS;
    unsigned generation = rings->generation;
    rings->lent += has_room;
    *out = has_room ? rings->idle : NULL;
    if (*out)
        rings->idle = (*out)->next;
    pthread_mutex_unlock(&rings->lock);
    if (!has_room)
        return -ETIMEDOUT;
    int rc = *out ? 0 : make_channel(rings, generation, out);
    if (rc < 0)
        end_loan(rings);
    return rc;
}

void ucm_rings_return(struct ucm_rings *rings, struct ucm_hf3fs_channel *channel,
                      bool has_io_in_flight)
{
    pthread_mutex_lock(&rings->lock);
    channel->next = NULL;
    if (channel->generation == rings->generation) {
        channel->next = rings->idle;
        rings->idle = has_io_in_flight ? NULL : channel;
        rings->generation += has_io_in_flight;
    }
    bool is_kept = rings->idle == channel;
    pthread_mutex_unlock(&rings->lock);
    if (!is_kept)
        destroy_channels(rings, channel);
    end_loan(rings);
}

static int find_mount(struct ucm_rings *rings, const char *directory)
{
    /* The library would take a mount that is down for none, or throw. */
    int rc = ucm_mount_refresh_quickly(directory);
    if (rc < 0)
        return UCM_FAIL(-rc, "cannot reach %s (%s): check its mount", directory, ucm_strerror(rc));
    int bytes = rings->library.extract_mount_point(rings->mount, sizeof rings->mount, directory);
    if (bytes < 0)
        return UCM_FAIL(EINVAL,
                        "%s is not on 3FS: give DS3FS a directory below a mount that has "
                        "3fs-virt, or use Posix or NFS",
                        directory);
    if (bytes > (int)sizeof rings->mount)
        return UCM_FAIL(EINVAL, "the mount point of %s is too long for 3FS's library: shorten it",
                        directory);
    return 0;
}

static int try_channel(struct ucm_rings *rings)
{
    int rc = make_channel(rings, rings->generation, &rings->idle);
    if (rc < 0)
        return UCM_FAIL(-rc,
                        "cannot share memory with the 3FS daemon of %s (%s): it must see this "
                        "process's /dev/shm, which needs 64 MiB free",
                        rings->mount, ucm_strerror(rc));
    return 0;
}

static void destroy_idle(struct ucm_job *job)
{
    struct ucm_rings *rings = UCM_CONTAINER(job, struct ucm_rings, closing);
    destroy_channels(rings, rings->idle);
}

/* On another thread, since the library tells the daemon, which may hang. */
static bool destroy_idle_in_time(struct ucm_rings *rings)
{
    struct ucm_thread_pool *closer;
    if (ucm_thread_pool_start("ucm-3fs", 1, &(cpu_set_t){0}, &closer) < 0)
        return false;
    ucm_thread_pool_post(closer, UCM_PRIORITY_NORMAL, &rings->closing);
    if (!ucm_thread_pool_drain(closer, ucm_now() + CLOSING_TIMEOUT))
        return false;
    ucm_thread_pool_free(closer);
    return true;
}

int ucm_rings_open(const struct ucm_hf3fs *library, const char *directory, struct ucm_rings **out)
{
    struct ucm_rings *rings = UCM_SYS_POINTER(calloc, 1, sizeof *rings);
    if (!rings)
        return UCM_OUT_OF_MEMORY();
    rings->library = *library;
    rings->closing.run = destroy_idle;
    pthread_mutex_init(&rings->lock, NULL);
    ucm_cond_init(&rings->returned);
    int rc = find_mount(rings, directory);
    if (rc == 0 && (rc = try_channel(rings)) == 0)
        *out = rings;
    else
        ucm_rings_close(rings);
    return rc;
}

void ucm_rings_close(struct ucm_rings *rings)
{
    if (!rings || (rings->idle && !destroy_idle_in_time(rings)))
        return;
    pthread_cond_destroy(&rings->returned);
    pthread_mutex_destroy(&rings->lock);
    free(rings);
}
