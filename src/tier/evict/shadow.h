/* A simulated tier that grants leases (lease.h). The gaps between uses cannot tell its hits: a
 * session that returns quickly keeps its place for many turns, and so is held more than its share.
 *
 * It only counts its records, by when they were last used. The history has a bit for each record
 * that says whether it was admitted. */
#ifndef UCM_TIER_EVICT_SHADOW_H
#define UCM_TIER_EVICT_SHADOW_H

#include <stdbool.h>
#include <stdint.h>

#define UCM_SHADOW_PERIODS 24

/* Oldest first. The first period is for all that was evicted. It starts as zeros, and any bytes in
 * it are safe. */
struct ucm_shadow {
    int64_t ends_ns[UCM_SHADOW_PERIODS];
    uint32_t records[UCM_SHADOW_PERIODS];
};

/* Before the calls for a request of this time. */
void ucm_shadow_advance(struct ucm_shadow *shadow, int64_t now_ns);
/* For a record that was admitted. False if it has been evicted since. */
bool ucm_shadow_hit(struct ucm_shadow *shadow, int64_t last_use_ns, int64_t now_ns);
/* Returns how many of the new records it admits. */
uint64_t ucm_shadow_admit(struct ucm_shadow *shadow, uint64_t records, uint64_t room,
                          int64_t now_ns, int64_t lease_ns);

#endif
