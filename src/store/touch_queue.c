#include "store/touch_queue.h"

#include "base/clock.h"
#include "base/sys.h"
#include "base/util.h"

#include <stdlib.h>

#define MAX_BATCHED 4096
#define TABLE_SIZE (2 * MAX_BATCHED)
#define MAX_QUEUED 262144
#define MAX_DEFERRAL (300 * UCM_SECOND) /* from a lookup, through the queue, to the dump */

struct ucm_touch_batch {
    struct ucm_job job;
    struct ucm_store *store;
    size_t count;
    uint16_t table[TABLE_SIZE]; /* by key, with linear probing: an index in `refs`, plus one */
    struct ucm_record_ref refs[];
};

static void run_touches(struct ucm_job *job)
{
    struct ucm_touch_batch *touches = UCM_CONTAINER(job, struct ucm_touch_batch, job);
    struct ucm_store *store = touches->store;
    for (const struct ucm_record_ref *ref = touches->refs; ref < touches->refs + touches->count;
         ref++) {
        bool missing = false;
        for (size_t i = 0; i < store->lower_count; i++)
            missing |= ucm_lower_touch(&store->lowers[i], ref) == -ENOENT;
        /* In use, but evicted below or never written: while Cache has it, no engine dumps it. */
        if (missing)
            ucm_store_mark_dirty(store, &ref->key);
    }
    atomic_fetch_sub(&store->touches_queued, touches->count);
    free(touches);
}

/* With the store's lock, as are the next two. */
static void post(struct ucm_store *store)
{
    if (!store->touches)
        return;
    if (!store->closing && atomic_load(&store->touches_queued) <= MAX_QUEUED) {
        atomic_fetch_add(&store->touches_queued, store->touches->count);
        ucm_store_post(store, UCM_THREADS_WRITE, &store->touches->job);
    } else {
        free(store->touches);
    }
    store->touches = NULL;
}

static bool has_room(struct ucm_store *store, struct ucm_touch_batch **list)
{
    size_t bytes = sizeof **list + MAX_BATCHED * sizeof(struct ucm_record_ref);
    if (!*list && (*list = UCM_SYS_POINTER(malloc, bytes)))
        **list = (struct ucm_touch_batch){.job.run = run_touches, .store = store};
    return *list && (*list)->count < MAX_BATCHED;
}

static void gather(struct ucm_touch_batch *touches, const struct ucm_record_ref *ref)
{
    uint32_t at = ucm_id_bucket(&ref->key, TABLE_SIZE);
    for (; touches->table[at] != 0; at = (at + 1) % TABLE_SIZE) {
        struct ucm_record_ref *known = &touches->refs[touches->table[at] - 1];
        if (ucm_id_equal(&known->key, &ref->key)) {
            known->rank = ref->rank > known->rank ? ref->rank : known->rank;
            known->level = (uint8_t)ucm_max(ref->level, known->level);
            return;
        }
    }
    touches->refs[touches->count++] = *ref;
    touches->table[at] = (uint16_t)touches->count;
}

void ucm_touch_queue_add(struct ucm_store *store, const struct ucm_record_ref *refs, size_t count)
{
    if (!ucm_has_lower_storage(store))
        return;
    pthread_mutex_lock(&store->lock);
    for (size_t i = 0; i < count && has_room(store, &store->touches); i++) {
        gather(store->touches, &refs[i]);
        if (store->touches->count == MAX_BATCHED)
            post(store);
    }
    pthread_mutex_unlock(&store->lock);
}

void ucm_touch_queue_defer(struct ucm_store *store, const struct ucm_record_ref *refs, size_t count)
{
    if (store->cache || !ucm_has_lower_storage(store))
        return;
    pthread_mutex_lock(&store->lock);
    for (size_t i = 0; i < count; i++)
        if (refs[i].level > 0 && has_room(store, &store->deferred))
            gather(store->deferred, &refs[i]);
    pthread_mutex_unlock(&store->lock);
}

void ucm_touch_queue_post(struct ucm_store *store)
{
    pthread_mutex_lock(&store->lock);
    post(store);
    pthread_mutex_unlock(&store->lock);
}

void ucm_touch_queue_drain(struct ucm_store *store, int64_t deadline)
{
    ucm_touch_queue_post(store);
    while (atomic_load(&store->touches_queued) > 0 && ucm_now() < deadline)
        ucm_sleep(200 * UCM_MICROSECOND);
}

void ucm_touch_queue_maintain(struct ucm_store *store)
{
    pthread_mutex_lock(&store->lock);
    struct ucm_touch_batch *deferred = store->deferred;
    store->deferred = NULL;
    pthread_mutex_unlock(&store->lock);

    int64_t now = ucm_wall_time();
    for (size_t first = 0; deferred && first < deferred->count; first += UCM_MAX_PARTS) {
        const struct ucm_record_ref *refs = deferred->refs + first;
        size_t count = ucm_min(deferred->count - first, UCM_MAX_PARTS);
        bool arrived[UCM_MAX_PARTS] = {0};
        ucm_lower_recall(store->lowers, refs, count, arrived);
        for (size_t i = 0; i < count; i++) {
            if (arrived[i])
                ucm_touch_queue_add(store, &refs[i], 1);
            else if (llabs(now - refs[i].rank) < MAX_DEFERRAL)
                ucm_touch_queue_defer(store, &refs[i], 1);
        }
    }
    free(deferred);
    ucm_touch_queue_post(store);
}
