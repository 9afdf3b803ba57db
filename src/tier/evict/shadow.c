#include "tier/evict/shadow.h"

#include "base/clock.h"
#include "base/util.h"

#define NEWEST (UCM_SHADOW_PERIODS - 1)

static unsigned period_of(const struct ucm_shadow *shadow, int64_t time_ns)
{
    unsigned period = NEWEST;
    while (period > 0 && shadow->ends_ns[period - 1] >= time_ns)
        period--;
    return period;
}

/* The two neighbours that hold least become one, to make room for a new period. The oldest is left
 * to run out, since nothing tells which of its records are gone. */
void ucm_shadow_advance(struct ucm_shadow *shadow, int64_t now_ns)
{
    if (shadow->ends_ns[NEWEST] > ucm_wall_time() + UCM_CLOCK_TOLERANCE)
        *shadow = (struct ucm_shadow){0};
    if (now_ns <= shadow->ends_ns[NEWEST])
        return;
    uint32_t *records = shadow->records;
    unsigned merged = records[1] > 0 ? 2 : 0;
    for (unsigned period = 3; period < NEWEST && merged > 0; period++)
        if (records[period] + records[period + 1] < records[merged] + records[merged + 1])
            merged = period;
    records[merged + 1] += records[merged];
    for (unsigned period = merged; period < NEWEST; period++) {
        records[period] = records[period + 1];
        shadow->ends_ns[period] = shadow->ends_ns[period + 1];
    }
    records[0] = records[NEWEST] = 0;
    shadow->ends_ns[NEWEST] = now_ns;
}

bool ucm_shadow_hit(struct ucm_shadow *shadow, int64_t last_use_ns, int64_t now_ns)
{
    uint32_t *held = &shadow->records[period_of(shadow, last_use_ns)];
    if (*held == 0)
        return false;
    --*held;
    shadow->records[period_of(shadow, now_ns)]++;
    return true;
}

uint64_t ucm_shadow_admit(struct ucm_shadow *shadow, uint64_t records, uint64_t room,
                          int64_t now_ns, int64_t lease_ns)
{
    uint64_t held = 0;
    for (unsigned period = 0; period <= NEWEST; period++)
        held += shadow->records[period];
    for (unsigned period = 0; period < NEWEST && held + records > room; period++) {
        if (shadow->ends_ns[period] > now_ns - lease_ns)
            break;
        uint64_t evicted = ucm_min(shadow->records[period], held + records - room);
        shadow->records[period] -= (uint32_t)evicted;
        held -= evicted;
    }
    uint64_t admitted = ucm_min(records, room - ucm_min(room, held));
    shadow->records[period_of(shadow, now_ns)] += (uint32_t)admitted;
    return admitted;
}
