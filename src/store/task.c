#include "store/task.h"

#include "base/arguments.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/sys.h"
#include "base/util.h"
#include "store/splits.h"
#include "store/use_counts.h"

#include <stdlib.h>
#include <unistd.h>

static void release(struct ucm_task *task)
{
    if (atomic_fetch_sub(&task->references, 1) != 1)
        return;
    struct ucm_store *store = task->store;
    ucm_layout_release(task->layout);
    free((void *)task->batch.ids);
    free((void *)task->batch.addresses);
    free(task->results);
    free(task->spans);
    free(task->refs);
    pthread_cond_destroy(&task->ended);
    pthread_mutex_destroy(&task->lock);
    free(task);
    ucm_store_release(store);
}

static void enlist(struct ucm_task *task)
{
    struct ucm_store *store = task->store;
    pthread_mutex_lock(&store->lock);
    task->older = store->running;
    if (task->older)
        task->older->newer = task;
    store->running = task;
    pthread_mutex_unlock(&store->lock);
}

static void delist(struct ucm_task *task)
{
    struct ucm_store *store = task->store;
    pthread_mutex_lock(&store->lock);
    *(task->newer ? &task->newer->older : &store->running) = task->older;
    if (task->older)
        task->older->newer = task->newer;
    pthread_mutex_unlock(&store->lock);
}

static void *copy_array(const void *items, size_t count, size_t size)
{
    void *copy = UCM_SYS_POINTER(malloc, count * size + 1);
    if (copy && count > 0)
        memcpy(copy, items, count * size);
    return copy;
}

static void cut_into_spans(struct ucm_task *task)
{
    const struct ucm_batch *batch = &task->batch;
    const struct ucm_layout *layout = task->layout;
    uint64_t record = batch->position / layout->record_blocks;
    uint32_t skipped = (uint32_t)(batch->position % layout->record_blocks);
    struct ucm_record_ref *ref = task->refs;
    struct ucm_record_name names[UCM_MAX_SHORT_FIELDS];
    size_t named = 0;
    for (size_t first = 0, i = 0; first < batch->count; first += task->spans[i++].count) {
        uint32_t count = (uint32_t)ucm_min(layout->record_blocks - skipped, batch->count - first);
        struct ucm_span *span = &task->spans[i];
        span->task = task;
        span->refs = ref;
        span->first = first;
        span->count = count;
        span->skipped = skipped;
        for (uint32_t part = 0; part < layout->part_count; part++, ref++) {
            ref->rank = ucm_rank((int64_t)batch->used_at_ns, record + i);
            ref->owner = ucm_owner_of(&batch->tenant);
            names[named++] = (struct ucm_record_name){batch->ids[first + count - 1],
                                                      layout->parts[part], skipped + count};
            if (named == UCM_COUNT(names)) {
                ucm_record_keys(ucm_naming_of(task->store, layout), names, named, ref + 1 - named);
                named = 0;
            }
        }
        task->span_count++;
        skipped = 0;
    }
    if (named > 0)
        ucm_record_keys(ucm_naming_of(task->store, layout), names, named, ref - named);
}

static bool is_lookup(const struct ucm_task *task)
{
    return task->kind == UCM_TASK_LOOKUP || task->kind == UCM_TASK_LOOKUP_PREFIX;
}

/* A request is one lookup, or several with one time, whatever it goes on to load and dump. Only
 * the blocks of its answer are new to a dump. Without Cache, a worker's history sees no lookups,
 * and has to tell requests apart by the times of their loads and dumps. */
static enum ucm_counting counting_for(const struct ucm_task *task, bool has_time)
{
    if (is_lookup(task) || (!task->store->cache && has_time && ucm_moves_bytes(task->kind)))
        return UCM_COUNT_ALL;
    return task->kind == UCM_TASK_DUMP ? UCM_COUNT_NEW : UCM_COUNT_NONE;
}

