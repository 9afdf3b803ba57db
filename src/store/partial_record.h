/* Records that are still being dumped. A partial record belongs to one store handle: shards from
 * two writers are never merged, because their engines may have rounded differently. */
#ifndef UCM_STORE_PARTIAL_RECORD_H
#define UCM_STORE_PARTIAL_RECORD_H

#include "record/record.h"
#include "store/store.h"

struct ucm_partial_record {
    ucm_id key;
    struct ucm_layout *layout;

    /* Under the store's partials.lock. */
    struct ucm_partial_record *next;
    unsigned users;
    bool listed;
    int64_t last_use;

    pthread_mutex_t lock;            /* held while a shard is copied */
    struct ucm_record_buffer buffer; /* from the first shard until it is published */
    bool finished, declined;
    uint32_t missing;
    bool *has_shard;
    uint32_t checksums[];
};

/* Finds or makes the one for a key. One that is not `listed` is the caller's alone. */
struct ucm_partial_record *ucm_partial_record_get(struct ucm_store *store, const ucm_id *key,
                                                  const struct ucm_shape *shape, bool listed);
void ucm_partial_record_put(struct ucm_store *store, struct ucm_partial_record *partial);
/* Later shards for its key start a new one. */
void ucm_partial_record_delist(struct ucm_store *store, struct ucm_partial_record *partial);
/* With its lock, for shards of a record that Cache declined. Its other shards are to be dropped
 * too: they could never make a whole record, and would hold its room until they expire. */
void ucm_partial_record_decline(struct ucm_store *store, struct ucm_partial_record *partial,
                                uint32_t first_shard, uint32_t shard_count);

void ucm_partial_records_discard(struct ucm_store *store, const ucm_id *key);
/* Discards those that were last used before `time`. */
void ucm_partial_records_expire(struct ucm_store *store, int64_t time);

#endif
