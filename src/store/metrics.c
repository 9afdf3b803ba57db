#include "store/metrics.h"

#include "base/util.h"

static struct ucm_metric *histogram(const char *direction, const char *quantity)
{
    char name[UCM_METRIC_TEXT_BYTES];
    snprintf(name, sizeof name, "%s_%s", direction, quantity);
    return ucm_private_metric(UCM_HISTOGRAM, name, "");
}

static struct ucm_transfer_metrics transfer_metrics(const char *direction)
{
    return (struct ucm_transfer_metrics){histogram(direction, "blocks_num"),
                                         histogram(direction, "duration"),
                                         histogram(direction, "speed")};
}

static struct ucm_metric *breaker_gauge(const struct ucm_lower *lower)
{
    return ucm_private_metric(UCM_GAUGE, "breaker_open", lower->stage.name);
}

void ucm_store_metrics_open(struct ucm_store *store)
{
    struct ucm_store_metrics *metrics = &store->metrics;
    for (size_t i = 0; i < store->lower_count; i++)
        breaker_gauge(&store->lowers[i]);
    for (size_t tier = 0; tier < ucm_tier_count(store); tier++) /* a prefetch needs no device */
        ucm_private_metric(UCM_COUNTER, "damaged_records", ucm_tier_name_at(store, tier));
    if (!store->device)
        return;
    metrics->loads = transfer_metrics("load");
    metrics->dumps = transfer_metrics("save");
    ucm_private_metric(UCM_COUNTER, "dropped_records", "");
    if (store->cache)
        metrics->cached_bytes = ucm_private_metric(UCM_COUNTER, "saved_bytes", "Cache");
    for (size_t tier = 0; tier < ucm_tier_count(store); tier++) {
        const char *name = ucm_tier_name_at(store, tier);
        metrics->loaded_bytes[tier] = ucm_private_metric(UCM_COUNTER, "loaded_bytes", name);
        ucm_private_metric(UCM_COUNTER, "saved_bytes", name);
        ucm_private_metric(UCM_COUNTER, "declined_records", name);
    }
}

void ucm_private_store_hide_transfers(ucm_store *store)
{
    struct ucm_store_metrics *metrics = &store->metrics;
    metrics->loads = metrics->dumps = (struct ucm_transfer_metrics){0};
    metrics->cached_bytes = NULL;
    for (size_t tier = 0; tier < UCM_MAX_TIERS; tier++)
        metrics->loaded_bytes[tier] = NULL;
}

static void set_breaker(struct ucm_store *store, size_t lower, bool is_down)
{
    bool *was_down = &store->metrics.is_counted_as_down[lower];
    if (is_down != *was_down)
        ucm_metric_add(breaker_gauge(&store->lowers[lower]), is_down ? 1 : -1);
    *was_down = is_down;
}

void ucm_store_metrics_close(struct ucm_store *store)
{
    for (size_t i = 0; i < store->lower_count; i++)
        set_breaker(store, i, false);
}

static void estimate_hits(struct ucm_store *store, size_t index)
{
    static const struct {
        const char *name;
        double factor;
    } sizes[UCM_LEASE_SIZES] = {{"0.5", 0.5}, {"1", 1}, {"2", 2}, {"4", 4}};
    struct ucm_tier *tier = ucm_tier_at(store, index);
    uint64_t room = tier->ops->room ? tier->ops->room(tier) : 0;
    for (size_t i = 0; i < UCM_COUNT(sizes) && room > 0; i++) {
        char labels[UCM_METRIC_TEXT_BYTES];
        snprintf(labels, sizeof labels, "%s,%s", ucm_tier_name_at(store, index), sizes[i].name);
        const struct ucm_bonus *bonus = &store->history.memory->bonuses[index];
        double by_bonus = ucm_bonus_hit_ratio(bonus, (double)room * sizes[i].factor);
        double by_lease = ucm_lease_hit_ratio(&store->history.memory->leases[index], (unsigned)i);
        ucm_update_metric(UCM_GAUGE, "estimated_hit_ratio", labels,
                          by_bonus > by_lease ? by_bonus : by_lease);
    }
}

void ucm_store_metrics_maintain(struct ucm_store *store)
{
    struct ucm_store_metrics *metrics = &store->metrics;
    for (size_t i = 0; i < store->lower_count; i++)
        set_breaker(store, i, ucm_lower_is_bypassed(&store->lowers[i]));
    struct ucm_cache_state cache;
    if (store->device && store->cache && ucm_cache_state(store->cache, &cache) == 0) {
        ucm_update_metric(UCM_GAUGE, "used_bytes", "Cache", (double)cache.used_bytes);
        ucm_update_metric(UCM_GAUGE, "budget_bytes", "Cache", (double)cache.capacity_bytes);
    }
    if (!store->history.memory || !atomic_exchange(&metrics->has_looked_up, false))
        return;
    for (size_t tier = 0; tier < ucm_tier_count(store); tier++)
        estimate_hits(store, tier);
}

void ucm_count_damaged(struct ucm_store *store, const char *tier_name)
{
    atomic_fetch_add(&store->damaged_records, 1);
    ucm_update_metric(UCM_COUNTER, "damaged_records", tier_name, 1);
}

void ucm_count_declined(const char *tier_name)
{
    ucm_update_metric(UCM_COUNTER, "declined_records", tier_name, 1);
}

void ucm_count_dropped(struct ucm_store *store)
{
    atomic_fetch_add(&store->dropped_records, 1);
    ucm_update_metric(UCM_COUNTER, "dropped_records", "", 1);
}

bool ucm_private_store_is_healthy(ucm_store *store)
{
    for (struct ucm_lower *at = store->lowers; at < store->lowers + store->lower_count; at++)
        if (ucm_lower_is_bypassed(at) || atomic_load(&at->last_lookup_failed))
            return false;
    return true;
}
