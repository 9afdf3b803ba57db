#include "store/ops/load_group.h"

#include "base/sys.h"
#include "base/util.h"
#include "store/ops/cells.h"

#include <stdlib.h>

struct group {
    struct ucm_job job;
    size_t count;
    struct ucm_span_buffer members[];
};

static void load_alone(struct ucm_span *span)
{
    span->job.next = NULL;
    ucm_store_post(span->task->store, UCM_THREADS_LOAD, &span->job);
}

static bool acquire(struct ucm_span_buffer *member)
{
    struct ucm_store *store = member->span->task->store;
    struct ucm_shape shape = ucm_span_shape(member->span);
    if (ucm_cache_acquire(store->cache, member->span->refs, &member->buffer) == 0 &&
        !member->buffer.unchecked && ucm_record_has_shape(&member->buffer, &shape))
        return true;
    ucm_store_return_buffer(store, &member->buffer);
    return false;
}

static void load_group(struct ucm_job *job)
{
    struct group *group = UCM_CONTAINER(job, struct group, job);
    struct ucm_store *store = group->members->span->task->store;
    size_t count = 0;
    for (size_t i = 0; i < group->count; i++) {
        if (acquire(&group->members[i]))
            group->members[count++] = group->members[i];
        else
            load_alone(group->members[i].span);
    }
    int result = count > 0 ? ucm_copy_spans(group->members, count) : 0;
    for (size_t i = 0; i < count; i++)
        ucm_store_return_buffer(store, &group->members[i].buffer);
    for (size_t i = 0; i < count; i++)
        ucm_span_finish(group->members[i].span, result);
    free(group);
}

/* An engine that loads by layer waits for all of a layer anyway. */
static size_t spans_in_a_group(const struct ucm_task *task)
{
    if (!ucm_task_has_all_shards(task))
        return task->span_count;
    const struct ucm_layout *layout = task->layout;
    uint64_t bytes = ucm_max(layout->record_blocks * layout->shard_offset[layout->shard_count], 1);
    return ucm_min(ucm_divide_up(task->store->device->group_bytes, bytes), task->span_count);
}

static struct group *make_group(size_t room)
{
    struct group *group = UCM_SYS_POINTER(calloc, 1, sizeof *group + room * sizeof *group->members);
    if (group)
        group->job.run = load_group;
    return group;
}

/* Records that Cache lacks must not wait for the fence before they are read. */
static void form_groups(struct ucm_job *job)
{
    struct ucm_task *task = UCM_CONTAINER(job, struct ucm_task, job);
    struct ucm_tier *cache = task->store->cache;
    size_t room = spans_in_a_group(task);
    struct group *group = NULL;
    for (struct ucm_span *span = task->spans; span < task->spans + task->span_count; span++) {
        bool is_in_cache = false;
        cache->ops->lookup(cache, span->refs, 1, &is_in_cache);
        if (!is_in_cache || (!group && !(group = make_group(room)))) {
            load_alone(span);
            continue;
        }
        group->members[group->count++].span = span;
        if (group->count == room) {
            ucm_task_post_after_fence(task, UCM_THREADS_LOAD, &group->job);
            group = NULL;
        }
    }
    if (group)
        ucm_task_post_after_fence(task, UCM_THREADS_LOAD, &group->job);
    ucm_task_end_job(task);
}

void ucm_load_in_groups(struct ucm_task *task)
{
    task->job.run = form_groups;
    ucm_store_post(task->store, UCM_THREADS_LOAD, &task->job);
}
