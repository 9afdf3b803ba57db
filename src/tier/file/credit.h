/* Room that a writer has charged to the ledger ahead of its writes, so that most of them need not
 * go there. On a shared mount the ledger can be updated only some dozens of times a second.
 *
 * A scan replaces the ledger's total with what it finds, and so forgets all credit: a live writer
 * charges its own again at its next renewal, and a dead one's is free. The ledger also has the sum
 * of all writers' credit, which bounds the error meanwhile. A dead writer's part of that lapses,
 * because the sum is kept by the minute in which it was granted. */
#ifndef UCM_TIER_FILE_CREDIT_H
#define UCM_TIER_FILE_CREDIT_H

#include "tier/file/ledger.h"

#include <pthread.h>

/* One writer's. It touches no file. */
struct ucm_credit {
    pthread_mutex_t lock;
    pthread_cond_t renewed;
    uint64_t left;
    uint64_t spent, awaited; /* since the last renewal; by threads that have yet to get it */
    int64_t renewed_at;
    uint64_t granted; /* then, as the ledger has it */
    int64_t minute;
    uint32_t scans;
    bool is_counted;  /* among the ledger's writers */
    bool is_renewing; /* one thread goes to the ledger for all */
    int outcome;      /* of the last one that did */
};

/* The most credit that a writer may have, and that all may have together. */
struct ucm_credit_limits {
    uint64_t own, all;
    uint64_t growth; /* that the budget has room for */
    uint64_t least;  /* to ask for, however little was used of late */
};

void ucm_credit_init(struct ucm_credit *credit);
void ucm_credit_destroy(struct ucm_credit *credit);

/* Returns 0 once `bytes` are spent, or 1 if the caller has to renew the credit, and must charge
 * them to the ledger itself. While it waits, each renewal that succeeds puts the deadline `timeout`
 * ahead, and one that fails after the deadline gives its error. */
int ucm_credit_spend(struct ucm_credit *credit, uint64_t bytes, int64_t timeout, int64_t *deadline);
/* True if the caller has to renew the credit: no other thread does, and a quarter is left or it is
 * at least this old. */
bool ucm_credit_begin_renewal(struct ucm_credit *credit, int64_t age);
bool ucm_credit_is_held(struct ucm_credit *credit);

/* With the ledger's lock: sets the credit to a multiple of what was used of late, and changes the
 * ledger to match. `now` is by the server's clock. Returns what is to be added after the commit. */
uint64_t ucm_credit_renew(struct ucm_credit *credit, struct ucm_ledger *ledger,
                          struct ucm_credit_limits limits, int64_t now);
void ucm_credit_add(struct ucm_credit *credit, uint64_t bytes);
void ucm_credit_end_renewal(struct ucm_credit *credit, int outcome);

#endif
