#include "tier/evict/lease.h"

#include "base/clock.h"
#include "base/util.h"

#define GAP_UNIT_NS 65536 /* so that 32 bits reach three days */
#define LONGEST_LEASE (7200 * UCM_SECOND)
/* What returns before it has held this share of the room, as a system prompt does, stays under any
 * lease. Counted in, it would make the shortest lease look best. */
#define SURE_SHARE (1.0 / 16)

static int64_t length_for(uint64_t lease_ns, bool is_late)
{
    int64_t length = (int64_t)ucm_min(lease_ns, LONGEST_LEASE);
    return is_late ? length + length / 2 : length;
}

int64_t ucm_lease_ns(const struct ucm_lease *lease, bool is_late)
{
    return length_for(atomic_load(&lease->granted_ns), is_late);
}

bool ucm_lease_is_late(const struct ucm_lease *lease, int64_t last_use_ns, int64_t now_ns)
{
    return last_use_ns < now_ns - length_for(atomic_load(&lease->best_ns), false);
}

bool ucm_lease_begin(struct ucm_lease *lease, int64_t now_ns, struct ucm_lease_request *request)
{
    if (atomic_load(&lease->room) == 0)
        return false;
    *request = (struct ucm_lease_request){.lease = lease, .now_ns = now_ns};
    for (size_t i = 0; i < UCM_COUNT(lease->shadows); i++) {
        uint64_t word = atomic_load_explicit(&lease->shadows[i], memory_order_relaxed);
        memcpy((char *)request->shadows + i * sizeof word, &word, sizeof word);
    }
    for (unsigned size = 0; size < UCM_LEASE_SIZES; size++)
        ucm_shadow_advance(&request->shadows[size], now_ns);
    return true;
}

unsigned ucm_lease_use(struct ucm_lease_request *request, unsigned sizes, int64_t last_use_ns)
{
    struct ucm_lease *lease = request->lease;
    ucm_bonus_count(&lease->uses);
    if (last_use_ns > 0 && last_use_ns < request->now_ns) {
        uint64_t gap = (uint64_t)(request->now_ns - last_use_ns) / GAP_UNIT_NS;
        ucm_bonus_count(&lease->returns[ucm_gap_bin((uint32_t)ucm_min(gap, UINT32_MAX))]);
    }
    unsigned holding = 0;
    for (unsigned size = 0; size < UCM_LEASE_SIZES; size++) {
        if (sizes >> size & 1 &&
            ucm_shadow_hit(&request->shadows[size], last_use_ns, request->now_ns)) {
            holding |= 1U << size;
            ucm_bonus_count(&lease->hits[size]);
        } else {
            request->missed[size]++;
        }
    }
    return holding;
}

void ucm_lease_end(struct ucm_lease_request *request, bool is_late)
{
    struct ucm_lease *lease = request->lease;
    int64_t best_ns = length_for(atomic_load(&lease->best_ns), is_late);
    for (unsigned size = 0; size < UCM_LEASE_SIZES; size++)
        request->admitted[size] =
            ucm_shadow_admit(&request->shadows[size], request->missed[size],
                             atomic_load(&lease->room) << size >> 1, request->now_ns, best_ns);
    for (size_t i = 0; i < UCM_COUNT(lease->shadows); i++) {
        uint64_t word;
        memcpy(&word, (char *)request->shadows + i * sizeof word, sizeof word);
        atomic_store_explicit(&lease->shadows[i], word, memory_order_relaxed);
    }
}

unsigned ucm_lease_admit(struct ucm_lease_request *request, unsigned sizes)
{
    for (unsigned size = 0; size < UCM_LEASE_SIZES; size++) {
        if (!(sizes >> size & 1) && request->admitted[size] > 0) {
            request->admitted[size]--;
            sizes |= 1U << size;
        }
    }
    return sizes;
}

double ucm_lease_hit_ratio(const struct ucm_lease *lease, unsigned size)
{
    double hits = atomic_load(&lease->hits[size]), uses = atomic_load(&lease->uses);
    return hits < uses ? hits / uses : uses > 0;
}

/* `room_ns` is for how long the tier could hold each use, at the present pace. */
static double best_lease_ns(const struct ucm_lease *lease, double room_ns)
{
    double uses = atomic_load(&lease->uses), waiting = uses;
    double sure = uses * room_ns * SURE_SHARE, hits = 0, held = 0, most = 0, best = 0;
    for (unsigned bin = 0; bin < UCM_GAP_BINS && waiting > 0; bin++) {
        double returns = atomic_load(&lease->returns[bin]);
        double start = ucm_gap_bin_start(bin) * GAP_UNIT_NS;
        double end = ucm_gap_bin_start(bin + 1) * GAP_UNIT_NS;
        double cost = (waiting - returns / 2) * (end - start);
        waiting -= returns;
        if ((sure -= cost) > 0)
            continue;
        hits += returns;
        held += cost;
        if (held > 0 && hits > most * held && end <= LONGEST_LEASE) {
            most = hits / held;
            best = end;
        }
    }
    return best;
}

void ucm_lease_tune(struct ucm_lease *lease, struct ucm_bonus *bonus, double bonus_hit_ratio,
                    uint64_t room)
{
    double room_ns = (double)room * (double)atomic_load(&bonus->tick_ns);
    uint64_t best_ns = (uint64_t)best_lease_ns(lease, room_ns);
    bool grants = room > 0 && best_ns > 0 && ucm_lease_hit_ratio(lease, 1) > bonus_hit_ratio;
    atomic_store(&lease->room, room);
    atomic_store(&lease->best_ns, best_ns);
    atomic_store(&lease->granted_ns, grants ? best_ns : 0);
    if (grants)
        atomic_store(&bonus->unit_ns, 0);

    if (atomic_load(&lease->uses) > ucm_bonus_memory(bonus)) {
        ucm_fade(&lease->uses, 1);
        ucm_fade(lease->hits, UCM_LEASE_SIZES);
        ucm_fade(lease->returns, UCM_GAP_BINS);
    }
}
