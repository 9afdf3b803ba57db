#include "base/error.h"
#include "base/util.h"
#include "store/ops/query.h"
#include "store/partial_record.h"
#include "store/splits.h"

static int remove_from_cache(struct ucm_task *task, const ucm_id *key)
{
    struct ucm_tier *cache = task->store->cache;
    if (!cache)
        return 0;
    for (;;) {
        int rc = cache->ops->remove(cache, key);
        if (rc != -EBUSY || (rc = ucm_task_pause(task)) < 0)
            return rc;
    }
}

static int remove_record(struct ucm_task *task, const ucm_id *key)
{
    struct ucm_store *store = task->store;
    ucm_partial_records_discard(store, key);
    /* From Cache first, so that it is not written back again; and last, since a load may have
     * brought it back up in between. */
    int rc = remove_from_cache(task, key);
    for (size_t i = 0; i < store->lower_count && rc == 0; i++)
        rc = ucm_lower_remove(&store->lowers[i], key);
    return rc < 0 ? rc : remove_from_cache(task, key);
}

static void run_removal(struct ucm_job *job)
{
    struct ucm_span *span = UCM_CONTAINER(job, struct ucm_span, job);
    int rc = ucm_task_check(span->task);
    for (const struct ucm_layout *split = span->task->layout; split; split = split->next_split) {
        if (split->format > 1 && !ucm_store_reads(span->task->store, split))
            continue;
        struct ucm_variant variant = {span, split, span->count, 0};
        for (uint32_t part = 0; part < split->part_count && rc == 0; part++) {
            struct ucm_record_ref ref = ucm_variant_ref(&variant, part);
            rc = remove_record(span->task, &ref.key);
        }
    }
    ucm_span_finish(span, rc);
}

int ucm_remove(ucm_store *store, const struct ucm_batch *batch, ucm_task **task)
{
    return ucm_task_start(store, UCM_TASK_REMOVE, batch, UCM_THREADS_READ, run_removal, task);
}