static int take_batch(struct ucm_task *task, const struct ucm_batch *given)
{
    struct ucm_batch *batch = &task->batch;
    int rc = ucm_batch_read(task->store, task->kind, given, batch);
    if (rc < 0)
        return rc;
    task->layout = ucm_layout_retain(given->layout);
    if (!ucm_moves_bytes(task->kind)) {
        batch->first_shard = batch->shard_count = 0;
        batch->address_count = 0;
    }
    if (batch->shard_count == 0)
        batch->shard_count = task->layout->shard_count - batch->first_shard;
    int64_t now = ucm_wall_time();
    if (batch->used_at_ns == 0 || (int64_t)batch->used_at_ns > now + UCM_CLOCK_TOLERANCE)
        batch->used_at_ns = (uint64_t)now;

    size_t most_spans = batch->count / task->layout->record_blocks + 2;
    batch->ids = copy_array(given->ids, batch->count, sizeof(ucm_id));
    batch->addresses = copy_array(given->addresses, batch->address_count, sizeof(uint64_t));
    task->results = UCM_SYS_POINTER(calloc, batch->count + 1, sizeof *task->results);
    task->spans = UCM_SYS_POINTER(calloc, most_spans, sizeof *task->spans);
    task->refs = UCM_SYS_POINTER(calloc, most_spans * task->layout->part_count, sizeof *task->refs);
    if (!batch->ids || !batch->addresses || !task->results || !task->spans || !task->refs)
        return UCM_OUT_OF_MEMORY();
    for (size_t i = 0; i < batch->count; i++)
        task->results[i] = -EINPROGRESS;

    struct ucm_device *device = task->store->device;
    if (ucm_moves_bytes(task->kind) && device->ops->make_fence)
        rc = device->ops->make_fence(device, batch->stream, batch->event, &task->fence);
    if (rc < 0)
        return rc;
    cut_into_spans(task);
    struct ucm_chain chain = {task->refs, task->span_count, task->layout->part_count,
                              (int64_t)batch->used_at_ns};
    enum ucm_counting counting = counting_for(task, batch->used_at_ns == given->used_at_ns);
    bool is_dump = task->kind == UCM_TASK_DUMP;
    if (given->used_at_ns == 0 && ucm_moves_bytes(task->kind) &&
        ucm_join_request(task->store, &chain, is_dump)) {
        batch->used_at_ns = (uint64_t)chain.used_at_ns;
        counting = is_dump ? UCM_COUNT_ALL : UCM_COUNT_NONE;
    }
    ucm_count_uses(task->store, &chain, counting);
    return 0;
}

static void await_fence(struct ucm_job *job)
{
    struct ucm_task *task = UCM_CONTAINER(job, struct ucm_task, fence_job);
    struct ucm_device *device = task->store->device;
    int rc = device->ops->await_fence(device, task->fence);
    pthread_mutex_lock(&task->lock);
    if (rc < 0 && !task->stopped)
        task->stopped = rc;
    atomic_store(&task->fence_has_passed, true);
    if (task->behind_fence)
        ucm_store_post(task->store, task->threads_after_fence, task->behind_fence);
    pthread_mutex_unlock(&task->lock);
    ucm_task_end_job(task);
}

void ucm_task_post_after_fence(struct ucm_task *task, enum ucm_threads threads,
                               struct ucm_job *jobs)
{
    pthread_mutex_lock(&task->lock);
    bool waits = !atomic_load(&task->fence_has_passed);
    if (waits) {
        task->threads_after_fence = threads;
        for (*task->behind_fence_end = jobs; *task->behind_fence_end;)
            task->behind_fence_end = &(*task->behind_fence_end)->next;
    }
    pthread_mutex_unlock(&task->lock);
    if (!waits)
        ucm_store_post(task->store, threads, jobs);
}

