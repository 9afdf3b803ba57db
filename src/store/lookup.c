/* Cache, and what the tier below it remembers, answer on the caller's thread. From the first record
 * that they lack, a reader asks the lower tiers. */
#include "base/util.h"
#include "store/task.h"
#include "store/touches.h"

#include <errno.h>

#define MAX_REFS UCM_MAX_PARTS /* in one call of a tier */
#define FIRST_WINDOW_IN_MEMORY 128
#define MAX_REFS_BELOW 64 /* so that a slow tier's call ends within the deadline */

struct search {
    struct ucm_task *task;
    bool may_wait; /* for the lower tiers */
};

static bool are_all(const bool *found, size_t count)
{
    return found[0] && (count == 1 || !memchr(found, false, count));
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
    /* What a tier does not remember may be there all the same, so the next cannot speak for it. */
    size_t lowers = search->may_wait ? store->lower_count : ucm_min(store->lower_count, 1);
    for (int tier = 0; tier < ucm_tier_index(store, lowers) && left > 0; tier++) {
        int lower = tier - ucm_tier_index(store, 0);
        if (lower < 0)
            store->cache->ops->lookup(store->cache, refs, records * parts, found);
        else if (search->may_wait)
            ucm_lower_lookup(&store->lowers[lower], refs, records * parts, found);
        else
            ucm_lower_recall(&store->lowers[lower], refs, records * parts, found);
        for (size_t record = 0; record < records; record++) {
            if (tiers[record] < 0 && are_all(found + record * parts, parts)) {
                tiers[record] = tier;
                left--;
            }
        }
    }
}

static void report_hits(struct ucm_task *task, const struct ucm_span *span,
                        const struct ucm_record_ref *refs, size_t records, size_t blocks, int tier)
{
    ucm_touches_add(task->store, refs, records * task->layout->part_count);
    ucm_task_report(task, span->first, blocks, tier);
}

/* A request that ended within this span left a short record. Finds the longest. */
static void find_short_record(const struct search *search, const struct ucm_span *span)
{
    struct ucm_task *task = search->task;
    int tier = -ENOENT;
    for (uint32_t blocks = span->count - 1; blocks > 0 && tier < 0; blocks--) {
        struct ucm_record_ref refs[UCM_MAX_PARTS];
        for (uint32_t part = 0; part < task->layout->part_count; part++) {
            refs[part] = span->refs[part];
            struct ucm_record_name name = {task->batch.ids[span->first + blocks - 1],
                                           task->layout->parts[part], span->skipped + blocks};
            ucm_record_keys(&name, 1, &refs[part]);
        }
        probe(search, refs, 1, &tier);
        if (tier >= 0)
            report_hits(task, span, refs, 1, blocks, tier);
    }
}

/* Goes through the spans from `next` on. Without `final`, stops at the first that is missing and
 * returns its index. The window doubles, so that an early miss asks little and a long hit takes few
 * round trips. */
static size_t search_spans(const struct search *search, size_t next, bool final)
{
    struct ucm_task *task = search->task;
    size_t widest =
        ucm_max((search->may_wait ? MAX_REFS_BELOW : MAX_REFS) / task->layout->part_count, 1);
    size_t window = search->may_wait ? 1 : FIRST_WINDOW_IN_MEMORY;
    for (; next < task->span_count && ucm_task_check(task) == 0; window *= 2) {
        window = ucm_min(ucm_min(window, widest), task->span_count - next);
        int tiers[MAX_REFS];
        probe(search, task->spans[next].refs, window, tiers);
        for (size_t i = 0, run; i < window; i += run, next += run) {
            const struct ucm_span *span = &task->spans[next];
            for (run = 1; tiers[i] >= 0 && i + run < window && tiers[i + run] == tiers[i];)
                run++;
            if (tiers[i] >= 0) {
                size_t blocks = span[run - 1].first + span[run - 1].count - span->first;
                report_hits(task, span, span->refs, run, blocks, tiers[i]);
                continue;
            }
            if (!final)
                return next;
            find_short_record(search, span);
            bool ends = task->kind == UCM_TASK_LOOKUP_PREFIX;
            ucm_touches_await(task->store, span->refs,
                              (ends ? task->span_count - next : 1) * task->layout->part_count);
            if (ends)
                return task->span_count;
        }
    }
    return task->span_count;
}

static void run_on_reader(struct ucm_job *job)
{
    struct ucm_span *span = UCM_CONTAINER(job, struct ucm_span, job);
    struct ucm_task *task = span->task;
    search_spans(&(struct search){task, true}, (size_t)(span - task->spans), true);
    ucm_task_end_job(task);
}

static bool can_ask_below(struct ucm_store *store)
{
    for (size_t i = 0; i < store->lower_count; i++)
        if (store->lowers[i].stage.kind != UCM_TIER_EMPTY && ucm_lower_is_up(&store->lowers[i]))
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
    size_t next = search_spans(&(struct search){task, false}, 0, !can_ask_below(store));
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
