/* Cache, and what the tier below it remembers, answer on the caller's thread. From the first record
 * that they lack, a reader asks the lower tiers. */
#include "base/util.h"
#include "store/ops/query.h"
#include "store/touch_queue.h"

#include <errno.h>

#define MAX_REFS UCM_MAX_LOOKUP_RECORDS
#define FIRST_STEP_IN_MEMORY 128
#define MAX_LOCAL_REFS 64 /* so that a slow disk's call ends within the deadline */
#define REMOTE_GROWTH 16

/* The spans that are asked about at once. It grows, so that an early miss asks little and a long
 * hit takes few round trips. */
struct step {
    size_t spans, most_refs, growth;
};

static struct step first_step(const struct ucm_search *search)
{
    if (!search->may_wait)
        return (struct step){FIRST_STEP_IN_MEMORY, MAX_REFS, 2};
    const struct ucm_store *store = search->task->store;
    size_t width = 0;
    for (size_t i = 0; i < store->lower_count; i++)
        width = ucm_max(width, store->lowers[i].tier->ops->lookup_width);
    if (width == 0)
        return (struct step){1, MAX_LOCAL_REFS, 2};
    bool may_end_early = search->task->kind == UCM_TASK_LOOKUP_PREFIX;
    return (struct step){may_end_early ? ucm_divide_up(width, REMOTE_GROWTH) : width,
                         ucm_min(width, MAX_REFS), REMOTE_GROWTH};
}

static void report_variant(struct ucm_task *task, const struct ucm_variant *variant)
{
    for (uint32_t part = 0; part < variant->split->part_count; part++) {
        struct ucm_record_ref ref = ucm_variant_ref(variant, part);
        ucm_touch_queue_add(task->store, &ref, 1);
    }
    ucm_task_report(task, variant->span->first, variant->blocks, variant->tier);
}

static void report_own(struct ucm_task *task, const struct ucm_span *spans, size_t count, int tier)
{
    const struct ucm_span *last = &spans[count - 1];
    ucm_touch_queue_add(task->store, spans->refs, count * task->layout->part_count);
    ucm_task_report(task, spans->first, last->first + last->count - spans->first, tier);
}

/* Reports the spans that are stored in this split, up to the `most`th gap. Returns the gaps. */
static size_t find_gaps(const struct ucm_search *search, const struct ucm_layout *split,
                        const struct ucm_span *spans, size_t count, struct ucm_variant *gaps,
                        size_t most)
{
    struct ucm_task *task = search->task;
    size_t found = 0;
    if (split != task->layout) {
        for (size_t i = 0; i < count; i++)
            gaps[i] = (struct ucm_variant){&spans[i], split, spans[i].count, 0};
        ucm_query_variants(search, gaps, count);
        for (size_t i = 0; i < count && found < most; i++) {
            if (gaps[i].tier >= 0)
                report_variant(task, &gaps[i]);
            else
                gaps[found++] = gaps[i];
        }
        return found;
    }
    int tiers[MAX_REFS];
    ucm_query_tiers(search, spans->refs, count, split->part_count, tiers);
    for (size_t i = 0, run; i < count && found < most; i += run) {
        for (run = 1; tiers[i] >= 0 && i + run < count && tiers[i + run] == tiers[i];)
            run++;
        if (tiers[i] >= 0)
            report_own(task, &spans[i], run, tiers[i]);
        else
            gaps[found++] = (struct ucm_variant){.span = &spans[i], .split = split};
    }
    return found;
}

/* Goes through the spans from `next` on. Without `final`, stops at the first that is missing and
 * returns its index. A chain mostly goes on in the split that it was last found in. */
static size_t search_spans(const struct ucm_search *search, size_t next, bool final)
{
    struct ucm_task *task = search->task;
    const struct ucm_layout *split = task->layout;
    bool stops = !final || task->kind == UCM_TASK_LOOKUP_PREFIX;
    for (struct step step = first_step(search);
         next < task->span_count && ucm_task_check(task) == 0; step.spans *= step.growth) {
        step.spans = ucm_min(step.spans, ucm_max(step.most_refs / split->part_count, 1));
        size_t count = ucm_min(step.spans, task->span_count - next);
        struct ucm_variant gaps[MAX_REFS];
        size_t gap_count =
            find_gaps(search, split, &task->spans[next], count, gaps, stops ? 1 : count);
        ucm_find_other_variants(search, gaps, gap_count, final);
        next += count;
        for (const struct ucm_variant *gap = gaps; gap < gaps + gap_count; gap++) {
            size_t at = (size_t)(gap->span - task->spans);
            if (gap->tier >= 0)
                report_variant(task, gap);
            if (gap->tier >= 0 && gap->blocks == gap->span->count) {
                split = gap->split;
                next = stops ? at + 1 : next;
                continue;
            }
            if (!final)
                return at;
            ucm_touch_queue_defer(task->store, gap->span->refs,
                                  (stops ? task->span_count - at : 1) * task->layout->part_count);
            if (stops)
                return task->span_count;
        }
    }
    return task->span_count;
}

static void run_on_reader(struct ucm_job *job)
{
    struct ucm_span *span = UCM_CONTAINER(job, struct ucm_span, job);
    struct ucm_task *task = span->task;
    search_spans(&(struct ucm_search){.task = task, .may_wait = true}, (size_t)(span - task->spans),
                 true);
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
    size_t next = search_spans(&(struct ucm_search){.task = task}, 0, !can_ask_below(store));
    if (next == task->span_count) {
        ucm_task_end_job(task);
    } else {
        task->spans[next].job.run = run_on_reader;
        ucm_thread_pool_post(store->thread_pools[UCM_THREADS_READ], UCM_PRIORITY_URGENT,
                             &task->spans[next].job);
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
