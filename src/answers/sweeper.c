#include "answers/sweeper.h"

#include "answers/entries.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "base/sys.h"
#include "base/thread_pool.h"

#include <stdlib.h>

#define PERIOD UCM_SECOND
#define REMOVAL_TIMEOUT (2 * UCM_SECOND)

struct ucm_sweeper {
    struct ucm_job job; /* first, so that it is the sweeper */
    struct ucm_entries *entries;
    struct ucm_thread_pool *thread;
    pthread_mutex_t lock;
    pthread_cond_t stopped;
    bool is_stopped;
};

static bool rest(struct ucm_sweeper *sweeper)
{
    int64_t deadline = ucm_now() + PERIOD;
    pthread_mutex_lock(&sweeper->lock);
    while (!sweeper->is_stopped && ucm_cond_wait_until(&sweeper->stopped, &sweeper->lock, deadline))
        continue;
    bool goes_on = !sweeper->is_stopped;
    pthread_mutex_unlock(&sweeper->lock);
    return goes_on;
}

static void sweep(struct ucm_job *job)
{
    struct ucm_sweeper *sweeper = (struct ucm_sweeper *)job;
    while (rest(sweeper)) {
        int expired = ucm_entries_expire(sweeper->entries);
        int truncated = ucm_entries_truncate_log(sweeper->entries, 0);
        if (expired < 0 || (truncated < 0 && truncated != -EBUSY))
            UCM_WARN_LIMITED("%s", ucm_last_error());
    }
}

int ucm_sweeper_start(const char *path, uint64_t capacity, struct ucm_sweeper **out)
{
    struct ucm_sweeper *sweeper = UCM_SYS_POINTER(calloc, 1, sizeof *sweeper);
    if (!sweeper)
        return UCM_OUT_OF_MEMORY();
    pthread_mutex_init(&sweeper->lock, NULL);
    ucm_cond_init(&sweeper->stopped);
    int rc = ucm_entries_open(path, capacity, &sweeper->entries);
    if (rc == 0)
        rc = ucm_thread_pool_start("ucm-sweeper", 1, &(cpu_set_t){0}, &sweeper->thread);
    if (rc < 0) {
        ucm_sweeper_stop(sweeper);
        return rc;
    }
    sweeper->job.run = sweep;
    ucm_thread_pool_post(sweeper->thread, UCM_PRIORITY_NORMAL, &sweeper->job);
    *out = sweeper;
    return 0;
}

void ucm_sweeper_stop(struct ucm_sweeper *sweeper)
{
    pthread_mutex_lock(&sweeper->lock);
    sweeper->is_stopped = true;
    pthread_cond_signal(&sweeper->stopped);
    pthread_mutex_unlock(&sweeper->lock);
    ucm_thread_pool_free(sweeper->thread);
    if (sweeper->entries)
        ucm_entries_close(sweeper->entries);
    pthread_cond_destroy(&sweeper->stopped);
    pthread_mutex_destroy(&sweeper->lock);
    free(sweeper);
}

int64_t ucm_sweeper_remove(struct ucm_sweeper *sweeper, const ucm_id *tenant, const ucm_id *key)
{
    int64_t removed = ucm_entries_remove(sweeper->entries, tenant, key);
    if (removed < 0)
        return removed;
    /* Also if there was none: it may have expired, or been evicted, within the last period. */
    int rc = ucm_entries_truncate_log(sweeper->entries, REMOVAL_TIMEOUT);
    return rc < 0 ? rc : removed;
}
