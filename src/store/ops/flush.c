#include "base/util.h"
#include "store/touch_queue.h"
#include "store/writeback.h"

static bool has_earlier_dumps(const struct ucm_task *flush)
{
    struct ucm_store *store = flush->store;
    pthread_mutex_lock(&store->lock);
    const struct ucm_task *task = flush->older;
    while (task && task->kind != UCM_TASK_DUMP)
        task = task->older;
    pthread_mutex_unlock(&store->lock);
    return task != NULL;
}

static void run_flush(struct ucm_job *job)
{
    struct ucm_task *task = UCM_CONTAINER(job, struct ucm_task, job);
    ucm_touch_queue_post(task->store);
    int rc = ucm_task_check(task);
    while (rc == 0 && has_earlier_dumps(task))
        rc = ucm_task_pause(task);
    if (rc == 0)
        rc = ucm_writeback_wait(task->store, task, task->deadline);
    ucm_task_report(task, 0, 0, rc);
    ucm_task_end_job(task);
}

int ucm_flush(ucm_store *store, ucm_task **task)
{
    int rc = ucm_task_create(store, UCM_TASK_FLUSH, NULL, task);
    if (rc == 0) {
        (*task)->job.run = run_flush;
        ucm_store_post(store, UCM_THREADS_FLUSH, &(*task)->job);
    }
    return rc;
}