int ucm_task_create(struct ucm_store *store, enum ucm_task_kind kind, const struct ucm_batch *batch,
                    struct ucm_task **out)
{
    int rc = UCM_VALID_PTR(out) ? ucm_store_check(store)
                                : UCM_FAIL(EINVAL, "task is NULL or misaligned");
    if (rc < 0)
        return rc;
    struct ucm_task *task = UCM_SYS_POINTER(calloc, 1, sizeof *task);
    if (!task)
        return UCM_OUT_OF_MEMORY();
    atomic_fetch_add(&store->references, 1);
    atomic_init(&task->references, 1);
    atomic_init(&task->handle_kind, UCM_HANDLE_TASK);
    task->store = store;
    task->kind = kind;
    task->deadline = ucm_now() + store->timeout_ns;
    task->outcome = -EINPROGRESS;
    task->jobs = 1;
    pthread_mutex_init(&task->lock, NULL);
    ucm_cond_init(&task->ended);
    if (kind != UCM_TASK_FLUSH && (rc = take_batch(task, batch)) < 0) {
        release(task);
        return rc;
    }
    atomic_fetch_add(&task->references, 1); /* its jobs' */
    if (kind == UCM_TASK_LOAD)
        ucm_write_throttle_begin_load(&store->write_throttle);
    atomic_init(&task->fence_has_passed, !task->fence);
    task->jobs += task->fence != NULL;
    task->behind_fence_end = &task->behind_fence;
    task->fence_job.run = await_fence;
    enlist(task);
    if (task->fence)
        ucm_store_post(store, UCM_THREADS_FENCE, &task->fence_job);
    *out = task;
    return 0;
}

struct ucm_job *ucm_task_make_jobs(struct ucm_task *task, void (*run)(struct ucm_job *))
{
    pthread_mutex_lock(&task->lock);
    task->jobs += task->span_count;
    pthread_mutex_unlock(&task->lock);
    for (size_t i = 0; i < task->span_count; i++)
        task->spans[i].job = (struct ucm_job){
            .next = i + 1 < task->span_count ? &task->spans[i + 1].job : NULL, .run = run};
    return task->span_count > 0 ? &task->spans[0].job : NULL;
}

int ucm_task_start(struct ucm_store *store, enum ucm_task_kind kind, const struct ucm_batch *batch,
                   enum ucm_threads threads, void (*run)(struct ucm_job *), struct ucm_task **out)
{
    struct ucm_task *task = NULL;
    bool can_return = out ? UCM_VALID_PTR(out) : kind == UCM_TASK_PREFETCH;
    int rc = ucm_task_create(store, kind, batch, can_return ? &task : NULL);
    if (rc < 0)
        return rc;
    if (out)
        *out = task;
    else
        atomic_fetch_sub(&task->references, 1);

    struct ucm_job *jobs = ucm_task_make_jobs(task, run);
    if (jobs && kind == UCM_TASK_PREFETCH)
        ucm_thread_pool_post(store->thread_pools[threads], UCM_PRIORITY_IDLE, jobs);
    else if (jobs)
        ucm_task_post_after_fence(task, threads, jobs);
    ucm_task_end_job(task);
    return 0;
}

static int conclude(struct ucm_task *task)
{
    int outcome = task->kind == UCM_TASK_FLUSH && task->stopped ? task->stopped : task->failure;
    int gap = 0;
    for (size_t i = 0; i < task->batch.count; i++) {
        int32_t *result = &task->results[i];
        if (*result == -EINPROGRESS)
            *result = task->stopped ? task->stopped : -ENOENT;
        if (task->kind == UCM_TASK_LOOKUP_PREFIX && gap)
            *result = gap;
        if (*result < 0)
            gap = *result;
        if (outcome == 0 && *result < 0 && !(is_lookup(task) && *result == -ENOENT))
            outcome = *result;
    }
    return outcome;
}

