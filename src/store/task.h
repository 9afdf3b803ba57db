/* A task is a batch cut into records, and guards the caller's memory: a thread touches that
 * memory only between ucm_task_enter and ucm_task_leave, and never blocks on a tier there. So a
 * task can end while its threads still hang. No job may touch that memory before the task's fence
 * has passed: a copy that was queued behind the fence could not be called back. */
#ifndef UCM_STORE_TASK_H
#define UCM_STORE_TASK_H

#include "record/record.h"
#include "store/batch.h"

/* The blocks of a batch that lie in one record. */
struct ucm_span {
    struct ucm_job job;
    struct ucm_task *task;
    const struct ucm_record_ref *refs; /* one for each part */
    size_t first;                      /* in the batch */
    uint32_t count;
    uint32_t skipped; /* the record's blocks that come before the batch */
    struct ucm_record_buffer pin;
    bool is_offload;
    bool reads_ahead;   /* of a load's fence: for now it only brings the record into Cache */
    int read_from_tier; /* in doing so */
    /* In a copy that stands for a record of another split; else NULL. */
    const struct ucm_layout *split;
    const struct ucm_part *part;
};

struct ucm_task {
    atomic_uint handle_kind;

    /* Fixed once it has started. */
    struct ucm_store *store;
    enum ucm_task_kind kind;
    int64_t deadline;
    struct ucm_layout *layout;
    struct ucm_batch batch; /* with arrays of our own, and its defaults filled in */
    struct ucm_span *spans;
    size_t span_count;
    struct ucm_record_ref *refs;
    struct ucm_job job; /* for a task that is one job */
    struct ucm_fence *fence;
    struct ucm_job fence_job;

    struct ucm_task *newer, *older; /* under the store's lock */
    atomic_uint references;
    atomic_bool fence_has_passed; /* changes under the lock */

    pthread_mutex_t lock;
    pthread_cond_t ended;
    size_t jobs;
    struct ucm_job *behind_fence, **behind_fence_end;
    enum ucm_threads threads_after_fence;
    unsigned entered;
    int stopped; /* 0, -ECANCELED, -ETIMEDOUT, or -EIO from the fence */
    int outcome; /* -EINPROGRESS until it has ended */
    int failure; /* of a task without blocks */
    int32_t *results;
};

/* Checks the batch and cuts it into spans. The task then has one job: its creator's. */
int ucm_task_create(struct ucm_store *store, enum ucm_task_kind kind, const struct ucm_batch *batch,
                    struct ucm_task **out);
/* Gives each span a job, and returns them as a list; NULL if there is no span. */
struct ucm_job *ucm_task_make_jobs(struct ucm_task *task, void (*run)(struct ucm_job *));
/* Posts a list of jobs once the fence has passed. A task has all such jobs on the same threads. */
void ucm_task_post_after_fence(struct ucm_task *task, enum ucm_threads threads,
                               struct ucm_job *jobs);
/* Creates a task that runs `run` for each span, after the fence. Without `out`, nobody will wait
 * for it. */
int ucm_task_start(struct ucm_store *store, enum ucm_task_kind kind, const struct ucm_batch *batch,
                   enum ucm_threads threads, void (*run)(struct ucm_job *), struct ucm_task **out);

/* As ucm_task_cancel, also for a task that its caller has freed. */
void ucm_task_stop(struct ucm_task *task);
/* 0, or why no more work should be done. */
int ucm_task_check(struct ucm_task *task);
/* Pauses between two tries, then checks. */
int ucm_task_pause(struct ucm_task *task);
/* Fails as ucm_task_check does. */
int ucm_task_enter(struct ucm_task *task);
void ucm_task_leave(struct ucm_task *task);

/* Has no effect once the task has stopped. */
void ucm_task_report(struct ucm_task *task, size_t first, size_t count, int result);
/* The task may be freed by this call. */
void ucm_task_end_job(struct ucm_task *task);
void ucm_span_finish(struct ucm_span *span, int result);
/* Hands the buffer to the task, which holds it until it is freed. */
int ucm_span_hold(struct ucm_span *span, struct ucm_record_buffer *buffer);

/* Waits until scratch memory is available, or the task stops. */
int ucm_task_take_scratch(struct ucm_task *task, size_t bytes, bool is_partial,
                          struct ucm_record_buffer *buffer);

static inline struct ucm_shape ucm_span_shape(const struct ucm_span *span)
{
    return ucm_record_shape(span->split ? span->split : span->task->layout,
                            span->skipped + span->count);
}

static inline bool ucm_task_has_all_shards(const struct ucm_task *task)
{
    return task->batch.shard_count == task->layout->shard_count;
}

#endif
