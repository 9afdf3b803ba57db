/* The server evicts, not UCM. These see to it that it can, and tell it what is in use. */
#ifndef UCM_TIER_VALKEY_EVICTION_H
#define UCM_TIER_VALKEY_EVICTION_H

#include "base/thread_pool.h"
#include "tier/valkey/nodes.h"

#define UCM_VALKEY_QUEUED_TOUCHES 16384
#define UCM_VALKEY_MISSING_KEYS 65536

/* -ENOSPC if the slot's node says that it never evicts. Records would fill it until it was killed,
 * or until it refused the writes of its other users. With `room_is_enough`, such a node passes
 * while it is far from that. */
int ucm_valkey_check_evicts(struct ucm_valkey_client *client, unsigned slot, bool room_is_enough);

/* The store touches one record at a time, so they are queued to share a round trip. */
struct ucm_valkey_touches {
    struct ucm_valkey_client *client;
    struct ucm_thread_pool *thread;
    struct ucm_job job;
    pthread_mutex_t lock;
    bool is_posted;
    size_t count;
    ucm_id queued[UCM_VALKEY_QUEUED_TOUCHES];
    _Atomic uint64_t missing[UCM_VALKEY_MISSING_KEYS]; /* the start of each key, by its hash */
};

/* They start as zeros. */
int ucm_valkey_touches_open(struct ucm_valkey_touches *touches, struct ucm_valkey_client *client,
                            const cpu_set_t *cores);
void ucm_valkey_touches_close(struct ucm_valkey_touches *touches);

/* Never blocks. -ENOENT, once, if the record's previous touch found it absent. */
int ucm_valkey_touch(struct ucm_valkey_touches *touches, const ucm_id *key);
/* For a record that is known to be there. */
void ucm_valkey_note_present(struct ucm_valkey_touches *touches, const ucm_id *key);

#endif
