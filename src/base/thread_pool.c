#include "base/thread_pool.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/sys.h"

#include <signal.h>
#include <stdlib.h>

struct lane {
    struct ucm_job *head, *tail;
};

struct ucm_workers {
    pthread_mutex_t lock;
    pthread_cond_t posted, drained, spare_called;
    struct lane lanes[UCM_LANES];
    size_t unfinished;
    bool stopping, has_spare, wants_spare;
    unsigned count;
    pthread_t threads[];
};

static struct ucm_job *take_job(struct ucm_workers *workers)
{
    for (struct lane *lane = workers->lanes; lane < workers->lanes + UCM_LANES; lane++) {
        struct ucm_job *job = lane->head;
        if (job) {
            lane->head = job->next;
            job->next = NULL;
            return job;
        }
    }
    return NULL;
}

static void *serve(struct ucm_workers *workers, bool is_spare)
{
    pthread_mutex_lock(&workers->lock);
    while (!workers->stopping) {
        if (is_spare && !workers->wants_spare) {
            pthread_cond_wait(&workers->spare_called, &workers->lock);
            continue;
        }
        struct ucm_job *job = take_job(workers);
        if (!job) {
            pthread_cond_wait(&workers->posted, &workers->lock);
            continue;
        }
        pthread_mutex_unlock(&workers->lock);
        job->run(job);
        pthread_mutex_lock(&workers->lock);
        if (--workers->unfinished == 0)
            pthread_cond_broadcast(&workers->drained);
    }
    pthread_mutex_unlock(&workers->lock);
    return NULL;
}

static void *work(void *workers)
{
    return serve(workers, false);
}

static void *stand_by(void *workers)
{
    return serve(workers, true);
}

int ucm_workers_start(const char *name, unsigned threads, const cpu_set_t *cores,
                      struct ucm_workers **out)
{
    struct ucm_workers *workers =
        UCM_SYS_POINTER(calloc, 1, sizeof *workers + (threads + 1) * sizeof(pthread_t));
    if (!workers)
        return UCM_OUT_OF_MEMORY();
    pthread_mutex_init(&workers->lock, NULL);
    ucm_cond_init(&workers->posted);
    ucm_cond_init(&workers->drained);
    ucm_cond_init(&workers->spare_called);

    /* Signals belong to the host program's threads. */
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    int rc = 0;
    while (rc == 0 && workers->count < threads) {
        pthread_t *thread = &workers->threads[workers->count];
        rc = UCM_SYS_CODE(pthread_create, thread, NULL, work, workers);
        if (rc < 0)
            break;
        workers->count++;
        (void)UCM_SYS_CODE(pthread_setname_np, *thread, name);
        if (CPU_COUNT(cores) > 0)
            rc = UCM_SYS_CODE(pthread_setaffinity_np, *thread, sizeof *cores, cores);
    }
    pthread_sigmask(SIG_SETMASK, &previous, NULL);

    if (rc < 0) {
        ucm_workers_free(workers);
        return UCM_FAIL(-rc, "cannot start %u threads (%s): check %s", threads, ucm_describe(rc),
                        rc == -EINVAL ? "cpu_affinity_cores" : "this user's limit on processes");
    }
    *out = workers;
    return 0;
}

void ucm_workers_use_spare(struct ucm_workers *workers, bool wanted)
{
    pthread_mutex_lock(&workers->lock);
    pthread_t *thread = &workers->threads[workers->count];
    if (wanted && !workers->has_spare) {
        workers->has_spare = UCM_SYS_CODE(pthread_create, thread, NULL, stand_by, workers) == 0;
        workers->count += workers->has_spare;
    }
    if (wanted != workers->wants_spare) {
        workers->wants_spare = wanted;
        pthread_cond_broadcast(wanted ? &workers->spare_called : &workers->posted);
    }
    pthread_mutex_unlock(&workers->lock);
}

void ucm_workers_post(struct ucm_workers *workers, enum ucm_lane lane, struct ucm_job *jobs)
{
    size_t count = 1;
    struct ucm_job *last = jobs;
    for (; last->next; last = last->next)
        count++;

    pthread_mutex_lock(&workers->lock);
    struct lane *queue = &workers->lanes[lane];
    *(queue->head ? &queue->tail->next : &queue->head) = jobs;
    queue->tail = last;
    workers->unfinished += count;
    if (count == 1)
        pthread_cond_signal(&workers->posted);
    else
        pthread_cond_broadcast(&workers->posted);
    pthread_mutex_unlock(&workers->lock);
}

bool ucm_workers_drain(struct ucm_workers *workers, int64_t deadline)
{
    if (!workers)
        return true;
    pthread_mutex_lock(&workers->lock);
    bool in_time = true;
    while (workers->unfinished > 0 && in_time)
        in_time = ucm_cond_wait_until(&workers->drained, &workers->lock, deadline);
    bool drained = workers->unfinished == 0;
    pthread_mutex_unlock(&workers->lock);
    return drained;
}

void ucm_workers_free(struct ucm_workers *workers)
{
    if (!workers)
        return;
    pthread_mutex_lock(&workers->lock);
    workers->stopping = true;
    pthread_cond_signal(&workers->spare_called);
    pthread_cond_broadcast(&workers->posted);
    pthread_mutex_unlock(&workers->lock);
    for (unsigned i = 0; i < workers->count; i++)
        pthread_join(workers->threads[i], NULL);
    pthread_cond_destroy(&workers->posted);
    pthread_cond_destroy(&workers->drained);
    pthread_cond_destroy(&workers->spare_called);
    pthread_mutex_destroy(&workers->lock);
    free(workers);
}
