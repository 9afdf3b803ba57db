#include "tier/cache/grower.h"

#include "base/clock.h"

#define LONGEST_SLEEP (100 * UCM_MILLISECOND) /* so that it notices a close */
#define FIRST_RETRY UCM_SECOND
#define LAST_RETRY (60 * UCM_SECOND)
/* Pinning holds a lock of the driver, which the kernel launches of every process need. All members
 * together hold it for one part in this many. */
#define PIN_DUTY 5

static int64_t shorter(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

/* False at the pool's end. */
static bool grow_segment(struct ucm_grower *grower)
{
    struct ucm_pool *pool = grower->pool;
    size_t bytes = ucm_pool_grow(pool, (uint32_t)(grower->grown_bytes / pool->extent_bytes), true);
    grower->grown_bytes += bytes;
    if (bytes > 0 || !atomic_load(&pool->lock_is_stuck))
        return bytes == UCM_POOL_SEGMENT_BYTES;
    ucm_sleep(LONGEST_SLEEP);
    return true;
}

static int count_members(struct ucm_pool *pool)
{
    if (ucm_pool_lock(pool) < 0)
        return 1;
    int count = 0;
    for (size_t word = 0; word < UCM_POOL_MEMBER_WORDS; word++)
        count += __builtin_popcountll(pool->header->members[word]);
    ucm_pool_unlock(pool);
    return count;
}

/* Returns the pause before the next, or -1 if the device refused. */
static int64_t pin_segment(struct ucm_grower *grower)
{
    size_t bytes = ucm_min(UCM_POOL_SEGMENT_BYTES, grower->grown_bytes - grower->pinned_bytes);
    int64_t start = ucm_now();
    if (grower->device->ops->pin(grower->device, grower->pool->data + grower->pinned_bytes, bytes))
        return -1;
    int64_t took = ucm_now() - start;
    grower->pinned_bytes += bytes;
    return shorter(took * (PIN_DUTY * count_members(grower->pool) - 1), UCM_SECOND);
}

static void run(struct ucm_job *job)
{
    struct ucm_grower *grower = UCM_CONTAINER(job, struct ucm_grower, job);
    bool pins = grower->device->ops->pin != NULL, was_refused = false;
    int64_t pin_at = 0, retry = FIRST_RETRY;
    for (bool grows = true; !atomic_load(&grower->closing);) {
        bool has_unpinned = pins && grower->pinned_bytes < grower->grown_bytes;
        int64_t wait = pin_at - ucm_now();
        if (has_unpinned && wait <= 0) {
            int64_t pause = pin_segment(grower);
            was_refused |= pause < 0;
            pin_at = ucm_now() + (pause < 0 ? retry : pause);
            retry = pause < 0 ? shorter(2 * retry, LAST_RETRY) : FIRST_RETRY;
        } else if (grows) {
            grows = grow_segment(grower);
        } else if (has_unpinned) {
            ucm_sleep(shorter(wait, LONGEST_SLEEP));
        } else {
            return;
        }
        atomic_store(&grower->ready_bytes,
                     pins && !was_refused ? grower->pinned_bytes : grower->grown_bytes);
    }
}

int ucm_grower_start(struct ucm_grower *grower, struct ucm_pool *pool, struct ucm_device *device,
                     const cpu_set_t *cores)
{
    *grower = (struct ucm_grower){.job.run = run, .pool = pool, .device = device};
    int rc = ucm_thread_pool_start("ucm-grow", 1, cores, &grower->thread);
    if (rc == 0)
        ucm_thread_pool_post(grower->thread, UCM_PRIORITY_NORMAL, &grower->job);
    return rc;
}

void ucm_grower_stop(struct ucm_grower *grower)
{
    atomic_store(&grower->closing, true);
    ucm_thread_pool_free(grower->thread);
    for (size_t at = 0; at < grower->pinned_bytes; at += UCM_POOL_SEGMENT_BYTES)
        grower->device->ops->unpin(grower->device, grower->pool->data + at);
}
