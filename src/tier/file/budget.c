/* Writers charge the ledger ahead of their writes. Past the budget, one of them scans the directory
 * and evicts down to 0.9 of it; past 1.1, writes wait briefly and are then dropped. The same
 * happens near the floor of free space, and at it.
 *
 * A scan spares the records that have a lease, unless the budget forces them out. Once it has
 * spared any, a full directory declines new records until some of those leases have run out. */
#include "tier/file/budget.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "base/sys.h"
#include "base/thread_pool.h"
#include "base/util.h"
#include "tier/evict/lease.h"
#include "tier/file/credit.h"
#include "tier/file/quota.h"
#include "tier/file/server_clock.h"

#include <stdlib.h>
#include <unistd.h>

#define CREDIT_SHARE 24         /* of the budget, for all writers: with 1.1 it stays under 1.15 */
#define FIRST_CREDIT_WRITES 256 /* or a fleet that starts to write would queue for the ledger */
#define REMOVALS_PER_REPORT 64  /* for every four threads of a scan */
#define SHARED_RENEWAL_PERIOD (10 * UCM_SECOND)
#define LEAST_SCAN_SHARE 50 /* of the budget, whose leases run out before another scan */
#define SCAN_PERIOD (600 * UCM_SECOND)
#define TIMEOUT (2 * UCM_SECOND)
#define QUEUE_TIMEOUT (8 * UCM_SECOND)
#define HIGHEST_FLOOR (8 * UCM_GIB)
#define WATCH_PERIOD UCM_SECOND
#define BACKOFF_WATCH_PERIOD (60 * UCM_SECOND)

struct ucm_budget {
    const struct ucm_directory *directory;
    /* As last seen in the ledger, to restore one that is lost. */
    _Atomic uint64_t limit, used, store_tag;
    _Atomic uint32_t origin, scans;
    atomic_bool limit_is_new; /* the ledger has yet to be offered it */
    _Atomic uint64_t wanted;  /* by the write that last found no room, until it does */
    _Atomic int64_t last_scan, next_watch;
    _Atomic int64_t offered_rank, lease_ns; /* of the latest offer */
    _Atomic int64_t leased_rank;            /* as last seen in the ledger */
    struct ucm_credit credit;
    struct ucm_server_clock clock;
    struct ucm_write_budget writes;
    struct ucm_quota quota;
    atomic_bool scan_posted, must_scan, is_leaving, closing;
    struct ucm_thread_pool *scanner;
    struct ucm_job scan, watch;
    struct ucm_ledger_lock scan_lock; /* during a scan */
};

/* A budget derived from a full disk would stay after the disk has been cleared. */
static int derive_limit(const struct ucm_directory *directory, uint64_t *limit)
{
    struct ucm_space space;
    int rc = ucm_measure_space(directory->roots[0], &space);
    *limit = ucm_min(space.free_bytes / 2, UINT64_C(1) << 60);
    return rc == 0 && *limit < UCM_MIB ? -ENOSPC : rc;
}

/* The free space of the directory's fullest file system. */
struct margin {
    uint64_t free_bytes, floor;
};

static struct margin measure_margin(const struct ucm_directory *directory)
{
    struct margin least = {.free_bytes = UINT64_MAX / 4, .floor = HIGHEST_FLOOR};
    for (size_t i = 0; i < directory->root_count; i++) {
        struct ucm_space space;
        ucm_measure_space(directory->roots[i], &space);
        struct margin found = {space.free_bytes, ucm_min(space.size / 20, HIGHEST_FLOOR)};
        if (space.size > 0 && found.free_bytes + least.floor < least.free_bytes + found.floor)
            least = found;
    }
    return least;
}

/* What must go before `bytes` more are written. Eviction starts early, so that no write waits. */
static uint64_t shortfall(struct margin margin, uint64_t bytes)
{
    uint64_t needed = margin.floor + margin.floor / 4 + bytes;
    return needed - ucm_min(needed, margin.free_bytes);
}

/* A writer's setting must neither empty a directory that others fill nor lift their limit. */
static bool may_replace(const struct ucm_ledger_entry *entry, uint64_t limit)
{
    return limit == entry->budget || (entry->budget != 0 && limit > entry->budget);
}

