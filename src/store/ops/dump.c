#include "base/arguments.h"
#include "base/error.h"
#include "base/util.h"
#include "store/admission.h"
#include "store/ops/cells.h"
#include "store/ops/hand_off.h"
#include "store/partial_record.h"
#include "store/writeback.h"

/* -EEXIST if Cache has the record already. */
static int reserve(const struct ucm_span *span, struct ucm_record_buffer *buffer)
{
    struct ucm_task *task = span->task;
    struct ucm_store *store = task->store;
    if (store->cache) {
        int rc = ucm_span_reserve_in_cache(span, ucm_dump_purpose(task), buffer);
        if (rc == 0 || rc == -EEXIST || !ucm_has_lower_storage(store))
            return rc;
    }
    ucm_write_throttle_wait(&store->write_throttle); /* this dump is also the write */
    return ucm_task_take_scratch(task, ucm_span_shape(span).bytes, !ucm_task_has_all_shards(task),
                                 buffer);
}

static int publish(const struct ucm_span *span, struct ucm_partial_record *partial)
{
    struct ucm_store *store = span->task->store;
    if (!partial->buffer.cache)
        return ucm_write_lower(store, span->refs, &partial->buffer, store->lower_count);
    int rc = ucm_cache_publish(store->cache, &partial->buffer, store->lower_count > 0);
    if (rc == 0)
        ucm_metric_add(store->metrics.cached_bytes, (double)partial->buffer.bytes);
    ucm_store_wake_writers(store);
    return rc == -EEXIST ? 0 : rc;
}

/* With the partial record's lock. Returns the tier that takes the record. */
static int add_shards(const struct ucm_span *span, struct ucm_partial_record *partial)
{
    struct ucm_store *store = span->task->store;
    const struct ucm_batch *batch = &span->task->batch;
    if (partial->finished)
        return 0;
    int rc = partial->buffer.runs || partial->declined ? 0 : reserve(span, &partial->buffer);
    if (rc == UCM_DECLINED || partial->declined) {
        ucm_partial_record_decline(store, partial, batch->first_shard, batch->shard_count);
        return 0;
    }
    if (rc == -EEXIST) {
        partial->finished = true;
        ucm_partial_record_delist(store, partial);
        ucm_store_mark_dirty(store, &partial->key); /* the tiers below may have lost it */
        return 0;
    }
    if (rc < 0)
        return rc;

    int tier = partial->buffer.cache ? 0 : ucm_tier_index(store, 0);
    bool *has_shard = partial->has_shard + batch->first_shard;
    for (uint32_t i = 0; i < batch->shard_count; i++)
        partial->missing += has_shard[i];
    rc = partial->missing > batch->shard_count
             ? ucm_copy_span(span, &partial->buffer, partial->checksums)
             : ucm_copy_and_seal(span, &partial->buffer, batch->position + span->first,
                                 partial->checksums);
    /* A copy that failed may have overwritten part of an earlier one. */
    memset(has_shard, rc == 0, batch->shard_count * sizeof *has_shard);
    partial->missing -= rc == 0 ? batch->shard_count : 0;
    if (partial->missing == 0) {
        rc = publish(span, partial);
        partial->finished = true;
        ucm_partial_record_delist(store, partial);
        ucm_store_return_buffer(store, &partial->buffer);
    }
    return rc < 0 ? rc : tier;
}

static void run_dump(struct ucm_job *job)
{
    struct ucm_span *span = UCM_CONTAINER(job, struct ucm_span, job);
    struct ucm_task *task = span->task;
    int result = ucm_task_check(task);
    if (result == 0) {
        struct ucm_shape shape = ucm_span_shape(span);
        struct ucm_partial_record *partial = ucm_partial_record_get(
            task->store, &span->refs->key, &shape, !ucm_task_has_all_shards(task));
        result = -ENOMEM;
        if (partial) {
            pthread_mutex_lock(&partial->lock);
            result = add_shards(span, partial);
            pthread_mutex_unlock(&partial->lock);
            ucm_partial_record_put(task->store, partial);
        }
    }
    ucm_span_finish(span, result);
}

/* Bad arguments are left for the start of an ordinary dump to refuse. */
static bool is_hand_off(const struct ucm_store *store, const struct ucm_batch *batch)
{
    return ucm_is_handle(store, UCM_HANDLE_STORE) && ucm_has_lower_storage(store) &&
           ucm_batch_is_readable(batch) && (batch->flags & UCM_HAND_OFF);
}

int ucm_dump(ucm_store *store, const struct ucm_batch *batch, ucm_task **task)
{
    if (is_hand_off(store, batch))
        return ucm_task_start(store, UCM_TASK_DUMP, batch, UCM_THREADS_READ, ucm_hand_off_run,
                              task);
    return ucm_task_start(store, UCM_TASK_DUMP, batch, UCM_THREADS_DUMP, run_dump, task);
}