static void update_metrics(const struct ucm_task *task)
{
    struct ucm_store_metrics *metrics = &task->store->metrics;
    if (is_lookup(task))
        atomic_store(&metrics->has_looked_up, true);
    if (task->kind != UCM_TASK_LOAD && task->kind != UCM_TASK_DUMP)
        return;
    const struct ucm_batch *batch = &task->batch;
    const uint64_t *offsets = task->layout->shard_offset + batch->first_shard;
    double block_bytes = (double)(offsets[batch->shard_count] - offsets[0]);
    double by_tier[UCM_MAX_TIERS] = {0}, blocks = 0;
    for (size_t i = 0; i < batch->count; i++)
        if (task->results[i] >= 0)
            by_tier[task->results[i]]++;
    for (size_t tier = 0; tier < UCM_MAX_TIERS; tier++) {
        blocks += by_tier[tier];
        if (task->kind == UCM_TASK_LOAD)
            ucm_metric_add(metrics->loaded_bytes[tier], by_tier[tier] * block_bytes);
    }
    if (blocks == 0)
        return;
    int64_t nanoseconds = ucm_now() - (task->deadline - task->store->timeout_ns) + 1;
    double milliseconds = (double)nanoseconds / UCM_MILLISECOND;
    struct ucm_transfer_metrics *own =
        task->kind == UCM_TASK_LOAD ? &metrics->loads : &metrics->dumps;
    if (batch->first_shard == 0) /* so that blocks which move layer by layer count once */
        ucm_private_metric_update(own->blocks, blocks);
    ucm_private_metric_update(own->duration, milliseconds);
    ucm_private_metric_update(own->speed, blocks * block_bytes / UCM_MIB / milliseconds);
}

/* With the lock, after any change. There is no timer: whoever looks applies the deadline. */
static void update(struct ucm_task *task)
{
    if (task->outcome != -EINPROGRESS)
        return;
    if (task->jobs > 0 && !task->stopped && ucm_now() >= task->deadline)
        task->stopped = -ETIMEDOUT;
    if (task->jobs == 0 || (task->stopped && task->entered == 0)) {
        task->outcome = conclude(task);
        update_metrics(task);
        if (task->kind == UCM_TASK_LOAD)
            ucm_write_throttle_end_load(&task->store->write_throttle);
        pthread_cond_broadcast(&task->ended);
    }
}

static int check_and_enter(struct ucm_task *task, bool entering)
{
    pthread_mutex_lock(&task->lock);
    update(task);
    int stopped = task->stopped;
    task->entered += entering && !stopped;
    pthread_mutex_unlock(&task->lock);
    return stopped;
}

int ucm_task_check(struct ucm_task *task)
{
    return check_and_enter(task, false);
}

int ucm_task_pause(struct ucm_task *task)
{
    ucm_sleep(200 * UCM_MICROSECOND);
    return ucm_task_check(task);
}

int ucm_task_enter(struct ucm_task *task)
{
    return check_and_enter(task, true);
}

void ucm_task_leave(struct ucm_task *task)
{
    pthread_mutex_lock(&task->lock);
    task->entered--;
    update(task);
    pthread_mutex_unlock(&task->lock);
}

void ucm_task_report(struct ucm_task *task, size_t first, size_t count, int result)
{
    pthread_mutex_lock(&task->lock);
    if (!task->stopped) {
        for (size_t i = first; i < first + count; i++)
            task->results[i] = result;
        if (task->kind == UCM_TASK_FLUSH)
            task->failure = result;
    }
    pthread_mutex_unlock(&task->lock);
}

void ucm_task_end_job(struct ucm_task *task)
{
    pthread_mutex_lock(&task->lock);
    bool last = --task->jobs == 0;
    update(task);
    pthread_mutex_unlock(&task->lock);
    if (last) {
        delist(task);
        release(task);
    }
}

void ucm_span_finish(struct ucm_span *span, int result)
{
    ucm_task_report(span->task, span->first, span->count, result);
    ucm_task_end_job(span->task);
}

int ucm_span_hold(struct ucm_span *span, struct ucm_record_buffer *buffer)
{
    struct ucm_store *store = span->task->store;
    int rc = ucm_cache_hold(store->cache, buffer);
    if (rc < 0 || (rc = ucm_task_enter(span->task)) < 0)
        return rc;
    span->pin = *buffer;
    *buffer = (struct ucm_record_buffer){0};
    ucm_task_leave(span->task);
    return 0;
}

int ucm_task_take_scratch(struct ucm_task *task, size_t bytes, bool is_partial,
                          struct ucm_record_buffer *buffer)
{
    int rc = ucm_task_check(task);
    for (; rc == 0; rc = ucm_task_check(task)) {
        rc = ucm_scratch_take(&task->store->scratch, bytes, is_partial, buffer);
        if (rc != -EAGAIN)
            break;
    }
    return rc;
}

