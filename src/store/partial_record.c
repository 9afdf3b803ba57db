#include "store/partial_record.h"

#include "base/clock.h"
#include "base/sys.h"
#include "base/util.h"

#include <stdlib.h>

static struct ucm_draft **bucket_of(struct ucm_store *store, const ucm_id *key)
{
    return &store->drafts[ucm_id_bucket(key, UCM_DRAFT_BUCKETS)];
}

static struct ucm_draft *make_draft(const ucm_id *key, const struct ucm_shape *shape)
{
    uint32_t shards = shape->layout->shard_count;
    struct ucm_draft *draft =
        UCM_SYS_POINTER(calloc, 1, sizeof *draft + shape->cells * sizeof(uint32_t) + shards);
    if (!draft)
        return NULL;
    draft->key = *key;
    draft->layout = ucm_layout_retain(shape->layout);
    draft->missing = shards;
    draft->has_shard = (bool *)(draft->checksums + shape->cells);
    pthread_mutex_init(&draft->lock, NULL);
    return draft;
}

static void free_draft(struct ucm_store *store, struct ucm_draft *draft)
{
    ucm_store_return_buffer(store, &draft->buffer);
    ucm_layout_release(draft->layout);
    pthread_mutex_destroy(&draft->lock);
    free(draft);
}

static bool same_shards(const struct ucm_layout *a, const struct ucm_layout *b)
{
    return a == b || (a->shard_count == b->shard_count &&
                      memcmp(a->shard_offset, b->shard_offset,
                             (a->shard_count + 1) * sizeof *a->shard_offset) == 0);
}

struct ucm_draft *ucm_draft_get(struct ucm_store *store, const ucm_id *key,
                                const struct ucm_shape *shape, bool listed)
{
    pthread_mutex_lock(&store->drafts_lock);
    struct ucm_draft **bucket = bucket_of(store, key), *draft = listed ? *bucket : NULL;
    while (draft && !(ucm_id_equal(&draft->key, key) && same_shards(draft->layout, shape->layout)))
        draft = draft->next;
    if (!draft && (draft = make_draft(key, shape)) && listed) {
        draft->listed = true;
        draft->next = *bucket;
        *bucket = draft;
    }
    if (draft)
        draft->users++;
    pthread_mutex_unlock(&store->drafts_lock);
    return draft;
}

void ucm_draft_put(struct ucm_store *store, struct ucm_draft *draft)
{
    pthread_mutex_lock(&store->drafts_lock);
    draft->last_use = ucm_now();
    bool unused = --draft->users == 0 && !draft->listed;
    pthread_mutex_unlock(&store->drafts_lock);
    if (unused)
        free_draft(store, draft);
}

/* With the lock. A draft that is in use is freed by its last user. */
static void unlink_draft(struct ucm_store *store, struct ucm_draft **link)
{
    struct ucm_draft *draft = *link;
    *link = draft->next;
    draft->listed = false;
    if (draft->users == 0)
        free_draft(store, draft);
}

void ucm_draft_delist(struct ucm_store *store, struct ucm_draft *draft)
{
    pthread_mutex_lock(&store->drafts_lock);
    struct ucm_draft **link = bucket_of(store, &draft->key);
    while (*link && *link != draft)
        link = &(*link)->next;
    if (*link)
        unlink_draft(store, link);
    pthread_mutex_unlock(&store->drafts_lock);
}

void ucm_drafts_discard(struct ucm_store *store, const ucm_id *key)
{
    pthread_mutex_lock(&store->drafts_lock);
    for (struct ucm_draft **link = bucket_of(store, key); *link;) {
        if (ucm_id_equal(&(*link)->key, key))
            unlink_draft(store, link);
        else
            link = &(*link)->next;
    }
    pthread_mutex_unlock(&store->drafts_lock);
}

void ucm_drafts_expire(struct ucm_store *store, int64_t time)
{
    pthread_mutex_lock(&store->drafts_lock);
    for (size_t bucket = 0; bucket < UCM_DRAFT_BUCKETS; bucket++) {
        for (struct ucm_draft **link = &store->drafts[bucket]; *link;) {
            if ((*link)->users == 0 && (*link)->last_use < time)
                unlink_draft(store, link);
            else
                link = &(*link)->next;
        }
    }
    pthread_mutex_unlock(&store->drafts_lock);
}
