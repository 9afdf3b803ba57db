#include "store/ops/hand_off.h"

#include "base/clock.h"
#include "base/sys.h"
#include "base/util.h"
#include "store/metrics.h"
#include "store/ops/cells.h"
#include "store/touch_queue.h"
#include "store/writeback.h"

#include <stdlib.h>

#define RETRY_PAUSE (50 * UCM_MILLISECOND)

/* A record's write to the tiers between Cache and the last. */
struct backfill {
    struct ucm_job job;
    struct ucm_store *store;
    struct ucm_record_ref ref;
};

static void run_backfill(struct ucm_job *job)
{
    struct backfill *backfill = UCM_CONTAINER(job, struct backfill, job);
    struct ucm_store *store = backfill->store;
    struct ucm_record_buffer buffer = {0};
    ucm_write_throttle_wait(&store->write_throttle);
    if (ucm_cache_acquire(store->cache, &backfill->ref, &buffer) == 0)
        ucm_write_lower(store, &backfill->ref, &buffer, store->lower_count - 1);
    ucm_store_return_buffer(store, &buffer);
    free(backfill);
}

/* Not by Cache's queue of dirty records, which would send it to the last tier again. */
static void post_backfill(struct ucm_store *store, const struct ucm_record_ref *ref)
{
    struct backfill *backfill = UCM_SYS_POINTER(malloc, sizeof *backfill);
    if (!backfill)
        return;
    *backfill = (struct backfill){.job.run = run_backfill, .store = store, .ref = *ref};
    ucm_store_post(store, UCM_THREADS_WRITE, &backfill->job);
}

static int fill(const struct ucm_span *span, const struct ucm_record_buffer *buffer)
{
    return ucm_copy_and_seal(span, buffer, span->task->batch.position + span->first, NULL);
}

/* Never waits for room. Leaves the buffer empty unless it holds the record. */
static void keep_in_cache(const struct ucm_span *span, struct ucm_record_buffer *buffer)
{
    struct ucm_store *store = span->task->store;
    size_t bytes = ucm_span_shape(span).bytes;
    int rc = ucm_cache_reserve(store->cache, span->refs, bytes, UCM_FOR_DUMP, buffer);
    if (rc == 0 && (rc = fill(span, buffer)) == 0)
        ucm_cache_publish(store->cache, buffer, false);
    if (rc == -EEXIST)
        rc = ucm_cache_acquire(store->cache, span->refs, buffer);
    if (rc < 0 || buffer->unchecked || buffer->bytes != bytes)
        ucm_store_return_buffer(store, buffer);
}

/* A lookup may answer from memory. The touch asks the medium, and wards off eviction. */
static bool has_record(struct ucm_lower *lower, const struct ucm_record_ref *ref)
{
    bool found = false;
    ucm_lower_lookup(lower, ref, 1, &found);
    return found && ucm_lower_touch(lower, ref) == 0;
}

static int deliver(const struct ucm_span *span, struct ucm_record_buffer *buffer)
{
    struct ucm_store *store = span->task->store;
    struct ucm_lower *last = &store->lowers[store->lower_count - 1];
    if (store->cache)
        keep_in_cache(span, buffer);
    if (has_record(last, span->refs))
        return 0;
    if (!buffer->runs) {
        int rc = ucm_task_take_scratch(span->task, ucm_span_shape(span).bytes, false, buffer);
        if (rc < 0 || (rc = fill(span, buffer)) < 0)
            return rc;
    }
    ucm_touch_queue_post(store); /* the write may start an eviction, which should know of them */
    int rc = ucm_lower_write(last, span->refs, buffer);
    if (rc == 0 && !buffer->cache)
        ucm_write_lower(store, span->refs, buffer, store->lower_count - 1);
    return rc;
}

static void run_again(struct ucm_job *job)
{
    if (ucm_task_check(UCM_CONTAINER(job, struct ucm_span, job)->task) == 0)
        ucm_sleep(RETRY_PAUSE);
    ucm_hand_off_run(job);
}

void ucm_hand_off_run(struct ucm_job *job)
{
    struct ucm_span *span = UCM_CONTAINER(job, struct ucm_span, job);
    struct ucm_store *store = span->task->store;
    int rc = ucm_task_check(span->task);
    if (rc == 0) {
        struct ucm_record_buffer buffer = {0};
        rc = deliver(span, &buffer);
        ucm_store_return_buffer(store, &buffer);
        if (rc < 0 && !ucm_is_denial(rc)) {
            /* Behind all other work, so that an outage does not shut out loads from other tiers. */
            job->run = run_again;
            ucm_thread_pool_post(store->thread_pools[UCM_THREADS_READ], UCM_PRIORITY_IDLE, job);
            return;
        }
    }
    if (rc < 0)
        ucm_count_dropped(store);
    if (store->cache && store->lower_count > 1)
        post_backfill(store, span->refs);
    ucm_span_finish(span, rc < 0 ? rc : ucm_tier_index(store, store->lower_count - 1));
}
