/* Writers charge the ledger ahead of their writes. Past the budget, one of them scans the directory
 * and evicts down to 0.9 of it; past 1.1, writes wait briefly and are then dropped. */
#include "tier/budget.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/sys.h"
#include "base/util.h"
#include "base/workers.h"
#include "tier/evict.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAX_CANDIDATES 262144 /* 13 MiB; a larger excess takes more scans */
#define MAX_CREDIT (64 * UCM_MIB)
#define REMOVALS_PER_REPORT 64
#define SCAN_PERIOD (600 * UCM_SECOND)
#define DEBRIS_AGE (600 * UCM_SECOND)
#define PATIENCE (2 * UCM_SECOND)

struct ucm_budget {
    const struct ucm_directory *directory;
    _Atomic uint64_t limit;  /* as last seen in the ledger, to restore one that is lost */
    _Atomic uint64_t credit; /* charged but not yet written: most writes skip the ledger */
    _Atomic uint64_t wanted; /* by the write that last found no room */
    _Atomic int64_t last_scan;
    atomic_bool scan_posted, closing;
    struct ucm_workers *scanner;
    struct ucm_job scan;
};

struct candidate {
    ucm_id key;
    uint64_t bytes;
};

/* The lowest-ranked records seen so far. The heap has the highest of them on top. */
struct census {
    uint64_t total_bytes;
    uint32_t count;
    struct ucm_heap heap;
    uint32_t items[MAX_CANDIDATES];
    struct ucm_heap_node nodes[MAX_CANDIDATES];
    struct candidate candidates[MAX_CANDIDATES];
};

static int begin(struct ucm_budget *budget, struct ucm_ledger *ledger)
{
    int rc = ucm_ledger_begin(budget->directory, ledger);
    if (rc < 0)
        return rc;
    if (ledger->entry.budget == UCM_DERIVED) {
        ledger->entry.budget = atomic_load(&budget->limit);
        atomic_store(&budget->last_scan, 0); /* its total is lost too */
    }
    atomic_store(&budget->limit, ledger->entry.budget);
    return 0;
}

/* Adds to the ledger's total, and gives the new one if `used` is not NULL. */
static int adjust(struct ucm_budget *budget, int64_t change, uint64_t *used)
{
    struct ucm_ledger ledger;
    int rc = begin(budget, &ledger);
    if (rc < 0)
        return rc;
    int64_t total = (int64_t)ledger.entry.used + change;
    ledger.entry.used = total > 0 ? (uint64_t)total : 0;
    if (used)
        *used = ledger.entry.used;
    return ucm_ledger_commit(&ledger);
}

static void consider(struct census *census, const ucm_id *key, const struct stat *file)
{
    int64_t order = -ucm_nanoseconds(file->st_mtim);
    uint32_t item = census->count;
    if (item == MAX_CANDIDATES) {
        item = ucm_heap_first(&census->heap);
        if (census->nodes[item].order >= order)
            return;
        ucm_heap_remove(&census->heap, item);
    }
    census->candidates[item] = (struct candidate){*key, (uint64_t)file->st_size};
    ucm_heap_push(&census->heap, item, order);
}

static int count_bucket(const struct ucm_directory *directory, unsigned bucket,
                        struct census *census)
{
    struct ucm_path path;
    ucm_bucket_path(directory, bucket, &path);
    DIR *files = opendir(path.text);
    if (!files)
        return errno == ENOENT || errno == ENOTDIR ? 0 : -errno;
    for (const struct dirent *entry; (entry = readdir(files));) {
        ucm_id key;
        struct stat file;
        const char *rest = ucm_parse_record_name(entry->d_name, &key);
        bool temporary = rest && strstr(rest, UCM_TEMPORARY_SUFFIX);
        if (!rest || (*rest && !temporary) ||
            fstatat(dirfd(files), entry->d_name, &file, AT_SYMLINK_NOFOLLOW) != 0)
            continue;
        bool debris = temporary && ucm_wall_time() - ucm_nanoseconds(file.st_ctim) > DEBRIS_AGE;
        if (debris && unlinkat(dirfd(files), entry->d_name, 0) == 0)
            continue;
        census->total_bytes += (uint64_t)file.st_size;
        if (!temporary)
            consider(census, &key, &file);
    }
    closedir(files);
    return 0;
}

/* Removes candidates, lowest first, until `excess` bytes are gone. Returns the bytes removed. */
static uint64_t evict(struct ucm_budget *budget, struct census *census, uint64_t excess)
{
    /* Each removal frees the heap's last place, which makes this a heapsort. */
    uint32_t count = census->count;
    while (census->count > 0) {
        uint32_t highest = ucm_heap_first(&census->heap);
        ucm_heap_remove(&census->heap, highest);
        census->items[census->count] = highest;
    }
    uint64_t removed = 0, reported = 0;
    for (uint32_t i = 0; i < count && removed < excess && !atomic_load(&budget->closing); i++) {
        const struct candidate *victim = &census->candidates[census->items[i]];
        struct ucm_path path;
        ucm_record_path(budget->directory, &victim->key, &path);
        if (UCM_SYS(unlink, path.text) == 0)
            removed += victim->bytes;
        if ((i + 1) % REMOVALS_PER_REPORT == 0 &&
            adjust(budget, -(int64_t)(removed - reported), NULL) == 0)
            reported = removed;
    }
    adjust(budget, -(int64_t)(removed - reported), NULL);
    return removed;
}

