/* Blocks that leave the engine's memory for Cache, and that no other tier gets. */
#include "store/ops/offload.h"

#include "base/error.h"
#include "base/sys.h"
#include "base/util.h"
#include "store/ops/cells.h"
#include "store/writeback.h"

#include <stdlib.h>

static int offload(struct ucm_span *span, struct ucm_record_buffer *buffer, uint32_t *checksums)
{
    struct ucm_store *store = span->task->store;
    struct ucm_shape shape = ucm_span_shape(span);
    int rc = ucm_span_reserve_in_cache(span, buffer);
    if (rc < 0 || (rc = ucm_copy_span(span, buffer, checksums)) < 0)
        return rc;
    ucm_record_seal(buffer, &shape, &span->refs->key, &span->task->batch.name_space, 0, checksums);
    rc = ucm_cache_ops(store)->publish(store->cache, buffer, false);
    return rc < 0 ? rc : ucm_span_keep_pinned(span, buffer);
}

static void run_offload(struct ucm_job *job)
{
    struct ucm_span *span = UCM_CONTAINER(job, struct ucm_span, job);
    struct ucm_task *task = span->task;
    int rc = task->store->cache && ucm_task_has_all_shards(task) ? ucm_task_check(task) : -EINVAL;
    if (rc == 0) {
        struct ucm_record_buffer buffer = {0};
        uint32_t *checksums =
            UCM_SYS_POINTER(calloc, ucm_span_shape(span).cells, sizeof *checksums);
        rc = checksums ? offload(span, &buffer, checksums) : -ENOMEM;
        free(checksums);
        ucm_store_return_buffer(task->store, &buffer);
    }
    ucm_span_finish(span, rc);
}

int ucm_private_offload(ucm_store *store, const struct ucm_batch *batch, ucm_task **task)
{
    return ucm_task_start(store, UCM_TASK_DUMP, batch, UCM_THREADS_DUMP, run_offload, task);
}