static void describe_limit(uint64_t limit, char text[static 32])
{
    snprintf(text, 32, limit ? "%.2f GiB" : "no limit", ucm_gib(limit));
}

static void warn_of_refusal(const struct ucm_budget *budget, uint64_t recorded, uint64_t asked)
{
    char kept[32], refused[32];
    describe_limit(recorded, kept);
    describe_limit(asked, refused);
    UCM_WARN("keeping to the budget that was set for %s (%s), and not to this config's (%s): run "
             "`ucm resize` to change it for all its writers",
             budget->directory->roots[0], kept, refused);
}

static void offer_limit(const struct ucm_budget *budget, struct ucm_ledger_entry *entry)
{
    uint64_t limit = atomic_load(&budget->limit);
    uint32_t origin = atomic_load(&budget->origin);
    bool is_new = atomic_load(&budget->limit_is_new);
    if (entry->budget == UCM_DERIVED ||
        (entry->origin == UCM_ORIGIN_DEFAULT && origin != UCM_ORIGIN_DEFAULT) ||
        (is_new && (origin == UCM_ORIGIN_RESIZE || may_replace(entry, limit)))) {
        entry->budget = limit;
        entry->origin = origin;
    } else if (is_new) {
        warn_of_refusal(budget, entry->budget, limit);
    }
}

static int begin(struct ucm_budget *budget, struct ucm_ledger *ledger)
{
    int rc = ucm_ledger_begin(budget->directory, ledger);
    if (rc < 0)
        return rc;
    struct ucm_ledger_entry *entry = &ledger->entry;
    offer_limit(budget, entry);
    if (entry->budget == UCM_DERIVED &&
        (rc = derive_limit(budget->directory, &entry->budget)) < 0) {
        ucm_ledger_unlock(&ledger->lock);
        return rc;
    }
    uint64_t tag;
    memcpy(&tag, &entry->store_id, sizeof tag);
    if (atomic_exchange(&budget->store_tag, tag) != tag) { /* a new ledger, maybe of old files */
        entry->used = ucm_max(entry->used, atomic_load(&budget->used));
        atomic_store(&budget->last_scan, 0);
    }
    /* Another writer's scan puts this one's periodic scan off. */
    if (atomic_exchange(&budget->scans, ledger->credit.scans) != ledger->credit.scans &&
        atomic_load(&budget->last_scan) != 0)
        atomic_store(&budget->last_scan, ucm_now());
    return 0;
}

static int commit(struct ucm_budget *budget, struct ucm_ledger *ledger)
{
    ucm_write_budget_report(&budget->writes, &ledger->writes);
    int rc = ucm_ledger_commit(ledger);
    if (rc == 0) {
        atomic_store(&budget->leased_rank, ledger->writes.leased_rank);
        atomic_store(&budget->limit_is_new, false);
        atomic_store(&budget->limit, ledger->entry.budget);
        atomic_store(&budget->origin, ledger->entry.origin);
        atomic_store(&budget->used, ledger->entry.used);
    }
    return rc;
}

/* Takes `less` off the ledger's total. Gives the new one in `used`. */
static int adjust(struct ucm_budget *budget, uint64_t less, uint64_t *used)
{
    struct ucm_ledger ledger;
    int rc = begin(budget, &ledger);
    if (rc < 0)
        return rc;
    *used = ledger.entry.used -= ucm_min(ledger.entry.used, less);
    return commit(budget, &ledger);
}

/* Replaces `before`, the total when a scan began. What was charged during the scan stays on top,
 * seen or not. */
static int report_scan(struct ucm_budget *budget, uint64_t before, uint64_t found, uint64_t *used)
{
    struct ucm_ledger ledger;
    int rc = begin(budget, &ledger);
    if (rc < 0)
        return rc;
    *used = ledger.entry.used = ledger.entry.used - ucm_min(ledger.entry.used, before) + found;
    atomic_store(&budget->scans, ++ledger.credit.scans);
    return commit(budget, &ledger);
}

static void post_scan(struct ucm_budget *budget)
{
    if (!atomic_exchange(&budget->scan_posted, true))
        ucm_thread_pool_post(budget->scanner, UCM_PRIORITY_NORMAL, &budget->scan);
}

