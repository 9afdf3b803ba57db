#include "base/workers.h"

#include "base/clock.h"
#include "base/error.h"

#include <signal.h>
#include <stdlib.h>

struct lane {
    struct ucm_job *head, *tail;
};

struct ucm_workers {
    pthread_mutex_t lock;
    pthread_cond_t posted, drained;
    struct lane lanes[UCM_LANES];
    size_t unfinished;
    bool stopping;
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

static void *work(void *argument)
{
    struct ucm_workers *workers = argument;
    pthread_mutex_lock(&workers->lock);
    while (!workers->stopping) {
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

int ucm_workers_start(const char *name, unsigned threads, const cpu_set_t *cores,
                      struct ucm_workers **out)
{
    struct ucm_workers *workers = calloc(1, sizeof *workers + threads * sizeof(pthread_t));
    if (!workers)
        return UCM_OUT_OF_MEMORY();
    pthread_mutex_init(&workers->lock, NULL);
    ucm_cond_init(&workers->posted);
    ucm_cond_init(&workers->drained);

    /* Signals belong to the host program's threads. */
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    int code = 0;
    while (code == 0 && workers->count < threads) {
        pthread_t *thread = &workers->threads[workers->count];
        code = pthread_create(thread, NULL, work, workers);
        if (code != 0)
            break;
        workers->count++;
        pthread_setname_np(*thread, name);
        if (CPU_COUNT(cores) > 0)
            code = pthread_setaffinity_np(*thread, sizeof *cores, cores);
    }
    pthread_sigmask(SIG_SETMASK, &previous, NULL);

    if (code != 0) {
        ucm_workers_free(workers);
        return UCM_FAIL(code, "cannot start %u threads (%s): check %s", threads,
                        ucm_describe(-code),
                        code == EINVAL ? "cpu_affinity_cores" : "this user's limit on processes");
    }
    *out = workers;
    return 0;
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
    pthread_cond_broadcast(&workers->posted);
    pthread_mutex_unlock(&workers->lock);
    for (unsigned i = 0; i < workers->count; i++)
        pthread_join(workers->threads[i], NULL);
    pthread_cond_destroy(&workers->posted);
    pthread_cond_destroy(&workers->drained);
    pthread_mutex_destroy(&workers->lock);
    free(workers);
}
