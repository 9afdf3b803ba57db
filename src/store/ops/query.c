#include "store/ops/query.h"

#include "base/util.h"
#include "store/splits.h"

#include <errno.h>

#define MAX_REFS UCM_MAX_LOOKUP_RECORDS
_Static_assert(UCM_MAX_PARTS <= MAX_REFS, "a variant must fit in one call of a tier");

struct ucm_record_ref ucm_variant_ref(const struct ucm_variant *variant, uint32_t part)
{
    const struct ucm_span *span = variant->span;
    struct ucm_record_ref ref = span->refs[0];
    struct ucm_record_name name = {span->task->batch.ids[span->first + variant->blocks - 1],
                                   variant->split->parts[part], span->skipped + variant->blocks};
    ucm_record_keys(ucm_naming_of(span->task->store, variant->split), &name, 1, &ref);
    return ref;
}

static bool are_all(const bool *found, size_t count)
{
    return found[0] && (count == 1 || !memchr(found, false, count));
}

void ucm_query_tiers(const struct ucm_search *search, const struct ucm_record_ref *refs,
                     size_t records, size_t parts, int *tiers)
{
    struct ucm_store *store = search->task->store;
    size_t left = records;
    bool found[MAX_REFS] = {0};
    for (size_t record = 0; record < records; record++)
        tiers[record] = -ENOENT;
    /* What a tier does not remember may be there all the same, so the next cannot speak for it. */
    size_t lowers = search->may_wait ? store->lower_count : ucm_min(store->lower_count, 1);
    int first = search->scope == UCM_QUERY_LOWER ? ucm_tier_index(store, 0) : 0;
    int end = ucm_tier_index(store, search->scope == UCM_QUERY_CACHE ? 0 : lowers);
    for (int tier = first; tier < end && left > 0; tier++) {
        int lower = tier - ucm_tier_index(store, 0), rc = 0;
        if (lower < 0)
            rc = store->cache->ops->lookup(store->cache, refs, records * parts, found);
        else if (search->may_wait)
            rc = ucm_lower_lookup(&store->lowers[lower], refs, records * parts, found);
        else
            ucm_lower_recall(&store->lowers[lower], refs, records * parts, found);
        if (rc < 0 && search->failure)
            *search->failure = rc;
        for (size_t record = 0; record < records; record++) {
            if (tiers[record] < 0 && are_all(found + record * parts, parts)) {
                tiers[record] = tier;
                left--;
            }
        }
    }
}

/* Asks about these parts of as many variants as fit in one call, and returns how many that is. */
static size_t query_some(const struct ucm_search *search, struct ucm_variant *variants,
                         size_t count, uint32_t first_part, uint32_t end_part)
{
    struct ucm_record_ref refs[MAX_REFS];
    struct ucm_variant *owners[MAX_REFS];
    size_t taken = 0, asked = 0;
    for (; taken < count; taken++) {
        struct ucm_variant *variant = &variants[taken];
        size_t end = variant->tier < 0 ? 0 : ucm_min(end_part, variant->split->part_count);
        if (asked + end > MAX_REFS + first_part)
            break;
        for (uint32_t part = first_part; part < end; part++, asked++) {
            refs[asked] = ucm_variant_ref(variant, part);
            owners[asked] = variant;
        }
    }
    int tiers[MAX_REFS];
    ucm_query_tiers(search, refs, asked, 1, tiers);
    for (size_t i = 0; i < asked; i++)
        if (owners[i]->tier >= 0 && (tiers[i] < 0 || tiers[i] > owners[i]->tier))
            owners[i]->tier = tiers[i];
    return taken;
}

static void query_parts(const struct ucm_search *search, struct ucm_variant *variants, size_t count,
                        uint32_t first_part, uint32_t end_part)
{
    for (size_t done = 0; done < count;)
        done += query_some(search, variants + done, count - done, first_part, end_part);
}

void ucm_query_variants(const struct ucm_search *search, struct ucm_variant *variants, size_t count)
{
    query_parts(search, variants, count, 0, UINT32_MAX);
}

struct guesses {
    size_t count;
    struct ucm_variant variants[MAX_REFS];
    struct ucm_variant *answers[MAX_REFS]; /* each takes the first of its guesses that is right */
};

/* Nearly all are wrong, and their first part shows it. */
static void try_guesses(const struct ucm_search *search, struct guesses *guesses)
{
    if (ucm_task_check(search->task) == 0) {
        query_parts(search, guesses->variants, guesses->count, 0, 1);
        query_parts(search, guesses->variants, guesses->count, 1, UINT32_MAX);
        for (size_t i = 0; i < guesses->count; i++)
            if (guesses->variants[i].tier >= 0 && guesses->answers[i]->tier < 0)
                *guesses->answers[i] = guesses->variants[i];
    }
    guesses->count = 0;
}

void ucm_find_other_variants(const struct ucm_search *search, struct ucm_variant *variants,
                             size_t count, bool allow_shorter)
{
    struct guesses guesses;
    guesses.count = 0;
    for (struct ucm_variant *variant = variants; variant < variants + count; variant++) {
        const struct ucm_layout *tried = variant->split;
        uint32_t whole = variant->span->count;
        variant->tier = -ENOENT;
        for (uint32_t blocks = whole; blocks >= (allow_shorter ? 1 : whole); blocks--) {
            for (const struct ucm_layout *split = search->task->layout; split;
                 split = ucm_next_split(search->task->store, split)) {
                if (split == tried && blocks == whole)
                    continue;
                if (guesses.count == MAX_REFS)
                    try_guesses(search, &guesses);
                guesses.variants[guesses.count] =
                    (struct ucm_variant){variant->span, split, blocks, 0};
                guesses.answers[guesses.count++] = variant;
            }
        }
    }
    if (guesses.count > 0)
        try_guesses(search, &guesses);
}