/* `cost` is that of a write which the disk has yet to see. */
static struct ucm_credit_limits credit_limits(struct ucm_budget *budget, struct margin margin,
                                              const struct ucm_ledger_entry *entry, uint64_t cost)
{
    uint64_t limit = entry->budget ? entry->budget : UINT64_MAX / 2, most = limit + limit / 10;
    uint64_t spare = margin.free_bytes - ucm_min(margin.free_bytes, margin.floor + cost);
    struct ucm_credit_limits limits = {
        .own = ucm_write_budget_share(&budget->writes, UCM_SECOND),
        .all = ucm_min(limit / CREDIT_SHARE, spare / 2),
        .growth = most - ucm_min(most, entry->used),
        .least = FIRST_CREDIT_WRITES * cost,
    };
    if (!budget->directory->is_shared) /* where the ledger is cheap, it may as well be exact */
        limits.own = ucm_min(limits.own / 10, ucm_min(limit / 1024, 64 * UCM_MIB));
    if (atomic_load(&budget->is_leaving))
        limits.own = 0;
    return limits;
}

/* Renews the credit, and charges for the file unless `fd` is -1. -EAGAIN: it has no room until some
 * is evicted. */
static int charge_ledger(struct ucm_budget *budget, int fd, uint64_t bytes, uint64_t cost)
{
    struct margin margin = measure_margin(budget->directory);
    int64_t offset = ucm_server_clock_offset(&budget->clock, budget->directory);
    struct ucm_ledger ledger;
    int rc = begin(budget, &ledger);
    if (rc < 0)
        return rc == -EAGAIN ? -EBUSY : rc;
    uint64_t limit = ledger.entry.budget ? ledger.entry.budget : UINT64_MAX / 2;
    uint64_t used = ledger.entry.used + cost;
    bool fits = fd >= 0 && cost <= limit && used <= limit + limit / 10 &&
                margin.floor + cost <= margin.free_bytes;
    /* With the lock: a scan that begins after the charge forgets it, and so must find the file. */
    int sized = fits ? UCM_SYS(ftruncate, fd, (off_t)bytes) : 0;
    if (fits && sized == 0) {
        ledger.entry.used = used;
        atomic_fetch_add(&budget->writes.unreported, bytes);
        /* With the lock too, or a scan that finds the file could make room for it a second time. */
        atomic_compare_exchange_strong(&budget->wanted, &(uint64_t){cost}, 0);
    }
    struct ucm_credit_limits limits = credit_limits(budget, margin, &ledger.entry, cost);
    if (fd >= 0 && !fits)
        limits.own = 0;
    uint64_t more = ucm_credit_renew(&budget->credit, &ledger, limits, ucm_wall_time() + offset);
    if ((rc = commit(budget, &ledger)) < 0)
        return rc;
    ucm_credit_add(&budget->credit, more);
    if (sized < 0 || (fd < 0 && more == 0))
        return sized;
    if (cost > limit)
        return -EDQUOT;
    if (margin.floor + cost > margin.free_bytes + ledger.entry.used)
        return -ENOSPC; /* even if all records went */

    if (fd >= 0 && !fits)
        atomic_store(&budget->wanted, cost);
    int64_t last_scan = atomic_load(&budget->last_scan);
    if ((fd >= 0 && !fits) || shortfall(margin, cost) > 0 || last_scan == 0 ||
        ucm_now() - last_scan > SCAN_PERIOD)
        ucm_budget_scan_soon(budget);
    else if (ledger.entry.used > limit)
        post_scan(budget);
    return fd < 0 || fits ? 0 : -EAGAIN;
}

static void renew_credit_if_due(struct ucm_budget *budget, int64_t age)
{
    if (ucm_credit_begin_renewal(&budget->credit, age))
        ucm_credit_end_renewal(&budget->credit, charge_ledger(budget, -1, 0, 0));
}

static bool should_continue(void *state)
{
    struct ucm_budget *budget = state;
    ucm_lockfile_renew(&budget->scan_lock.lockfile);
    return !atomic_load(&budget->closing);
}

