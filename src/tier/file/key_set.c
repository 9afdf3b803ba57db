#include "tier/file/key_set.h"

#include "base/sys.h"

#include <stdlib.h>

static bool grow(struct ucm_key_set *set)
{
    struct ucm_key_set larger = {.size = set->size ? 2 * set->size : 4};
    larger.marks = UCM_SYS_POINTER(calloc, larger.size, sizeof *larger.marks);
    if (!larger.marks)
        return false;
    for (uint32_t i = 0; i < set->size; i++)
        if (set->marks[i] != 0)
            *ucm_key_set_place(&larger, set->marks[i]) = set->marks[i];
    larger.count = set->count;
    free(set->marks);
    *set = larger;
    return true;
}

static void add_mark(struct ucm_key_set *set, uint64_t mark)
{
    if (set->count == set->size / 2 && !grow(set))
        return;
    uint64_t *place = ucm_key_set_place(set, mark);
    set->count += *place == 0;
    *place = mark;
}

void ucm_key_set_add(struct ucm_key_set *set, const ucm_id *key)
{
    add_mark(set, ucm_key_mark(key));
}

void ucm_key_set_add_all(struct ucm_key_set *set, const struct ucm_key_set *others)
{
    for (uint32_t i = 0; i < others->size; i++)
        if (others->marks[i] != 0)
            add_mark(set, others->marks[i]);
}

void ucm_key_set_remove(struct ucm_key_set *set, const ucm_id *key)
{
    if (!ucm_key_set_has(set, key))
        return;
    uint64_t *place = ucm_key_set_place(set, ucm_key_mark(key));
    *place = 0;
    set->count--;
    /* Those that follow may have passed this place on their way. */
    for (size_t at = (size_t)(place - set->marks); set->marks[at = (at + 1) & (set->size - 1)];) {
        uint64_t mark = set->marks[at];
        set->marks[at] = 0;
        *ucm_key_set_place(set, mark) = mark;
    }
}

void ucm_key_set_clear(struct ucm_key_set *set)
{
    free(set->marks);
    *set = (struct ucm_key_set){0};
}
