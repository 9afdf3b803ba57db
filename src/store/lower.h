/* A lower tier behind its circuit breaker. Calls that the breaker refuses fail with -ETIMEDOUT. */
#ifndef UCM_STORE_LOWER_H
#define UCM_STORE_LOWER_H

#include "base/thread_pool.h"
#include "record/keyring.h"
#include "store/breaker.h"
#include "store/negative_cache.h"
#include "tier/evict/bonus.h"

struct ucm_lower {
    struct ucm_tier *tier;
    struct ucm_stage stage;
    struct ucm_breaker breaker;
    /* For the store to set, before the first call. */
    struct ucm_negative_cache negative_cache;
    const struct ucm_bonus *bonus; /* may be NULL */
    const struct ucm_keyring *keyring;

    atomic_bool connected;
    atomic_bool last_lookup_failed;    /* which the breaker ignores if it was quick */
    struct ucm_thread_pool *connector; /* NULL if the tier was reached at start */
    struct ucm_job connection;
    /* Of the latest attempt, to be read while the connector is idle. */
    int outcome;
    char failure[1024];
    ucm_id identity;
};

/* Waits for the tier until its deadline at most, and fails only for a config error: after a fault,
 * ucm_lower_maintain goes on trying. Needs ucm_lower_close, even if it fails. */
int ucm_lower_open(struct ucm_lower *lower, struct ucm_tier *tier, const struct ucm_stage *stage,
                   const struct ucm_config *config);
/* Called a few times a second. */
void ucm_lower_maintain(struct ucm_lower *lower);
/* False if an attempt to connect still hangs at the deadline: the tier must then stay open. */
bool ucm_lower_drain(struct ucm_lower *lower, int64_t deadline);
void ucm_lower_close(struct ucm_lower *lower);

/* False while every call would fail at once. */
bool ucm_lower_is_up(struct ucm_lower *lower);
/* True while at least one kind of call would fail at once. */
bool ucm_lower_is_bypassed(struct ucm_lower *lower);

/* Each is for UCM_MAX_LOOKUP_RECORDS at most. The first never waits, and may miss records. */
void ucm_lower_recall(struct ucm_lower *lower, const struct ucm_record_ref *refs, size_t count,
                      bool *found);
int ucm_lower_lookup(struct ucm_lower *lower, const struct ucm_record_ref *refs, size_t count,
                     bool *found);
int ucm_lower_read(struct ucm_lower *lower, const ucm_id *key, struct ucm_read *read);
/* Compresses and encrypts it first. */
int ucm_lower_write(struct ucm_lower *lower, const struct ucm_record_ref *ref,
                    const struct ucm_record_buffer *raw);
int ucm_lower_touch(struct ucm_lower *lower, const struct ucm_record_ref *ref);
/* A record that cannot be removed is hidden from lookups instead. */
int ucm_lower_remove(struct ucm_lower *lower, const ucm_id *key);

#endif