/* Removes records, lowest first, until `excess` bytes are gone. False if none were. */
static bool evict(struct ucm_budget *budget, struct ucm_dir_scan *dir_scan, uint64_t excess,
                  uint64_t *used)
{
    uint64_t removed = 0, reported = 0;
    uint32_t most = REMOVALS_PER_REPORT * ((dir_scan->width + 3) / 4), unreported = 0;
    for (uint32_t nth = 0; nth < dir_scan->count && removed < excess && should_continue(budget);) {
        uint32_t count = 0;
        for (uint64_t planned = removed;
             planned < excess && nth + count < dir_scan->count && count < most; count++)
            planned += ucm_dir_scan_bytes(dir_scan, nth + count) + UCM_BUCKET_BYTES;
        removed += ucm_dir_scan_evict(dir_scan, nth, count);
        nth += count;
        if ((unreported += count) >= most && adjust(budget, removed - reported, used) == 0) {
            reported = removed;
            unreported = 0;
        }
    }
    return adjust(budget, removed - reported, used) == 0 && removed > 0;
}

/* Lowers `excess` to what has no lease, but not below `least`. If that spares any record, returns
 * the rank whose lease must run out before another scan is worth its cost; or else 0. */
static int64_t spare_leased(struct ucm_budget *budget, const struct ucm_dir_scan *dir_scan,
                            uint64_t least, uint64_t *excess)
{
    int64_t now = atomic_load(&budget->offered_rank), lease_ns = atomic_load(&budget->lease_ns);
    uint64_t bytes = 0;
    uint32_t nth = 0;
    for (; nth < dir_scan->count && bytes < *excess; nth++) {
        int64_t rank = ucm_dir_scan_order(dir_scan, nth);
        bool has_old_bonus = rank > dir_scan->now + UCM_CLOCK_TOLERANCE;
        if (bytes >= least && !has_old_bonus && ucm_lease_protects(lease_ns, rank, now))
            break;
        bytes += ucm_dir_scan_bytes(dir_scan, nth);
    }
    if (nth == dir_scan->count || bytes >= *excess)
        return 0;
    *excess = bytes;
    uint64_t enough = bytes + atomic_load(&budget->limit) / LEAST_SCAN_SHARE;
    while ((bytes += ucm_dir_scan_bytes(dir_scan, nth)) < enough && nth + 1 < dir_scan->count &&
           ucm_dir_scan_order(dir_scan, nth + 1) <= now)
        nth++;
    return ucm_dir_scan_order(dir_scan, nth);
}

static void record_leased_rank(struct ucm_budget *budget, int64_t rank)
{
    struct ucm_ledger ledger;
    if (rank != atomic_load(&budget->leased_rank) && begin(budget, &ledger) == 0) {
        ledger.writes.leased_rank = rank;
        commit(budget, &ledger);
    }
}

/* True if there is still more to evict. */
static bool scan_once(struct ucm_budget *budget, struct ucm_dir_scan *dir_scan)
{
    uint64_t used = 0;
    if (adjust(budget, 0, &used) < 0)
        return false;
    dir_scan->visit = budget->quota.share > 0 ? ucm_quota_visit : NULL;
    dir_scan->visitor = &budget->quota;
    ucm_quota_begin_scan(&budget->quota);
    int rc = ucm_dir_scan_run(dir_scan);
    if (rc == 0)
        ucm_quota_evict(&budget->quota, dir_scan, ucm_budget_limit(budget));
    ucm_quota_end_scan(&budget->quota);
    if (rc < 0 && rc != -ECANCELED)
        UCM_WARN_LIMITED("cannot list %s (%s): nothing is evicted there for now",
                         budget->directory->roots[0], ucm_strerror(rc));
    if (rc < 0 || report_scan(budget, used, dir_scan->total_bytes, &used) < 0)
        return false;

    uint64_t limit = atomic_load(&budget->limit), wanted = atomic_exchange(&budget->wanted, 0);
    uint64_t target = ucm_min(limit / 10 * 9, limit - ucm_min(limit, wanted));
    uint64_t total = dir_scan->total_bytes, excess = 0;
    /* With a quota, scans come often, and evicting early would leave the directory emptier. */
    uint64_t early = limit / (budget->quota.share > 0 ? 100 : 20);
    if (limit > 0 && used + wanted > limit - early)
        excess = total - ucm_min(total, target);
    uint64_t over = used + wanted - ucm_min(used + wanted, limit);
    record_leased_rank(budget, spare_leased(budget, dir_scan, over, &excess));
    if (excess > limit && atomic_load(&budget->origin) == UCM_ORIGIN_SETTING)
        UCM_WARN_LIMITED(
            "%s holds %.2f GiB, but a config has set its budget to %.2f GiB: evicting. "
            "To keep more, run `ucm resize`",
            budget->directory->roots[0], ucm_gib(total), ucm_gib(limit));
    uint64_t lacking = shortfall(measure_margin(budget->directory), wanted);
    if (lacking > 0 && dir_scan->count > 0) {
        UCM_WARN_LIMITED("the disk under %s is nearly full: evicting to keep some of it free",
                         budget->directory->roots[0]);
        excess = ucm_max(excess, lacking + total / 10);
    }
    return excess > 0 && evict(budget, dir_scan, excess, &used) &&
           ((limit > 0 && used > limit) || shortfall(measure_margin(budget->directory), 0) > 0);
}

