#include "tier/file/parallel_lookup.h"

#include "base/sys.h"
#include "base/util.h"

#include <pthread.h>

struct search {
    struct ucm_index *index;
    const struct ucm_record_ref *refs;
    bool *found;
    size_t count;
    atomic_size_t next;
    atomic_int failure, denial; /* the second may be one bucket's alone */

    pthread_mutex_t lock;
    pthread_cond_t finished;
    size_t helping;
};

struct share {
    struct ucm_job job;
    struct search *search;
};

static void ask(struct search *search)
{
    while (atomic_load(&search->failure) == 0) {
        size_t i = atomic_fetch_add(&search->next, 1);
        if (i >= search->count)
            return;
        if (search->found[i])
            continue;
        int rc = ucm_absent_if_lost(ucm_index_check(search->index, &search->refs[i].key));
        if (rc < 0 && rc != -ENOENT)
            atomic_store(ucm_is_denial(rc) ? &search->denial : &search->failure, rc);
        search->found[i] = rc == 0;
    }
}

static void help(struct ucm_job *job)
{
    struct search *search = UCM_CONTAINER(job, struct share, job)->search;
    ask(search);
    pthread_mutex_lock(&search->lock);
    if (--search->helping == 0)
        pthread_cond_signal(&search->finished);
    pthread_mutex_unlock(&search->lock);
}

static void ask_in_parallel(struct search *search, struct ucm_thread_pool *threads, size_t others)
{
    struct share shares[UCM_LOOKUP_WIDTH - 1];
    for (size_t i = 0; i < others; i++)
        shares[i] = (struct share){{i + 1 < others ? &shares[i + 1].job : NULL, help}, search};
    search->helping = others;
    pthread_mutex_init(&search->lock, NULL);
    pthread_cond_init(&search->finished, NULL);
    ucm_thread_pool_post(threads, UCM_PRIORITY_NORMAL, &shares[0].job);
    ask(search);
    pthread_mutex_lock(&search->lock);
    while (search->helping > 0)
        pthread_cond_wait(&search->finished, &search->lock);
    pthread_mutex_unlock(&search->lock);
    pthread_cond_destroy(&search->finished);
    pthread_mutex_destroy(&search->lock);
}

int ucm_look_up_files(struct ucm_index *index, struct ucm_thread_pool *threads,
                      const struct ucm_record_ref *refs, size_t count, bool *found)
{
    struct search search = {.index = index, .refs = refs, .count = count};
    search.found = found;
    size_t width = 0;
    for (size_t i = 0; threads && i < count && width < UCM_LOOKUP_WIDTH; i++)
        width += !found[i];
    if (width > 1)
        ask_in_parallel(&search, threads, width - 1);
    else
        ask(&search);
    int failure = atomic_load(&search.failure);
    return failure < 0 ? failure : atomic_load(&search.denial);
}
