#include "store/partial_record.h"

#include "base/clock.h"
#include "base/sys.h"
#include "base/util.h"
#include "store/metrics.h"

#include <stdlib.h>

static struct ucm_partial_record **bucket_of(struct ucm_store *store, const ucm_id *key)
{
    return &store->partials.buckets[ucm_id_bucket(key, UCM_PARTIAL_BUCKETS)];
}

static struct ucm_partial_record *make_partial(const ucm_id *key, const struct ucm_shape *shape)
{
    uint32_t shards = shape->layout->shard_count;
    struct ucm_partial_record *partial =
        UCM_SYS_POINTER(calloc, 1, sizeof *partial + shape->cells * sizeof(uint32_t) + shards);
    if (!partial)
        return NULL;
    partial->key = *key;
    partial->layout = ucm_layout_retain(shape->layout);
    partial->missing = shards;
    partial->has_shard = (bool *)(partial->checksums + shape->cells);
    pthread_mutex_init(&partial->lock, NULL);
    return partial;
}

static void free_partial(struct ucm_store *store, struct ucm_partial_record *partial)
{
    ucm_store_return_buffer(store, &partial->buffer);
    ucm_layout_release(partial->layout);
    pthread_mutex_destroy(&partial->lock);
    free(partial);
}

static bool same_shards(const struct ucm_layout *a, const struct ucm_layout *b)
{
    return a == b || (a->shard_count == b->shard_count &&
                      memcmp(a->shard_offset, b->shard_offset,
                             (a->shard_count + 1) * sizeof *a->shard_offset) == 0);
}

struct ucm_partial_record *ucm_partial_record_get(struct ucm_store *store, const ucm_id *key,
                                                  const struct ucm_shape *shape, bool listed)
{
    pthread_mutex_lock(&store->partials.lock);
    struct ucm_partial_record **bucket = bucket_of(store, key), *partial = listed ? *bucket : NULL;
    while (partial &&
           !(ucm_id_equal(&partial->key, key) && same_shards(partial->layout, shape->layout)))
        partial = partial->next;
    if (!partial && (partial = make_partial(key, shape)) && listed) {
        partial->listed = true;
        partial->next = *bucket;
        *bucket = partial;
    }
    if (partial)
        partial->users++;
    pthread_mutex_unlock(&store->partials.lock);
    return partial;
}

void ucm_partial_record_put(struct ucm_store *store, struct ucm_partial_record *partial)
{
    pthread_mutex_lock(&store->partials.lock);
    partial->last_use = ucm_now();
    bool unused = --partial->users == 0 && !partial->listed;
    pthread_mutex_unlock(&store->partials.lock);
    if (unused)
        free_partial(store, partial);
}

/* With the lock. A partial record that is in use is freed by its last user. */
static void unlink_partial(struct ucm_store *store, struct ucm_partial_record **link)
{
    struct ucm_partial_record *partial = *link;
    *link = partial->next;
    partial->listed = false;
    if (partial->users == 0)
        free_partial(store, partial);
}

void ucm_partial_record_delist(struct ucm_store *store, struct ucm_partial_record *partial)
{
    pthread_mutex_lock(&store->partials.lock);
    struct ucm_partial_record **link = bucket_of(store, &partial->key);
    while (*link && *link != partial)
        link = &(*link)->next;
    if (*link)
        unlink_partial(store, link);
    pthread_mutex_unlock(&store->partials.lock);
}

void ucm_partial_record_decline(struct ucm_store *store, struct ucm_partial_record *partial,
                                uint32_t first_shard, uint32_t shard_count)
{
    if (!partial->declined)
        ucm_count_declined(ucm_tier_name_at(store, 0));
    partial->declined = true;
    for (uint32_t shard = first_shard; shard < first_shard + shard_count; shard++) {
        partial->missing -= !partial->has_shard[shard];
        partial->has_shard[shard] = true;
    }
    if (partial->missing == 0)
        ucm_partial_record_delist(store, partial);
}

void ucm_partial_records_discard(struct ucm_store *store, const ucm_id *key)
{
    pthread_mutex_lock(&store->partials.lock);
    for (struct ucm_partial_record **link = bucket_of(store, key); *link;) {
        if (ucm_id_equal(&(*link)->key, key))
            unlink_partial(store, link);
        else
            link = &(*link)->next;
    }
    pthread_mutex_unlock(&store->partials.lock);
}

void ucm_partial_records_expire(struct ucm_store *store, int64_t time)
{
    pthread_mutex_lock(&store->partials.lock);
    for (size_t bucket = 0; bucket < UCM_PARTIAL_BUCKETS; bucket++) {
        for (struct ucm_partial_record **link = &store->partials.buckets[bucket]; *link;) {
            if ((*link)->users == 0 && (*link)->last_use < time)
                unlink_partial(store, link);
            else
                link = &(*link)->next;
        }
    }
    pthread_mutex_unlock(&store->partials.lock);
}