/* -EAGAIN if another process is scanning. */
static int scan(struct ucm_budget *budget)
{
    atomic_store(&budget->last_scan, ucm_now());
    int rc = ucm_ledger_lock_scan(budget->directory, &budget->scan_lock);
    if (rc < 0) {
        ucm_quota_begin_scan(&budget->quota);
        ucm_quota_end_scan(&budget->quota);
        return rc;
    }
    struct ucm_dir_scan *dir_scan = ucm_dir_scan_open(budget->directory, should_continue, budget);
    for (bool more = dir_scan != NULL; more;)
        more = scan_once(budget, dir_scan);
    ucm_dir_scan_close(dir_scan);
    ucm_ledger_unlock(&budget->scan_lock);
    return 0;
}

/* Reads the ledger without its lock. False if it is not the one that was there. */
static bool follow_ledger(struct ucm_budget *budget, struct ucm_ledger_entry *entry,
                          struct ucm_ledger_writes *writes)
{
    uint64_t tag = atomic_load(&budget->store_tag);
    if (ucm_ledger_peek(budget->directory, entry, writes) < 0 ||
        memcmp(&entry->store_id, &tag, sizeof tag) != 0)
        return false;
    atomic_store(&budget->used, entry->used);
    return true;
}

static void run_scan(struct ucm_job *job)
{
    struct ucm_budget *budget = UCM_CONTAINER(job, struct ucm_budget, scan);
    atomic_store(&budget->scan_posted, false);
    struct ucm_ledger_entry entry;
    /* The scan that was under way when this one was posted has usually made the room. */
    if (!atomic_exchange(&budget->must_scan, false) && budget->directory->is_shared &&
        follow_ledger(budget, &entry, NULL) && entry.used <= entry.budget)
        return;
    if (scan(budget) != -EAGAIN || atomic_load(&budget->leased_rank) == 0)
        return;
    /* A writer that declines has no other way to hear of room. */
    struct ucm_ledger_writes writes;
    if (follow_ledger(budget, &entry, &writes))
        atomic_store(&budget->leased_rank, writes.leased_rank);
}

static bool has_to_report(struct ucm_budget *budget)
{
    return atomic_load(&budget->writes.unreported) > 0 || ucm_credit_is_held(&budget->credit);
}

static void run_watch(struct ucm_job *job)
{
    struct ucm_budget *budget = UCM_CONTAINER(job, struct ucm_budget, watch);
    struct ucm_ledger_entry entry;
    /* Also for the metrics of a store that writes nothing, while others do. */
    bool is_as_before =
        follow_ledger(budget, &entry, NULL) && entry.budget == atomic_load(&budget->limit);
    bool is_short = shortfall(measure_margin(budget->directory), 0) > 0;
    bool may_wait = budget->directory->is_shared && is_as_before && !is_short &&
                    !atomic_load(&budget->is_leaving);
    if (has_to_report(budget))
        renew_credit_if_due(budget, may_wait ? SHARED_RENEWAL_PERIOD : 0);
    int64_t period = WATCH_PERIOD;
    if (is_short) {
        scan(budget);
        if (shortfall(measure_margin(budget->directory), 0) > 0)
            period = BACKOFF_WATCH_PERIOD;
    }
    atomic_store(&budget->next_watch, ucm_now() + period);
}

