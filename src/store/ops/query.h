/* Asks the tiers which records they hold, in as few calls as it can. */
#ifndef UCM_STORE_OPS_QUERY_H
#define UCM_STORE_OPS_QUERY_H

#include "store/task.h"

enum ucm_query_scope { UCM_QUERY_ALL, UCM_QUERY_CACHE, UCM_QUERY_LOWER };

struct ucm_search {
    struct ucm_task *task;
    bool may_wait; /* for the lower tiers */
    enum ucm_query_scope scope;
    int *failure; /* if not NULL, gets the error of a tier that could not tell */
};

/* One form in which a span's first `blocks` may be stored: a record for each part of a split. */
struct ucm_variant {
    const struct ucm_span *span;
    const struct ucm_layout *split; /* the task's layout, or one of its splits */
    uint32_t blocks;
    int tier; /* the lowest that is needed to have all its parts, or -ENOENT */
};

struct ucm_record_ref ucm_variant_ref(const struct ucm_variant *variant, uint32_t part);

/* Sets `tiers` as a variant's `tier`, for `records` that each have `parts` refs in a row. */
void ucm_query_tiers(const struct ucm_search *search, const struct ucm_record_ref *refs,
                     size_t records, size_t parts, int *tiers);
/* For variants whose tier is not negative yet. */
void ucm_query_variants(const struct ucm_search *search, struct ucm_variant *variants,
                        size_t count);

/* Replaces each variant with the longest other one of its span that is stored. On entry, `split` is
 * one that was tried already, or NULL. With `allow_shorter`, a result may cover only the start of
 * the span, as the last record of an earlier request does. */
void ucm_find_other_variants(const struct ucm_search *search, struct ucm_variant *variants,
                             size_t count, bool allow_shorter);

#endif
