/* Loads, prefetches and pins. Each gets hold of a record; they differ in what they do with it. */
#include "base/arguments.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "base/util.h"
#include "store/ops/cells.h"
#include "store/ops/fetch.h"
#include "store/ops/load_group.h"
#include "store/ops/query.h"
#include "store/ops/read_ring.h"
#include "store/splits.h"
#include "store/writeback.h"

/* For another's fetch of the same record, after which we read a copy of our own. */
#define FETCH_TIMEOUT (2 * UCM_SECOND)

static int serve_from_cache(struct ucm_span *span, struct ucm_record_buffer *buffer)
{
    int rc = buffer->unchecked ? ucm_check_adopted(span, buffer) : 0;
    if (rc < 0)
        return rc;
    struct ucm_shape shape = ucm_span_shape(span);
    if (!ucm_record_has_shape(buffer, &shape))
        return -EMEDIUMTYPE;
    if (span->task->kind == UCM_TASK_LOAD && !span->reads_ahead)
        return ucm_copy_span(span, buffer, NULL);
    return span->task->kind == UCM_TASK_PIN ? ucm_span_hold(span, buffer) : 0;
}

static int serve_from_below(struct ucm_span *span, struct ucm_record_buffer *buffer)
{
    struct ucm_store *store = span->task->store;
    int lower = ucm_fetch(span, buffer);
    if (lower < 0)
        return lower;
    int rc = 0;
    if (!store->cache || !buffer->cache) {
        ucm_write_lower(store, span->refs, buffer, (size_t)lower);
    } else {
        /* Writing it back fills the tiers in between, and skips those that have it. */
        rc = ucm_cache_publish(store->cache, buffer, lower > 0);
        if (lower > 0)
            ucm_store_wake_writers(store);
        if (rc == -EEXIST) { /* hold the copy that won */
            ucm_store_return_buffer(store, buffer);
            rc = ucm_cache_acquire(store->cache, span->refs, buffer);
        }
        if (rc == 0 && span->task->kind == UCM_TASK_PIN)
            rc = ucm_span_hold(span, buffer);
    }
    return rc < 0 && span->task->kind != UCM_TASK_LOAD ? rc : ucm_tier_index(store, (size_t)lower);
}

/* For a record that no tier above is to be filled from. */
static int serve_through_ring(struct ucm_span *span)
{
    struct ucm_read_ring ring;
    int rc = ucm_read_ring_open(span, &ring);
    if (rc == 0)
        rc = ucm_fetch(span, &ring.record);
    ucm_read_ring_close(span->task->store, &ring);
    return rc < 0 ? rc : ucm_tier_index(span->task->store, 0);
}

/* Gets the record from Cache and returns 1, or room there to fetch it into and returns 0. */
static int find_or_reserve(struct ucm_span *span, struct ucm_record_buffer *buffer)
{
    struct ucm_store *store = span->task->store;
    bool can_do_without = span->task->kind == UCM_TASK_LOAD;
    bool is_pin = span->task->kind == UCM_TASK_PIN;
    for (int64_t deadline = ucm_now() + FETCH_TIMEOUT;;) {
        int rc = ucm_cache_acquire(store->cache, span->refs, buffer);
        if (rc == 0)
            return 1;
        if (rc == -ENOENT && store->lower_count > 0)
            rc = ucm_cache_reserve(store->cache, span->refs, ucm_span_shape(span).bytes,
                                   UCM_FOR_FETCH | (is_pin ? 0 : UCM_MAY_DECLINE), buffer);
        bool worth_waiting = rc == -EEXIST || rc == -EBUSY || (rc == -EAGAIN && !can_do_without);
        if (!worth_waiting || (can_do_without && ucm_now() > deadline))
            return rc;
        if ((rc = ucm_task_pause(span->task)) < 0)
            return rc;
    }
}

static int serve(struct ucm_span *span, struct ucm_record_buffer *buffer)
{
    struct ucm_task *task = span->task;
    struct ucm_store *store = task->store;
    int rc = store->cache ? find_or_reserve(span, buffer) : -ENOSPC;
    if (rc > 0)
        return serve_from_cache(span, buffer);
    if (rc < 0 && task->kind == UCM_TASK_LOAD && store->lower_count > 0) {
        if (span->reads_ahead) /* with no room in Cache, the read must wait for the fence */
            return 0;
        if (store->lower_count == 1 && !store->lowers->tier->ops->reads_in_any_order)
            return serve_through_ring(span);
        rc = ucm_task_take_scratch(task, ucm_span_shape(span).bytes, false, buffer);
    }
    return rc < 0 ? rc : serve_from_below(span, buffer);
}

static int serve_if_in_cache(struct ucm_span *span, struct ucm_record_buffer *buffer)
{
    struct ucm_store *store = span->task->store;
    int rc = ucm_cache_acquire(store->cache, span->refs, buffer);
    return rc < 0 ? -ENOENT : serve_from_cache(span, buffer);
}

typedef int (*serve_fn)(struct ucm_span *span, struct ucm_record_buffer *buffer);

static int serve_record(struct ucm_span *span, serve_fn serve_one)
{
    struct ucm_record_buffer buffer = {0};
    int result = serve_one(span, &buffer);
    ucm_store_return_buffer(span->task->store, &buffer);
    return result;
}

