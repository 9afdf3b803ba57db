#include "base/error.h"
#include "base/sys.h"
#include "sparse/kernels.h"
#include "sparse/sparse.h"

#include <stdlib.h>

struct candidate {
    int32_t rank;
    int block, slot;
};

static int best_first(const void *left, const void *right)
{
    const struct candidate *a = left, *b = right;
    if (a->rank != b->rank)
        return a->rank > b->rank ? -1 : 1;
    return b->block - a->block;
}

/* Moves the best to the front, with `most_new` at most that are not live. */
static void take_best(struct candidate *candidates, int count, int keep, const bool *live,
                      int most_new)
{
    qsort(candidates, (size_t)count, sizeof *candidates, best_first);
    for (int i = 0, taken = 0; i < count && taken < keep; i++)
        if ((candidates[i].slot >= 0 && live[candidates[i].slot]) || most_new-- > 0)
            candidates[taken++] = candidates[i];
}

int ucm_private_sparse_assign(const float *scores, int first, int end, int keep,
                              const struct ucm_sparse_slots *slots, int *loads)
{
    size_t count = (size_t)(end - first), slot_count = (size_t)slots->count;
    struct candidate *candidates =
        UCM_SYS_POINTER(calloc, 1, count * sizeof *candidates + slot_count * sizeof(bool));
    if (!candidates)
        return UCM_OUT_OF_MEMORY();
    bool *is_taken = (bool *)(candidates + count);
    for (int block = first; block < end; block++)
        candidates[block - first] = (struct candidate){ucm_sort_key_of(scores[block]), block, -1};
    int idle = 0;
    for (int slot = 0; slot < slots->count; slot++) {
        idle += !slots->live[slot];
        if (slots->holders[slot] >= 0)
            candidates[slots->holders[slot] - first].slot = slot;
    }

    bool spares_live = slots->count > keep;
    take_best(candidates, end - first, keep, slots->live, spares_live ? idle : keep);
    if (spares_live)
        memcpy(is_taken, slots->live, slot_count);
    memset(slots->live, false, slot_count);
    for (const struct candidate *each = candidates; each < candidates + keep; each++)
        if (each->slot >= 0)
            is_taken[each->slot] = slots->live[each->slot] = true;

    int load_count = 0, slot = 0;
    for (const struct candidate *each = candidates; each < candidates + keep; each++) {
        if (each->slot >= 0)
            continue;
        while (is_taken[slot])
            slot++;
        is_taken[slot] = slots->live[slot] = true;
        slots->holders[slot] = each->block;
        loads[load_count++] = slot;
    }
    free(candidates);
    return load_count;
}
