#include "store/writeback.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/util.h"
#include "store/admission.h"
#include "store/metrics.h"
#include "store/touch_queue.h"

int ucm_write_lower(struct ucm_store *store, const struct ucm_record_ref *ref,
                    const struct ucm_record_buffer *record, size_t count)
{
    if (count > 0)
        ucm_touch_queue_post(store); /* a write may start an eviction, which should know of them */
    int rc = 0;
    for (size_t i = 0; i < count; i++)
        rc = ucm_offer_lower(store, i, ref, record);
    if (rc < 0 && count == store->lower_count)
        ucm_count_dropped(store);
    return rc;
}

static bool write_oldest(struct ucm_store *store)
{
    struct ucm_record_ref ref;
    struct ucm_record_buffer buffer = {0};
    if (ucm_cache_claim_dirty(store->cache, &ref, &buffer) < 0)
        return false;
    int rc = ucm_write_lower(store, &ref, &buffer, store->lower_count);
    ucm_cache_mark_clean(store->cache, &buffer, rc < 0);
    ucm_store_return_buffer(store, &buffer);
    return true;
}

static void run_writer(struct ucm_job *job)
{
    struct ucm_writer *writer = UCM_CONTAINER(job, struct ucm_writer, job);
    struct ucm_store *store = writer->store;
    ucm_write_throttle_wait(&store->write_throttle);
    atomic_store(&writer->posted, false);
    /* One record a turn, so that the thread pool's other work is not shut out, and a store that is
     * closing does not go on with the records of those that stay. */
    if (!write_oldest(store))
        return;
    pthread_mutex_lock(&store->lock);
    bool closing = store->closing;
    pthread_mutex_unlock(&store->lock);
    if (!closing && !atomic_exchange(&writer->posted, true))
        ucm_store_post(store, UCM_THREADS_WRITE, job);
}

void ucm_writeback_init(struct ucm_store *store)
{
    for (size_t i = 0; i < store->writeback.writer_count; i++) {
        store->writeback.writers[i].job.run = run_writer;
        store->writeback.writers[i].store = store;
    }
    struct ucm_cache_state state;
    if (!store->cache || ucm_cache_state(store->cache, &state) < 0)
        return;
    atomic_store(&store->writeback.lost_writes_seen, state.lost_writes);
    if (state.oldest_unclaimed != UINT64_MAX)
        ucm_store_wake_writers(store);
}

/* Waits a little for dirty records to go, or gives one up if the tiers below have stalled. */
static void make_room(struct ucm_store *store)
{
    bool stalled = false;
    for (size_t i = 0; i < store->lower_count; i++)
        stalled |= !ucm_lower_is_up(&store->lowers[i]);
    /* The writers may all hang in that tier; from here its breaker fails the write at once. */
    if (stalled && write_oldest(store))
        return;
    ucm_store_wake_writers(store);
    ucm_sleep(200 * UCM_MICROSECOND);
}

int ucm_writeback_wait(struct ucm_store *store, struct ucm_task *task, int64_t deadline)
{
    if (!store->cache)
        return 0;
    ucm_cache_maintain(store->cache);
    struct ucm_cache_state state;
    int rc = ucm_cache_state(store->cache, &state);
    for (uint64_t newest = rc == 0 ? state.newest_write : 0;
         rc == 0 && state.oldest_dirty <= newest;) {
        if (state.oldest_unclaimed <= newest)
            ucm_store_wake_writers(store);
        ucm_sleep(UCM_MILLISECOND);
        if (ucm_now() > deadline)
            return -ETIMEDOUT;
        rc = task ? ucm_task_check(task) : 0;
        if (rc == 0)
            rc = ucm_cache_state(store->cache, &state);
    }
    if (rc == 0 &&
        atomic_exchange(&store->writeback.lost_writes_seen, state.lost_writes) != state.lost_writes)
        return -EIO;
    return rc;
}

int ucm_span_reserve_in_cache(const struct ucm_span *span, unsigned purpose,
                              struct ucm_record_buffer *buffer)
{
    struct ucm_store *store = span->task->store;
    struct ucm_record_ref ref = *span->refs;
    if (span->is_offload) /* it stands in for the engine's memory, which has no quota */
        ref.owner = 0;
    for (;;) {
        int rc = ucm_cache_reserve(store->cache, &ref, ucm_span_shape(span).bytes, purpose, buffer);
        if (rc != -EAGAIN || (rc = ucm_task_check(span->task)) < 0)
            return rc;
        make_room(store);
    }
}
