/* Cache answers on the caller's thread. Only what it lacks goes to the lower tiers. */
#include "base/error.h"
#include "base/sys.h"
#include "base/util.h"
#include "store/task.h"

#include <stdlib.h>

#define MAX_REFS UCM_MAX_PARTS /* in one call of a tier */
#define MAX_REFS_BELOW 64      /* so that a slow tier's call ends within the deadline */
#define MAX_QUEUED_TOUCHES 262144

struct search {
    struct ucm_task *task;
    size_t lower_count; /* the lower tiers that it may ask */
    struct touches *touches;
};

/* Hits, whose ranks the lower tiers learn in the background. */
struct touches {
    struct ucm_job job;
    struct ucm_store *store;
    size_t count;
    struct ucm_record_ref refs[];
};

static void run_touches(struct ucm_job *job)
{
    struct touches *touches = UCM_CONTAINER(job, struct touches, job);
    struct ucm_store *store = touches->store;
    for (const struct ucm_record_ref *ref = touches->refs; ref < touches->refs + touches->count;
         ref++) {
        bool missing = false;
        for (size_t i = 0; i < store->lower_count; i++)
            missing |= ucm_lower_touch(&store->lowers[i], ref) == -ENOENT;
        /* In use, but evicted below or never written: while Cache has it, no engine dumps it. */
        if (missing)
            ucm_write_down_again(store, &ref->key);
    }
    atomic_fetch_sub(&store->touches_queued, touches->count);
    free(touches);
}

static void post_touches(struct touches *touches)
{
    if (!touches || touches->count == 0) {
        free(touches);
        return;
    }
    atomic_fetch_add(&touches->store->touches_queued, touches->count);
    ucm_workers_post(touches->store->crews[UCM_CREW_WRITE], UCM_LANE_NORMAL, &touches->job);
}

/* NULL costs only the order of eviction. */
static struct touches *make_touches(struct ucm_task *task)
{
    struct ucm_store *store = task->store;
    if (store->lower_count == 0 || atomic_load(&store->touches_queued) > MAX_QUEUED_TOUCHES)
        return NULL;
    size_t most = task->span_count * task->layout->part_count;
    struct touches *touches =
        UCM_SYS_POINTER(malloc, sizeof *touches + most * sizeof *touches->refs);
    if (touches)
        *touches = (struct touches){.job.run = run_touches, .store = store};
    return touches;
}

/* For each of `records`, gives the lowest tier that is needed to have all its parts, or -ENOENT. */
static void probe(const struct search *search, const struct ucm_record_ref *refs, size_t records,
                  int *tiers)
{
    struct ucm_store *store = search->task->store;
    size_t parts = search->task->layout->part_count, left = records;
    bool found[MAX_REFS] = {0};
    for (size_t record = 0; record < records; record++)
        tiers[record] = -ENOENT;
    for (int tier = 0; tier < ucm_tier_index(store, search->lower_count) && left > 0; tier++) {
        if (tier == 0 && store->cache)
            store->cache->ops->lookup(store->cache, refs, records * parts, found);
        else
            ucm_lower_lookup(&store->lowers[tier - ucm_tier_index(store, 0)], refs, records * parts,
                             found);
        for (size_t record = 0; record < records; record++) {
            if (tiers[record] < 0 && !memchr(found + record * parts, false, parts)) {
                tiers[record] = tier;
                left--;
            }
        }
    }
}

static void report_hit(const struct search *search, const struct ucm_span *span,
                       const struct ucm_record_ref *refs, uint32_t blocks, int tier)
{
    ucm_task_report(search->task, span->first, blocks, tier);
    struct touches *touches = search->touches;
    for (uint32_t part = 0; touches && part < search->task->layout->part_count; part++)
        touches->refs[touches->count++] = refs[part];
}

/* A request that ended within this span left a short record. Finds the longest. */
static void find_short_record(const struct search *search, const struct ucm_span *span)
{
    const struct ucm_task *task = search->task;
    int tier = -ENOENT;
    for (uint32_t blocks = span->count - 1; blocks > 0 && tier < 0; blocks--) {
        struct ucm_record_ref refs[UCM_MAX_PARTS];
        for (uint32_t part = 0; part < task->layout->part_count; part++) {
            refs[part] = span->refs[part];
            ucm_record_key(&task->batch.ids[span->first + blocks - 1], &task->layout->parts[part],
                           span->skipped + blocks, &refs[part].key);
        }
        probe(search, refs, 1, &tier);
        if (tier >= 0)
            report_hit(search, span, refs, blocks, tier);
    }
}

/* Goes through the spans from `next` on. Without `final`, stops at the first that is missing and
 * returns its index. The window doubles, so that an early miss asks little and a long hit takes few
 * round trips. */
static size_t search_spans(const struct search *search, size_t next, bool final)
{
    struct ucm_task *task = search->task;
    size_t widest =
        ucm_max((search->lower_count ? MAX_REFS_BELOW : MAX_REFS) / task->layout->part_count, 1);
    for (size_t window = 1; next < task->span_count && ucm_task_check(task) == 0; window *= 2) {
        window = ucm_min(ucm_min(window, widest), task->span_count - next);
        int tiers[MAX_REFS];
        probe(search, task->spans[next].refs, window, tiers);
        for (size_t i = 0; i < window; i++, next++) {
            const struct ucm_span *span = &task->spans[next];
            if (tiers[i] >= 0) {
                report_hit(search, span, span->refs, span->count, tiers[i]);
                continue;
            }
            if (!final)
                return next;
            find_short_record(search, span);
            if (task->kind == UCM_TASK_LOOKUP_PREFIX)
                return task->span_count;
        }
    }
    return task->span_count;
}

static size_t search_and_touch(struct ucm_task *task, size_t next, size_t lower_count, bool final)
{
    struct search search = {task, lower_count, make_touches(task)};
    next = search_spans(&search, next, final);
    post_touches(search.touches);
    return next;
}

static void run_on_reader(struct ucm_job *job)
{
    struct ucm_span *span = UCM_CONTAINER(job, struct ucm_span, job);
    struct ucm_task *task = span->task;
    search_and_touch(task, (size_t)(span - task->spans), task->store->lower_count, true);
    ucm_task_end_job(task);
}

static bool can_ask_below(struct ucm_store *store)
{
    for (size_t i = 0; i < store->lower_count; i++)
        if (store->lowers[i].tier->kind != UCM_TIER_EMPTY && ucm_lower_is_up(&store->lowers[i]))
            return true;
    return false;
}

static int start_lookup(ucm_store *store, enum ucm_task_kind kind, const struct ucm_batch *batch,
                        ucm_task **out)
{
    int rc = ucm_task_create(store, kind, batch, out);
    if (rc < 0)
        return rc;
    struct ucm_task *task = *out;
    size_t next = search_and_touch(task, 0, 0, !can_ask_below(store));
    if (next == task->span_count) {
        ucm_task_end_job(task);
    } else {
        task->spans[next].job.run = run_on_reader;
        ucm_workers_post(store->crews[UCM_CREW_READ], UCM_LANE_URGENT, &task->spans[next].job);
    }
    return 0;
}

int ucm_lookup(ucm_store *store, const struct ucm_batch *batch, ucm_task **task)
{
    return start_lookup(store, UCM_TASK_LOOKUP, batch, task);
}

int ucm_lookup_prefix(ucm_store *store, const struct ucm_batch *batch, ucm_task **task)
{
    return start_lookup(store, UCM_TASK_LOOKUP_PREFIX, batch, task);
}