static void watch_if_due(struct ucm_budget *budget, int64_t now)
{
    int64_t due = atomic_load(&budget->next_watch);
    if (now >= due && atomic_compare_exchange_strong(&budget->next_watch, &due, INT64_MAX))
        ucm_thread_pool_post(budget->scanner, UCM_PRIORITY_NORMAL, &budget->watch);
}

void ucm_budget_maintain(struct ucm_budget *budget)
{
    watch_if_due(budget, ucm_now());
}

void ucm_budget_scan_soon(struct ucm_budget *budget)
{
    atomic_store(&budget->must_scan, true);
    post_scan(budget);
}

uint64_t ucm_budget_limit(const struct ucm_budget *budget)
{
    uint64_t limit = atomic_load(&budget->limit);
    return limit == UCM_DERIVED ? 0 : limit;
}

uint64_t ucm_budget_used(const struct ucm_budget *budget)
{
    return atomic_load(&budget->used);
}

const struct ucm_write_budget *ucm_budget_writes(const struct ucm_budget *budget)
{
    return &budget->writes;
}

static bool is_full_of_leases(const struct ucm_budget *budget, uint64_t bytes)
{
    uint64_t limit = ucm_budget_limit(budget);
    return atomic_load(&budget->leased_rank) != 0 && limit > 0 &&
           atomic_load(&budget->used) + bytes + UCM_BUCKET_BYTES > limit;
}

/* A flood that outruns the scans would fill the directory, and others' saves would be dropped. */
static bool is_within_quota(struct ucm_budget *budget, struct ucm_offer offer)
{
    uint64_t limit = ucm_budget_limit(budget);
    if (ucm_quota_unseen_tenths(&budget->quota, offer.owner, limit) < 2)
        return true;
    ucm_thread_pool_drain(budget->scanner, ucm_now() + TIMEOUT);
    ucm_budget_note_write(budget, offer.owner, 0);
    return ucm_quota_unseen_tenths(&budget->quota, offer.owner, limit) < 2;
}

void ucm_budget_note_write(struct ucm_budget *budget, uint32_t owner, uint64_t bytes)
{
    ucm_quota_note_write(&budget->quota, owner, bytes);
    if (ucm_quota_unseen_tenths(&budget->quota, owner, ucm_budget_limit(budget)) > 0)
        ucm_budget_scan_soon(budget);
}

bool ucm_budget_admits(struct ucm_budget *budget, struct ucm_offer offer)
{
    atomic_store(&budget->offered_rank, offer.rank);
    atomic_store(&budget->lease_ns, offer.lease_ns);
    if (!ucm_write_budget_admits(&budget->writes, offer.rank, offer.chance) ||
        !is_within_quota(budget, offer))
        return false;
    if (offer.lease_ns == 0 || !is_full_of_leases(budget, offer.bytes))
        return true;
    int64_t leased_rank = atomic_load(&budget->leased_rank);
    bool has_clock_stepped_back = leased_rank > offer.rank + offer.lease_ns + UCM_CLOCK_TOLERANCE;
    if (ucm_lease_protects(offer.lease_ns, leased_rank, offer.rank) && !has_clock_stepped_back)
        return false;
    ucm_budget_scan_soon(budget);
    ucm_thread_pool_drain(budget->scanner, ucm_now() + TIMEOUT);
    return !is_full_of_leases(budget, offer.bytes);
}

/* Writers that polled a shared mount's ledger with its lock would keep the evictor from it. */
static void wait_for_room(struct ucm_budget *budget, int64_t deadline)
{
    uint64_t before = atomic_load(&budget->used);
    ucm_sleep(2 * UCM_MILLISECOND);
    int64_t until = ucm_now() + TIMEOUT / 4;
    struct ucm_ledger_entry entry;
    while (budget->directory->is_shared && ucm_now() < until && ucm_now() < deadline &&
           follow_ledger(budget, &entry, NULL) && entry.used >= before)
        ucm_sleep(10 * UCM_MILLISECOND);
}

/* Tells a queue for the lock, as when a fleet starts to write, from a holder that hangs. */
static bool has_ledger_moved(struct ucm_budget *budget, uint64_t before)
{
    struct ucm_ledger_entry entry;
    return follow_ledger(budget, &entry, NULL) && entry.used != before;
}

