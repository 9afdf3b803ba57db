/* For how long after its last use a record is safe from new ones.
 *
 * When more sessions take turns than a tier can hold, evicting the oldest record evicts each just
 * before it returns. A full tier then does better to decline new records, until one has gone unused
 * for longer than most take to return. The lease is the time that brings most hits for the room
 * that it holds. A tier grants it only while a simulation hits more often than its bonus would.
 *
 * Gaps are in real time, since a tool call takes as long whatever the load. It starts as zeros.
 * Processes share it with no lock, and any bytes in it are safe. */
#ifndef UCM_TIER_EVICT_LEASE_H
#define UCM_TIER_EVICT_LEASE_H

#include "tier/evict/bonus.h"
#include "tier/evict/shadow.h"

#define UCM_LEASE_SIZES                                                      \
    4 /* that are simulated: a half, one, two and four times the tier's room \
       */

struct ucm_lease {
    _Atomic uint64_t granted_ns, best_ns, room;
    _Atomic uint32_t uses, hits[UCM_LEASE_SIZES];
    _Atomic uint32_t returns[UCM_GAP_BINS];
    _Atomic uint64_t shadows[UCM_LEASE_SIZES * sizeof(struct ucm_shadow) / sizeof(uint64_t)];
};

/* What a new record has to respect; 0 if the tier takes every record. A request is late if its
 * chain did not return within a lease. Its next one is then likely to be late too, so it gets only
 * the room that others have left unclaimed for a while. */
int64_t ucm_lease_ns(const struct ucm_lease *lease, bool is_late);
bool ucm_lease_is_late(const struct ucm_lease *lease, int64_t last_use_ns, int64_t now_ns);

/* Whether a new record must leave the one that is next to be evicted in its place. */
static inline bool ucm_lease_protects(int64_t lease_ns, int64_t victim_rank, int64_t new_rank)
{
    return lease_ns > 0 && victim_rank > new_rank - lease_ns;
}

/* One request's uses, simulated on a copy. Of two at the same moment, one may be lost. */
struct ucm_lease_request {
    struct ucm_lease *lease;
    int64_t now_ns;
    struct ucm_shadow shadows[UCM_LEASE_SIZES];
    uint64_t missed[UCM_LEASE_SIZES], admitted[UCM_LEASE_SIZES];
};

/* False if the tier has no known limit, and so no use for a lease. */
bool ucm_lease_begin(struct ucm_lease *lease, int64_t now_ns, struct ucm_lease_request *request);
/* `sizes` has a bit for each size that had admitted the record. Returns those that still hold it.
 * `last_use_ns` is 0 for a first use. */
unsigned ucm_lease_use(struct ucm_lease_request *request, unsigned sizes, int64_t last_use_ns);
/* After all uses. */
void ucm_lease_end(struct ucm_lease_request *request, bool is_late);
/* Then, for each of them from head to tail: adds the sizes that admit the record. */
unsigned ucm_lease_admit(struct ucm_lease_request *request, unsigned sizes);

/* The share of recent uses that hit in a simulated size. */
double ucm_lease_hit_ratio(const struct ucm_lease *lease, unsigned size);

/* Right after the bonus was tuned for the same room. A tier that grants leases gives no bonus. */
void ucm_lease_tune(struct ucm_lease *lease, struct ucm_bonus *bonus, double bonus_hit_ratio,
                    uint64_t room);

#endif