/* True if there is still more to evict. */
static bool scan_once(struct ucm_budget *budget, struct census *census)
{
    census->total_bytes = census->count = 0;
    census->heap = (struct ucm_heap){&census->count, census->items, census->nodes};
    uint64_t used = 0;
    if (adjust(budget, 0, &used) < 0)
        return false;
    for (unsigned bucket = 0; bucket < UCM_FAN_OUT; bucket++)
        if (atomic_load(&budget->closing) || count_bucket(budget->directory, bucket, census) < 0)
            return false;
    /* What was charged during the scan stays on top, seen or not: the total errs high. */
    if (adjust(budget, (int64_t)census->total_bytes - (int64_t)used, &used) < 0)
        return false;

    uint64_t limit = atomic_load(&budget->limit), wanted = atomic_exchange(&budget->wanted, 0);
    uint64_t target = ucm_min(limit / 10 * 9, limit - ucm_min(limit, wanted));
    if (limit == 0 || used + wanted <= limit / 20 * 19 || census->total_bytes <= target)
        return false;
    return evict(budget, census, census->total_bytes - target) > 0 &&
           adjust(budget, 0, &used) == 0 && used > limit;
}

static void scan(struct ucm_job *job)
{
    struct ucm_budget *budget = UCM_CONTAINER(job, struct ucm_budget, scan);
    atomic_store(&budget->scan_posted, false);
    atomic_store(&budget->last_scan, ucm_now());
    int lease = ucm_ledger_take_lease(budget->directory);
    if (lease < 0)
        return;
    struct census *census = malloc(sizeof *census); /* its pages are touched only as it fills */
    for (bool more = census != NULL; more;)
        more = scan_once(budget, census);
    free(census);
    ucm_close_unshared(lease);
}

void ucm_budget_scan_soon(struct ucm_budget *budget)
{
    if (!atomic_exchange(&budget->scan_posted, true))
        ucm_workers_post(budget->scanner, UCM_LANE_NORMAL, &budget->scan);
}

static bool spend_credit(struct ucm_budget *budget, uint64_t bytes)
{
    uint64_t credit = atomic_load(&budget->credit);
    while (credit >= bytes)
        if (atomic_compare_exchange_weak(&budget->credit, &credit, credit - bytes))
            return true;
    return false;
}

/* -EAGAIN: no room until some is evicted. */
static int charge_ledger(struct ucm_budget *budget, uint64_t bytes)
{
    struct ucm_ledger ledger;
    int rc = begin(budget, &ledger);
    if (rc < 0)
        return rc;
    uint64_t limit = ledger.entry.budget ? ledger.entry.budget : UINT64_MAX / 2;
    uint64_t credit = ucm_min(limit / 1024, MAX_CREDIT);
    uint64_t used = ledger.entry.used + bytes + credit;
    bool fits = bytes <= limit && used <= limit + limit / 10;
    if (fits)
        ledger.entry.used = used;
    rc = ucm_ledger_commit(&ledger);
    if (rc < 0 || bytes > limit)
        return rc < 0 ? rc : -EDQUOT;

    if (fits)
        atomic_fetch_add(&budget->credit, credit);
    else
        atomic_store(&budget->wanted, bytes);
    int64_t last_scan = atomic_load(&budget->last_scan);
    if (used > limit || last_scan == 0 || ucm_now() - last_scan > SCAN_PERIOD)
        ucm_budget_scan_soon(budget);
    return fits ? 0 : -EAGAIN;
}

int ucm_budget_charge(struct ucm_budget *budget, uint64_t bytes)
{
    for (int64_t deadline = ucm_now() + PATIENCE;; ucm_sleep(2 * UCM_MILLISECOND)) {
        int rc = spend_credit(budget, bytes) ? 0 : charge_ledger(budget, bytes);
        if (rc != -EAGAIN)
            return rc;
        if (ucm_now() > deadline)
            return -EDQUOT;
    }
}

static int record_capacity(const struct ucm_directory *directory, uint64_t capacity,
                           struct ucm_ledger_entry *entry)
{
    uint64_t free_bytes;
    struct ucm_ledger ledger;
    int rc = ucm_free_space(directory->roots[0], &free_bytes);
    if (rc >= 0)
        rc = ucm_ledger_begin(directory, &ledger);
    if (rc < 0)
        return rc;
    if (capacity != UCM_DERIVED)
        ledger.entry.budget = capacity;
    else if (ledger.entry.budget == UCM_DERIVED)
        ledger.entry.budget = ucm_max(free_bytes / 2, UCM_MIB);
    *entry = ledger.entry;
    return ucm_ledger_commit(&ledger);
}

int ucm_budget_open(const struct ucm_directory *directory, uint64_t capacity,
                    const cpu_set_t *cores, struct ucm_ledger_entry *entry, struct ucm_budget **out)
{
    int rc = record_capacity(directory, capacity, entry);
    if (rc < 0)
        return UCM_FAIL(-rc,
                        "cannot write to %s (%s): set storage_backends to a directory that "
                        "this user can write",
                        directory->roots[0], ucm_describe(rc));
    struct ucm_budget *budget = calloc(1, sizeof *budget);
    if (!budget)
        return UCM_OUT_OF_MEMORY();
    budget->directory = directory;
    budget->scan.run = scan;
    atomic_store(&budget->limit, entry->budget);
    rc = ucm_workers_start("ucm-evict", 1, cores, &budget->scanner);
    if (rc < 0)
        free(budget);
    else
        *out = budget;
    return rc;
}

bool ucm_budget_close(struct ucm_budget *budget)
{
    /* A scan that is nearly done may finish, so that a short run leaves the directory in budget. */
    ucm_workers_drain(budget->scanner, ucm_now() + PATIENCE / 4);
    atomic_store(&budget->closing, true);
    if (!ucm_workers_drain(budget->scanner, ucm_now() + PATIENCE))
        return false;
    ucm_workers_free(budget->scanner);
    free(budget);
    return true;
}