static int explain(int outcome)
{
    switch (outcome) {
    case 0:
    case -EINPROGRESS:
        return outcome;
    case -ENOENT:
        return UCM_FAIL(ENOENT, "a block is not in the store: look it up first, or compute it");
    case -EBADMSG:
        return UCM_FAIL(EBADMSG, "a record failed its checksum and was dropped: dump it again");
    case -EMEDIUMTYPE:
        return UCM_FAIL(EMEDIUMTYPE, "a block was stored with other shard sizes: use the layout "
                                     "that dumped it, or other ids");
    case -ENOSPC:
        return UCM_FAIL(ENOSPC, "no room: free the disk, finish partial records, drop pins, or "
                                "raise cache_buffer_capacity_gb");
    case -ETIMEDOUT:
        return UCM_FAIL(ETIMEDOUT,
                        "the task did not end within timeout_ms, or its tier does not answer");
    case -EIO:
        return UCM_FAIL(EIO, "a tier or the device failed: the log has the cause");
    default:
        return UCM_FAIL(-outcome, "the task failed: %s", ucm_strerror(outcome));
    }
}

static int check_handle(const struct ucm_task *task)
{
    if (!ucm_is_handle(task, UCM_HANDLE_TASK))
        return UCM_FAIL(EINVAL, "the task is NULL, freed, or not one that a store started");
    return ucm_store_check_process(task->store);
}

static bool is_ours(const struct ucm_task *task)
{
    return ucm_is_handle(task, UCM_HANDLE_TASK) && task->store->process == getpid();
}

int ucm_task_wait(ucm_task *task, int64_t timeout_us)
{
    int rc = check_handle(task);
    if (rc < 0)
        return rc;
    bool endless = timeout_us < 0 || timeout_us > INT64_MAX / 2 / UCM_MICROSECOND;
    int64_t until = endless ? INT64_MAX : ucm_now() + timeout_us * UCM_MICROSECOND;
    pthread_mutex_lock(&task->lock);
    for (update(task); task->outcome == -EINPROGRESS && ucm_now() < until; update(task)) {
        int64_t next = task->stopped ? ucm_now() + UCM_SECOND : task->deadline;
        ucm_cond_wait_until(&task->ended, &task->lock, next < until ? next : until);
    }
    int outcome = task->outcome;
    pthread_mutex_unlock(&task->lock);
    return explain(outcome);
}

int ucm_task_poll(ucm_task *task)
{
    return ucm_task_wait(task, 0);
}

void ucm_task_stop(struct ucm_task *task)
{
    pthread_mutex_lock(&task->lock);
    if (!task->stopped && task->outcome == -EINPROGRESS)
        task->stopped = -ECANCELED;
    update(task);
    pthread_mutex_unlock(&task->lock);
}

void ucm_task_cancel(ucm_task *task)
{
    if (is_ours(task))
        ucm_task_stop(task);
}

int ucm_task_results(ucm_task *task, int32_t *results, size_t count)
{
    int rc = check_handle(task);
    if (rc < 0)
        return rc;
    if (count != task->batch.count || !UCM_VALID_ARRAY(results, count))
        return UCM_FAIL(EINVAL, "results must be aligned, with room for exactly %zu blocks",
                        task->batch.count);
    if (ucm_task_poll(task) == -EINPROGRESS)
        return UCM_FAIL(EINPROGRESS, "the task has not ended: wait for it first");
    if (count > 0)
        memcpy(results, task->results, count * sizeof *results);
    return 0;
}

void ucm_task_free(ucm_task *task)
{
    if (!is_ours(task))
        return;
    ucm_task_stop(task);
    ucm_task_wait(task, -1);
    atomic_store(&task->handle_kind, UCM_HANDLE_NONE);
    for (struct ucm_span *span = task->spans; span < task->spans + task->span_count; span++)
        if (span->pin.runs)
            ucm_store_return_buffer(task->store, &span->pin);
    release(task);
}