static int charge_or_wait(struct ucm_budget *budget, int fd, uint64_t bytes, uint64_t cost,
                          int64_t deadline)
{
    for (int64_t queue_deadline = ucm_now() + QUEUE_TIMEOUT;;) {
        uint64_t used = atomic_load(&budget->used);
        int rc = charge_ledger(budget, fd, bytes, cost);
        if (rc == -EAGAIN && ucm_now() < deadline)
            wait_for_room(budget, deadline);
        else if (rc != -EBUSY || ucm_now() >= queue_deadline || !has_ledger_moved(budget, used))
            return rc == -EAGAIN ? -EDQUOT : rc;
    }
}

int ucm_budget_charge(struct ucm_budget *budget, int fd, uint64_t bytes, bool is_bucket_new)
{
    /* A total that errs high brings the next scan forward, which only a local disk can afford. */
    uint64_t cost = bytes + (is_bucket_new || !budget->directory->is_shared ? UCM_BUCKET_BYTES : 0);
    int64_t deadline = ucm_now() + TIMEOUT;
    int rc = ucm_credit_spend(&budget->credit, cost, TIMEOUT, &deadline);
    if (rc < 0)
        return rc;
    if (rc == 0) {
        atomic_fetch_add(&budget->writes.unreported, bytes);
        rc = UCM_SYS(ftruncate, fd, (off_t)bytes);
        if (budget->directory->is_shared) /* before it runs out, while the other threads go on */
            renew_credit_if_due(budget, INT64_MAX);
        return rc;
    }
    rc = charge_or_wait(budget, fd, bytes, cost, deadline);
    ucm_credit_end_renewal(&budget->credit, rc);
    return rc;
}

int ucm_budget_record(struct ucm_budget *budget, struct ucm_ledger_entry *entry)
{
    struct ucm_ledger ledger;
    int rc = begin(budget, &ledger);
    if (rc < 0)
        return rc;
    *entry = ledger.entry;
    return commit(budget, &ledger);
}

int ucm_budget_open(const struct ucm_directory *directory, const struct ucm_disk_config *disk,
                    double quota, const cpu_set_t *cores, struct ucm_budget **out)
{
    uint64_t capacity = disk->capacity;
    struct ucm_budget *budget = UCM_SYS_POINTER(calloc, 1, sizeof *budget);
    if (!budget)
        return UCM_OUT_OF_MEMORY();
    budget->directory = directory;
    budget->writes.daily_bytes = disk->daily_writes;
    budget->scan.run = run_scan;
    budget->watch.run = run_watch;
    atomic_store(&budget->limit, capacity);
    atomic_store(&budget->origin,
                 capacity == UCM_DERIVED ? UCM_ORIGIN_DEFAULT : UCM_ORIGIN_SETTING);
    atomic_store(&budget->limit_is_new, capacity != UCM_DERIVED);
    int rc = ucm_thread_pool_start("ucm-evict", 1, cores, &budget->scanner);
    if (rc < 0) {
        free(budget);
        return rc;
    }
    ucm_credit_init(&budget->credit);
    ucm_quota_init(&budget->quota, quota);
    *out = budget;
    return 0;
}

int ucm_budget_resize(const struct ucm_directory *directory, uint64_t capacity)
{
    struct ucm_budget budget = {.directory = directory,
                                .limit = capacity,
                                .origin = UCM_ORIGIN_RESIZE,
                                .limit_is_new = true};
    struct ucm_ledger_entry entry;
    int rc = ucm_budget_record(&budget, &entry);
    while (rc == 0 && scan(&budget) == -EAGAIN)
        ucm_sleep(50 * UCM_MILLISECOND);
    return rc;
}

bool ucm_budget_close(struct ucm_budget *budget)
{
    atomic_store(&budget->is_leaving, true);
    if (has_to_report(budget))
        watch_if_due(budget, INT64_MAX - 1);
    /* A scan that is nearly done may finish, so that a short run leaves the directory in budget. */
    ucm_thread_pool_drain(budget->scanner, ucm_now() + TIMEOUT / 4);
    atomic_store(&budget->closing, true);
    if (!ucm_thread_pool_drain(budget->scanner, ucm_now() + TIMEOUT))
        return false;
    ucm_thread_pool_free(budget->scanner);
    ucm_credit_destroy(&budget->credit);
    ucm_quota_free(&budget->quota);
    free(budget);
    return true;
}
