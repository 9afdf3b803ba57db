#include "store/task.h"

#include "base/arguments.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/sys.h"
#include "base/util.h"

#include <stdlib.h>
#include <unistd.h>

#define FENCE_POLL_PERIOD (100 * UCM_MICROSECOND)

static void release(struct ucm_task *task)
{
    if (atomic_fetch_sub(&task->references, 1) != 1)
        return;
    struct ucm_store *store = task->store;
    if (task->fence.event)
        store->device->ops->drop_fence(store->device, &task->fence);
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

int ucm_task_create(struct ucm_store *store, enum ucm_task_kind kind, const struct ucm_batch *batch,
                    struct ucm_task **out)
{
    int rc =
        UCM_POINTS(out) ? ucm_store_check(store) : UCM_FAIL(EINVAL, "task is NULL or misaligned");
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
    if (kind != UCM_TASK_FLUSH && (rc = ucm_task_take_batch(task, batch)) < 0) {
        release(task);
        return rc;
    }
    atomic_fetch_add(&task->references, 1); /* its jobs' */
    if (kind == UCM_TASK_LOAD)
        ucm_write_throttle_begin_load(&store->write_throttle);
    enlist(task);
    *out = task;
    return 0;
}

int ucm_task_start(struct ucm_store *store, enum ucm_task_kind kind, const struct ucm_batch *batch,
                   enum ucm_threads threads, void (*run)(struct ucm_job *), struct ucm_task **out)
{
    struct ucm_task *task = NULL;
    bool can_return = out ? UCM_POINTS(out) : kind == UCM_TASK_PREFETCH;
    int rc = ucm_task_create(store, kind, batch, can_return ? &task : NULL);
    if (rc < 0)
        return rc;
    if (out)
        *out = task;
    else
        atomic_fetch_sub(&task->references, 1);

    pthread_mutex_lock(&task->lock);
    task->jobs += task->span_count;
    pthread_mutex_unlock(&task->lock);
    for (size_t i = 0; i < task->span_count; i++)
        task->spans[i].job = (struct ucm_job){
            .next = i + 1 < task->span_count ? &task->spans[i + 1].job : NULL, .run = run};
    if (task->span_count > 0)
        ucm_thread_pool_post(store->thread_pools[threads],
                             kind == UCM_TASK_PREFETCH ? UCM_PRIORITY_IDLE : UCM_PRIORITY_NORMAL,
                             &task->spans[0].job);
    ucm_task_end_job(task);
    return 0;
}

static bool is_lookup(const struct ucm_task *task)
{
    return task->kind == UCM_TASK_LOOKUP || task->kind == UCM_TASK_LOOKUP_PREFIX;
}

static int conclude(struct ucm_task *task)
{
    int outcome = task->kind == UCM_TASK_FLUSH && task->stopped ? task->stopped : task->failure;
    int gap = 0;
    for (int32_t *result = task->results; result < task->results + task->batch.count; result++) {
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

/* With the lock, after any change. There is no timer: whoever looks applies the deadline. */
static void update(struct ucm_task *task)
{
    if (task->outcome != -EINPROGRESS)
        return;
    if (task->jobs > 0 && !task->stopped && ucm_now() >= task->deadline)
        task->stopped = -ETIMEDOUT;
    if (task->jobs == 0 || (task->stopped && task->entered == 0)) {
        task->outcome = conclude(task);
        ucm_count_task(task);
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

/* A copy that is queued behind the fence cannot be called back, so none is until it has passed. */
int ucm_task_enter(struct ucm_task *task)
{
    struct ucm_device *device = task->store->device;
    for (;; ucm_sleep(FENCE_POLL_PERIOD)) {
        int rc = check_and_enter(task, true);
        if (rc < 0 || !task->fence.event || atomic_load(&task->fence_has_passed))
            return rc;
        if (device->ops->has_passed(device, &task->fence)) {
            atomic_store(&task->fence_has_passed, true);
            return 0;
        }
        ucm_task_leave(task);
    }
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
        return UCM_FAIL(-outcome, "the task failed: %s", ucm_describe(outcome));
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
    if (count != task->batch.count || !UCM_POINTS_IF_ANY(results, count))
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
