/* Records that are still being dumped. A draft belongs to one store handle: shards from two writers
 * are never merged, because their engines may have rounded differently. */
#ifndef UCM_STORE_PARTIAL_RECORD_H
#define UCM_STORE_PARTIAL_RECORD_H

#include "record/record.h"
#include "store/store.h"

struct ucm_draft {
    ucm_id key;
    struct ucm_layout *layout;

    /* Under the store's drafts_lock. */
    struct ucm_draft *next;
    unsigned users;
    bool listed;
    int64_t last_use;

    pthread_mutex_t lock; /* held while a shard is copied */
    struct ucm_record_buffer
        buffer; /* empty until the first shard, and again once it is published */
    bool finished;
    uint32_t missing;
    bool *has_shard;
    uint32_t checksums[];
};

/* Finds or makes the record's draft. One that is not `listed` is the caller's alone. */
struct ucm_draft *ucm_draft_get(struct ucm_store *store, const ucm_id *key,
                                const struct ucm_shape *shape, bool listed);
void ucm_draft_put(struct ucm_store *store, struct ucm_draft *draft);
/* Later shards of the record start a new draft. */
void ucm_draft_delist(struct ucm_store *store, struct ucm_draft *draft);

void ucm_drafts_discard(struct ucm_store *store, const ucm_id *key);
/* Discards those that were last used before `time`. */
void ucm_drafts_expire(struct ucm_store *store, int64_t time);

#endif
