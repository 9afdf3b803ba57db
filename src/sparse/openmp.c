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
static void (*start_team)(void (*run)(void *), void *argument, unsigned threads, unsigned flags);

static void find_team(void)
{
    void *symbol = dlsym(RTLD_DEFAULT, "GOMP_parallel");
    memcpy(&start_team, &symbol, sizeof symbol);
}

static void take_items(void *argument)
{
    struct loop *loop = argument;
    for (size_t item; (item = atomic_fetch_add(&loop->next, 1)) < loop->count;)
        loop->work(loop->state, item);
}

void ucm_team_for(size_t count, bool in_team, void (*work)(void *state, size_t item), void *state)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_team);
    struct loop loop = {work, state, count, 0};
    if (start_team && in_team && count > 1)
        start_team(take_items, &loop, 0, 0);
    else
        take_items(&loop);
}
