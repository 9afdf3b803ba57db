#include "store/touches.h"

#include "base/sys.h"
#include "base/util.h"

#include <stdlib.h>

#define MOST_GATHERED 4096
#define PLACES (2 * MOST_GATHERED)
#define MOST_QUEUED 262144

struct ucm_touches {
    struct ucm_job job;
    struct ucm_store *store;
    size_t count;
    uint16_t places[PLACES]; /* by key, with linear probing: an index in `refs`, plus one */
    struct ucm_record_ref refs[];
};

static void run_touches(struct ucm_job *job)
{
    struct ucm_touches *touches = UCM_CONTAINER(job, struct ucm_touches, job);
    struct ucm_store *store = touches->store;
    for (const struct ucm_record_ref *ref = touches->refs; ref < touches->refs + touches->count;
         ref++) {
        bool missing = false;
        for (size_t i = 0; i < store->lower_count; i++)
            missing |= ucm_lower_touch(&store->lowers[i], ref) == -ENOENT;
        /* In use, but evicted below or never written: while Cache has it, no engine dumps it. */
        if (missing)
            ucm_write_down_again(store, &ref->key);
    }
    atomic_fetch_sub(&store->touches_queued, touches->count);
    free(touches);
}

/* With the store's lock, as are the next two. */
static void post(struct ucm_store *store)
{
    if (!store->touches)
        return;
    atomic_fetch_add(&store->touches_queued, store->touches->count);
    ucm_workers_post(store->crews[UCM_CREW_WRITE], UCM_LANE_NORMAL, &store->touches->job);
    store->touches = NULL;
}

static bool make_room(struct ucm_store *store)
{
    if (store->touches && store->touches->count < MOST_GATHERED)
        return true;
    post(store);
    if (store->closing || atomic_load(&store->touches_queued) > MOST_QUEUED)
        return false;
    store->touches = UCM_SYS_POINTER(malloc, sizeof *store->touches +
                                                 MOST_GATHERED * sizeof(struct ucm_record_ref));
    if (store->touches)
        *store->touches = (struct ucm_touches){.job.run = run_touches, .store = store};
    return store->touches != NULL;
}

static void gather(struct ucm_touches *touches, const struct ucm_record_ref *ref)
{
    uint32_t at = ucm_id_bucket(&ref->key, PLACES);
    for (; touches->places[at] != 0; at = (at + 1) % PLACES) {
        struct ucm_record_ref *known = &touches->refs[touches->places[at] - 1];
        if (ucm_id_equal(&known->key, &ref->key)) {
            known->rank = ref->rank > known->rank ? ref->rank : known->rank;
            known->level = (uint8_t)ucm_max(ref->level, known->level);
            return;
        }
    }
    touches->refs[touches->count++] = *ref;
    touches->places[at] = (uint16_t)touches->count;
}

void ucm_touches_add(struct ucm_store *store, const struct ucm_record_ref *refs, size_t count)
{
    if (!ucm_keeps_below(store))
        return;
    pthread_mutex_lock(&store->lock);
    for (size_t i = 0; i < count && make_room(store); i++)
        gather(store->touches, &refs[i]);
    pthread_mutex_unlock(&store->lock);
}

void ucm_touches_post(struct ucm_store *store)
{
    pthread_mutex_lock(&store->lock);
    post(store);
    pthread_mutex_unlock(&store->lock);
}