/* Returns the lowest tier that it took. */
static int serve_split(struct ucm_span *span, const struct ucm_layout *split, serve_fn serve_one)
{
    if (split == span->task->layout)
        return serve_record(span, serve_one);
    if (span->task->kind == UCM_TASK_PIN && split->part_count > 1) /* a span holds one record */
        return -ENOENT;
    int lowest = 0;
    for (uint32_t part = 0; part < split->part_count && lowest >= 0; part++) {
        struct ucm_record_ref ref =
            ucm_variant_ref(&(struct ucm_variant){span, split, span->count, 0}, part);
        struct ucm_span piece = *span;
        piece.refs = &ref;
        piece.split = split;
        piece.part = &split->parts[part];
        int tier = serve_record(&piece, serve_one);
        if (piece.pin.runs)
            span->pin = piece.pin;
        lowest = tier < 0 || tier > lowest ? tier : lowest;
    }
    return lowest;
}

static int serve_any_split_in_cache(struct ucm_span *span)
{
    int result = -ENOENT;
    for (const struct ucm_layout *split = span->task->layout; split && result == -ENOENT;
         split = ucm_next_split(span->task->store, split))
        result = serve_split(span, split, serve_if_in_cache);
    return result;
}

/* Each wrong guess is a round trip, and most records come from the same writers as the last. */
static int serve_any_split(struct ucm_span *span)
{
    struct ucm_task *task = span->task;
    int result = task->store->cache ? serve_any_split_in_cache(span) : -ENOENT;
    if (result >= 0)
        return result;
    const struct ucm_layout *latest = atomic_load(&task->layout->latest_split);
    struct ucm_variant variant = {
        .span = span,
        .split = latest && ucm_store_reads(task->store, latest) ? latest : task->layout};
    if ((result = serve_split(span, variant.split, serve)) != -ENOENT)
        return result;
    ucm_find_other_variants(&(struct ucm_search){.task = task, .may_wait = true}, &variant, 1,
                            false);
    if (variant.tier < 0)
        return -ENOENT;
    atomic_store(&task->layout->latest_split, variant.split);
    return serve_split(span, variant.split, serve);
}

static void run_on_loader(struct ucm_job *job);

/* A record that was read ahead of the fence is loaded again after it, now from Cache. */
static void finish(struct ucm_span *span, int result)
{
    if (result >= 0 && result < span->read_from_tier)
        result = span->read_from_tier;
    if (result < 0 || !span->reads_ahead) {
        ucm_span_finish(span, result);
        return;
    }
    span->read_from_tier = result;
    span->job.run = run_on_loader;
    ucm_task_post_after_fence(span->task, UCM_THREADS_LOAD, &span->job);
}

static struct ucm_span *begin(struct ucm_job *job)
{
    struct ucm_span *span = UCM_CONTAINER(job, struct ucm_span, job);
    span->reads_ahead = !atomic_load(&span->task->fence_has_passed);
    return span;
}

static void run_on_reader(struct ucm_job *job)
{
    struct ucm_span *span = begin(job);
    struct ucm_task *task = span->task;
    int result = ucm_task_check(task);
    if (result == 0)
        result = serve_any_split(span);
    if (result == -ENOENT && task->kind == UCM_TASK_LOAD)
        UCM_WARN_LIMITED("record %s is in no tier: it was evicted, deleted or never stored",
                         ucm_id_hex(&span->refs->key).text);
    finish(span, result);
}

/* Hits in Cache are served here, where no thread ever waits for a disk. */
static void run_on_loader(struct ucm_job *job)
{
    struct ucm_span *span = begin(job);
    int result = serve_any_split_in_cache(span);
    if (result != -ENOENT) {
        finish(span, result);
        return;
    }
    job->run = run_on_reader;
    ucm_store_post(span->task->store, UCM_THREADS_READ, job);
}

int ucm_load(ucm_store *store, const struct ucm_batch *batch, ucm_task **task)
{
    if (!ucm_is_handle(store, UCM_HANDLE_STORE) || !store->cache)
        return ucm_task_start(store, UCM_TASK_LOAD, batch, UCM_THREADS_READ, run_on_reader, task);
    int rc = ucm_task_create(store, UCM_TASK_LOAD, batch, task);
    if (rc < 0)
        return rc;
    struct ucm_job *jobs = ucm_task_make_jobs(*task, run_on_loader);
    if (store->device->group_bytes > 0) {
        ucm_load_in_groups(*task);
        return 0;
    }
    if (jobs)
        ucm_store_post(store, UCM_THREADS_LOAD, jobs);
    ucm_task_end_job(*task);
    return 0;
}

int ucm_prefetch(ucm_store *store, const struct ucm_batch *batch, ucm_task **task)
{
    return ucm_task_start(store, UCM_TASK_PREFETCH, batch, UCM_THREADS_READ, run_on_reader, task);
}

int ucm_pin(ucm_store *store, const struct ucm_batch *batch, ucm_task **task)
{
    return ucm_task_start(store, UCM_TASK_PIN, batch, UCM_THREADS_READ, run_on_reader, task);
}
