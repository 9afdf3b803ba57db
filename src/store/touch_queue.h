/* Queues hits, so that the lower tiers update their ranks in the background. Batching them means
 * that a record that is hit repeatedly is touched once, and that the load after a lookup goes
 * first. */
#ifndef UCM_STORE_TOUCH_QUEUE_H
#define UCM_STORE_TOUCH_QUEUE_H

#include "store/store.h"

/* A touch is dropped if memory is short or the queue is full, which only affects eviction. */
void ucm_touch_queue_add(struct ucm_store *store, const struct ucm_record_ref *refs, size_t count);
/* For misses. Without Cache, whoever dumps them has no history of their uses, so those that were
 * used before are touched once they appear. */
void ucm_touch_queue_defer(struct ucm_store *store, const struct ucm_record_ref *refs,
                           size_t count);
/* Hands the queue to the writers. */
void ucm_touch_queue_post(struct ucm_store *store);
/* The same, and waits for them until the deadline, since they may find records to write back. */
void ucm_touch_queue_drain(struct ucm_store *store, int64_t deadline);
/* Posts the queue, with the deferred records that have appeared. Called a few times a second. */
void ucm_touch_queue_maintain(struct ucm_store *store);

#endif
