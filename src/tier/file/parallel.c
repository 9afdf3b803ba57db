#include "tier/file/parallel.h"

#include "base/util.h"

#include <pthread.h>
#include <stdatomic.h>

struct loop {
    bool (*step)(void *state, size_t index);
    void *state;
    size_t count;
    atomic_size_t next;

    pthread_mutex_t lock;
    pthread_cond_t finished;
    size_t helping;
};

struct share {
    struct ucm_job job;
    struct loop *loop;
};

static void take_steps(struct loop *loop)
{
    for (size_t i; (i = atomic_fetch_add(&loop->next, 1)) < loop->count;)
        if (!loop->step(loop->state, i))
            atomic_store(&loop->next, loop->count);
}

static void help(struct ucm_job *job)
{
    struct loop *loop = UCM_CONTAINER(job, struct share, job)->loop;
    take_steps(loop);
    pthread_mutex_lock(&loop->lock);
    if (--loop->helping == 0)
        pthread_cond_signal(&loop->finished);
    pthread_mutex_unlock(&loop->lock);
}

void ucm_for_each(struct ucm_thread_pool *threads, size_t width, size_t count,
                  bool (*step)(void *state, size_t index), void *state)
{
    struct loop loop = {.step = step, .state = state, .count = count};
    width = ucm_min(ucm_min(width, count), UCM_MAX_WIDTH);
    if (!threads || width < 2) {
        take_steps(&loop);
        return;
    }
    struct share shares[UCM_MAX_WIDTH - 1];
    size_t others = loop.helping = width - 1;
    for (size_t i = 0; i < others; i++)
        shares[i] = (struct share){{i + 1 < others ? &shares[i + 1].job : NULL, help}, &loop};
    pthread_mutex_init(&loop.lock, NULL);
    pthread_cond_init(&loop.finished, NULL);
    ucm_thread_pool_post(threads, UCM_PRIORITY_NORMAL, &shares[0].job);
    take_steps(&loop);
    pthread_mutex_lock(&loop.lock);
    while (loop.helping > 0)
        pthread_cond_wait(&loop.finished, &loop.lock);
    pthread_mutex_unlock(&loop.lock);
    pthread_cond_destroy(&loop.finished);
    pthread_mutex_destroy(&loop.lock);
}
