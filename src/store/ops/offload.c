/* Blocks that leave the engine's memory for Cache, and that no other tier gets. */
#include "base/error.h"
#include "base/util.h"
#include "store/ops/cells.h"
#include "store/writeback.h"

static int offload(struct ucm_span *span, struct ucm_record_buffer *buffer)
{
    struct ucm_store *store = span->task->store;
    int rc = ucm_span_reserve_in_cache(span, UCM_FOR_DUMP, buffer);
    if (rc < 0 || (rc = ucm_copy_and_seal(span, buffer, 0, NULL)) < 0)
        return rc;
    rc = ucm_cache_publish(store->cache, buffer, false);
    return rc < 0 ? rc : ucm_span_hold(span, buffer);
}

static void run_offload(struct ucm_job *job)
{
    struct ucm_span *span = UCM_CONTAINER(job, struct ucm_span, job);
    struct ucm_task *task = span->task;
    span->is_offload = true;
    int rc = task->store->cache && ucm_task_has_all_shards(task) ? ucm_task_check(task) : -EINVAL;
    if (rc == 0) {
        struct ucm_record_buffer buffer = {0};
        rc = offload(span, &buffer);
        ucm_store_return_buffer(task->store, &buffer);
    }
    ucm_span_finish(span, rc);
}

int ucm_private_offload(ucm_store *store, const struct ucm_batch *batch, ucm_task **task)
{
    return ucm_task_start(store, UCM_TASK_DUMP, batch, UCM_THREADS_DUMP, run_offload, task);
}
