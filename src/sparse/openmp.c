#include "sparse/openmp.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

struct loop {
    void (*work)(void *state, size_t item);
    void *state;
    size_t count;
    atomic_size_t next;
};

/* What GCC makes of `#pragma omp parallel`. LLVM's and Intel's libraries have it too. */
static void (*gomp_parallel)(void (*run)(void *), void *argument, unsigned threads, unsigned flags);

static void find_openmp(void)
{
    void *symbol = dlsym(RTLD_DEFAULT, "GOMP_parallel");
    memcpy(&gomp_parallel, &symbol, sizeof symbol);
}

static void take_items(void *argument)
{
    struct loop *loop = argument;
    for (size_t item; (item = atomic_fetch_add(&loop->next, 1)) < loop->count;)
        loop->work(loop->state, item);
}

void ucm_parallel_for(size_t count, bool use_openmp, void (*work)(void *state, size_t item),
                      void *state)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_openmp);
    struct loop loop = {work, state, count, 0};
    if (gomp_parallel && use_openmp && count > 1)
        gomp_parallel(take_items, &loop, 0, 0);
    else
        take_items(&loop);
}
