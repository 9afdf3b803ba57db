/* Where records are, for the Python package's KV events. Unlike a lookup, it is no use of them. */
#include "base/util.h"
#include "store/ops/query.h"

#include <errno.h>

#define SPANS_PER_QUERY 256

static void locate(struct ucm_search search)
{
    struct ucm_task *task = search.task;
    int failure = 0;
    search.failure = &failure;
    for (size_t next = 0; next < task->span_count && ucm_task_check(task) == 0;
         next += SPANS_PER_QUERY) {
        struct ucm_variant variants[SPANS_PER_QUERY];
        size_t count = ucm_min(SPANS_PER_QUERY, task->span_count - next);
        for (size_t i = 0; i < count; i++)
            variants[i] = (struct ucm_variant){.span = &task->spans[next + i]};
        ucm_find_other_variants(&search, variants, count, false);
        for (size_t i = 0; i < count; i++)
            ucm_task_report(task, next + i, 1,
                            variants[i].tier < 0 && failure ? -EIO : variants[i].tier);
    }
    ucm_task_end_job(task);
}

static void run_on_reader(struct ucm_job *job)
{
    struct ucm_task *task = UCM_CONTAINER(job, struct ucm_task, job);
    locate((struct ucm_search){.task = task, .may_wait = true, .scope = UCM_QUERY_LOWER});
}

int ucm_private_locate(ucm_store *store, const struct ucm_batch *batch, uint32_t blocks, bool below,
                       bool may_wait, ucm_task **out)
{
    int rc = ucm_task_create(store, UCM_TASK_LOCATE, batch, out);
    if (rc < 0)
        return rc;
    struct ucm_task *task = *out;
    for (struct ucm_span *span = task->spans; span < task->spans + task->span_count; span++)
        span->skipped = blocks - 1;
    memset(task->refs, 0, task->span_count * task->layout->part_count * sizeof *task->refs);
    if (below && may_wait) {
        task->job.run = run_on_reader;
        ucm_thread_pool_post(store->thread_pools[UCM_THREADS_READ], UCM_PRIORITY_IDLE, &task->job);
    } else {
        locate(
            (struct ucm_search){.task = task, .scope = below ? UCM_QUERY_LOWER : UCM_QUERY_CACHE});
    }
    return 0;
}
