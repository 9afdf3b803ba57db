#include "base/thread_pool.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/sys.h"

#include <signal.h>
#include <stdlib.h>

struct queue {
    struct ucm_job *head, *tail;
};

struct ucm_thread_pool {
    pthread_mutex_t lock;
    pthread_cond_t posted, drained, spare_called;
    struct queue queues[UCM_PRIORITIES];
    size_t unfinished;
    bool stopping, has_spare, wants_spare;
    unsigned count;
    pthread_t threads[];
};

static struct ucm_job *take_job(struct ucm_thread_pool *pool)
{
    for (struct queue *queue = pool->queues; queue < pool->queues + UCM_PRIORITIES; queue++) {
        struct ucm_job *job = queue->head;
        if (job) {
            queue->head = job->next;
            job->next = NULL;
            return job;
        }
    }
    return NULL;
}

static void *serve(struct ucm_thread_pool *pool, bool is_spare)
{
    pthread_mutex_lock(&pool->lock);
    while (!pool->stopping) {
        if (is_spare && !pool->wants_spare) {
            pthread_cond_wait(&pool->spare_called, &pool->lock);
            continue;
        }
        struct ucm_job *job = take_job(pool);
        if (!job) {
            pthread_cond_wait(&pool->posted, &pool->lock);
            continue;
        }
        pthread_mutex_unlock(&pool->lock);
        job->run(job);
        pthread_mutex_lock(&pool->lock);
        if (--pool->unfinished == 0)
            pthread_cond_broadcast(&pool->drained);
    }
    pthread_mutex_unlock(&pool->lock);
    return NULL;
}

static void *work(void *pool)
{
    return serve(pool, false);
}

static void *stand_by(void *pool)
{
    return serve(pool, true);
}

int ucm_thread_pool_start(const char *name, unsigned threads, const cpu_set_t *cores,
                          struct ucm_thread_pool **out)
{
    struct ucm_thread_pool *pool =
        UCM_SYS_POINTER(calloc, 1, sizeof *pool + (threads + 1) * sizeof(pthread_t));
    if (!pool)
        return UCM_OUT_OF_MEMORY();
    pthread_mutex_init(&pool->lock, NULL);
    ucm_cond_init(&pool->posted);
    ucm_cond_init(&pool->drained);
    ucm_cond_init(&pool->spare_called);

    /* Signals belong to the host program's threads. */
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    int rc = 0;
    while (rc == 0 && pool->count < threads) {
        pthread_t *thread = &pool->threads[pool->count];
        rc = UCM_SYS_CODE(pthread_create, thread, NULL, work, pool);
        if (rc < 0)
            break;
        pool->count++;
        (void)UCM_SYS_CODE(pthread_setname_np, *thread, name);
        if (CPU_COUNT(cores) > 0)
            rc = UCM_SYS_CODE(pthread_setaffinity_np, *thread, sizeof *cores, cores);
    }
    pthread_sigmask(SIG_SETMASK, &previous, NULL);

    if (rc < 0) {
        ucm_thread_pool_free(pool);
        return UCM_FAIL(-rc, "cannot start %u threads (%s): check %s", threads, ucm_strerror(rc),
                        rc == -EINVAL ? "cpu_affinity_cores" : "this user's limit on processes");
    }
    *out = pool;
    return 0;
}

void ucm_thread_pool_use_spare(struct ucm_thread_pool *pool, bool wanted)
{
    pthread_mutex_lock(&pool->lock);
    pthread_t *thread = &pool->threads[pool->count];
    if (wanted && !pool->has_spare) {
        pool->has_spare = UCM_SYS_CODE(pthread_create, thread, NULL, stand_by, pool) == 0;
        pool->count += pool->has_spare;
    }
    if (wanted != pool->wants_spare) {
        pool->wants_spare = wanted;
        pthread_cond_broadcast(wanted ? &pool->spare_called : &pool->posted);
    }
    pthread_mutex_unlock(&pool->lock);
}

void ucm_thread_pool_post(struct ucm_thread_pool *pool, enum ucm_priority priority,
                          struct ucm_job *jobs)
{
    size_t count = 1;
    struct ucm_job *last = jobs;
    for (; last->next; last = last->next)
        count++;

    pthread_mutex_lock(&pool->lock);
    struct queue *queue = &pool->queues[priority];
    *(queue->head ? &queue->tail->next : &queue->head) = jobs;
    queue->tail = last;
    pool->unfinished += count;
    if (count == 1)
        pthread_cond_signal(&pool->posted);
    else
        pthread_cond_broadcast(&pool->posted);
    pthread_mutex_unlock(&pool->lock);
}

bool ucm_thread_pool_drain(struct ucm_thread_pool *pool, int64_t deadline)
{
    if (!pool)
        return true;
    pthread_mutex_lock(&pool->lock);
    bool in_time = true;
    while (pool->unfinished > 0 && in_time)
        in_time = ucm_cond_wait_until(&pool->drained, &pool->lock, deadline);
    bool drained = pool->unfinished == 0;
    pthread_mutex_unlock(&pool->lock);
    return drained;
}

void ucm_thread_pool_free(struct ucm_thread_pool *pool)
{
    if (!pool)
        return;
    pthread_mutex_lock(&pool->lock);
    pool->stopping = true;
    pthread_cond_signal(&pool->spare_called);
    pthread_cond_broadcast(&pool->posted);
    pthread_mutex_unlock(&pool->lock);
    for (unsigned i = 0; i < pool->count; i++)
        pthread_join(pool->threads[i], NULL);
    pthread_cond_destroy(&pool->posted);
    pthread_cond_destroy(&pool->drained);
    pthread_cond_destroy(&pool->spare_called);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}
