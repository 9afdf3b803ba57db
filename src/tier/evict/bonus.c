#include "tier/evict/bonus.h"

#include "base/clock.h"
#include "base/util.h"

#define SHORTEST_PERIOD 1024
#define LONGEST_PERIOD (1 << 20)
#define MEMORY_IN_PERIODS 128
#define MIN_GAIN 1.005                   /* for which a larger bonus is taken */
#define LARGEST_UNIT (7200 * UCM_SECOND) /* a file that is a day ahead ranks lowest */

/* In tenths of the unit: log2 of the uses that are usual at each level. */
static const int64_t steps[UCM_LEVELS] = {0, 10, 18, 27, 36, 46};

int64_t ucm_bonus_add(const struct ucm_bonus *bonus, int64_t rank, unsigned level)
{
    int64_t more = (int64_t)ucm_min(atomic_load(&bonus->unit_ns), LARGEST_UNIT) / 10 * steps[level];
    return rank > INT64_MAX - more ? INT64_MAX : rank + more;
}

/* What keeping a level's records up to the start of each bin would have brought, and cost. */
struct model {
    double hits[UCM_LEVELS][UCM_GAP_BINS + 1];
    double held[UCM_LEVELS][UCM_GAP_BINS + 1]; /* records times ticks */
    double uses;
};

static void build_model(const struct ucm_bonus *bonus, struct model *model)
{
    model->uses = 0;
    for (unsigned level = 0; level < UCM_LEVELS; level++) {
        double uses = atomic_load(&bonus->uses[level]);
        double *hits = model->hits[level], *held = model->held[level];
        model->uses += uses;
        hits[0] = held[0] = 0;
        for (unsigned bin = 0; bin < UCM_GAP_BINS; bin++) {
            hits[bin + 1] = hits[bin] + atomic_load(&bonus->returns[level][bin]);
            double waiting = uses - (hits[bin] + hits[bin + 1]) / 2;
            held[bin + 1] = held[bin] + (waiting > 0 ? waiting : 0) *
                                            (ucm_gap_bin_start(bin + 1) - ucm_gap_bin_start(bin));
        }
    }
}

/* Sums all levels, if a record that was used once stays for `life` ticks (maybe below 0). */
static double sum_at(double (*curves)[UCM_GAP_BINS + 1], double life, double unit)
{
    double sum = 0;
    for (unsigned level = 0; level < UCM_LEVELS; level++) {
        double age = life + unit / 10 * (double)steps[level];
        if (age <= 0)
            continue;
        unsigned bin = ucm_gap_bin(age < UINT32_MAX ? (uint32_t)age : UINT32_MAX);
        double within =
            (age - ucm_gap_bin_start(bin)) / (ucm_gap_bin_start(bin + 1) - ucm_gap_bin_start(bin));
        sum += curves[level][bin] + within * (curves[level][bin + 1] - curves[level][bin]);
    }
    return sum;
}

/* Finds the life at which the records just fill the room. */
static double expected_hits(struct model *model, double room, double unit)
{
    double too_short = -unit / 10 * (double)steps[UCM_LEVELS - 1], too_long = 64 * room;
    for (int halving = 0; halving < 14; halving++) {
        double life = (too_short + too_long) / 2;
        *(sum_at(model->held, life, unit) > room * model->uses ? &too_long : &too_short) = life;
    }
    return sum_at(model->hits, too_short, unit);
}

static double best_unit_in_ticks(struct model *model, double room)
{
    double best = 0, most = expected_hits(model, room, 0);
    for (int doubling = 0; doubling < 8; doubling++) {
        double unit = room / 8 * (1 << doubling), hits = expected_hits(model, room, unit);
        if (hits > most * MIN_GAIN) {
            most = hits;
            best = unit;
        }
    }
    return best;
}

static double hit_ratio(struct model *model, double room, double unit)
{
    double hits = expected_hits(model, room, unit);
    return hits < model->uses ? hits / model->uses : model->uses > 0;
}

double ucm_bonus_hit_ratio(const struct ucm_bonus *bonus, double room)
{
    struct model model;
    build_model(bonus, &model);
    return hit_ratio(&model, room, best_unit_in_ticks(&model, room));
}

void ucm_fade(_Atomic uint32_t *counts, size_t count)
{
    for (_Atomic uint32_t *each = counts; each < counts + count; each++)
        atomic_store_explicit(each, (uint32_t)((uint64_t)atomic_load(each) * 3 / 4),
                              memory_order_relaxed);
}

static uint64_t period_for(uint64_t ticks)
{
    return ucm_min(ucm_max(ticks, SHORTEST_PERIOD), LONGEST_PERIOD);
}

uint64_t ucm_bonus_memory(const struct ucm_bonus *bonus)
{
    return MEMORY_IN_PERIODS * period_for(atomic_load(&bonus->period));
}

bool ucm_bonus_is_due(struct ucm_bonus *bonus, uint32_t tick)
{
    return tick - atomic_load(&bonus->tuned_tick) >= period_for(atomic_load(&bonus->period));
}

/* It rises only slowly, since a pause says nothing of the pace after it. */
static uint64_t measure_tick(struct ucm_bonus *bonus, uint32_t ticks, uint64_t now_ns)
{
    uint64_t since = atomic_exchange(&bonus->tuned_at_ns, now_ns);
    uint64_t known = ucm_min(atomic_load(&bonus->tick_ns), LARGEST_UNIT);
    if (since == 0 || since > now_ns || ticks == 0)
        return known;
    uint64_t latest = (now_ns - since) / ticks;
    known = known ? (3 * known + ucm_min(latest, 4 * known) + 3) / 4 : latest;
    atomic_store(&bonus->tick_ns, known);
    return known;
}

double ucm_bonus_tune(struct ucm_bonus *bonus, uint32_t tick, int64_t now_ns, uint64_t room)
{
    uint32_t ticks = tick - atomic_exchange(&bonus->tuned_tick, tick);
    uint64_t tick_ns = measure_tick(bonus, ticks, (uint64_t)now_ns);
    atomic_store(&bonus->period, (uint32_t)period_for(room / 4));

    struct model model;
    build_model(bonus, &model);
    double unit = room ? best_unit_in_ticks(&model, (double)room) : 0;
    double unit_ns = unit * (double)tick_ns;
    atomic_store(&bonus->unit_ns, unit_ns < LARGEST_UNIT ? (uint64_t)unit_ns : LARGEST_UNIT);

    if (model.uses > (double)ucm_bonus_memory(bonus)) {
        ucm_fade(bonus->uses, UCM_LEVELS);
        for (unsigned level = 0; level < UCM_LEVELS; level++)
            ucm_fade(bonus->returns[level], UCM_GAP_BINS);
    }
    return room ? hit_ratio(&model, (double)room, unit) : 0;
}
