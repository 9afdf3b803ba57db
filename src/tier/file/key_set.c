#include "tier/file/key_set.h"

#include "base/sys.h"

#include <stdlib.h>

static bool grow(struct ucm_key_set *set)
{
    struct ucm_key_set larger = {.size = set->size ? 2 * set->size : 4};
    larger.slots = UCM_SYS_POINTER(calloc, larger.size, sizeof *larger.slots);
    if (!larger.slots)
        return false;
    for (uint32_t i = 0; i < set->size; i++)
        if (set->slots[i] != 0)
            *ucm_key_set_slot(&larger, set->slots[i]) = set->slots[i];
    larger.count = set->count;
    free(set->slots);
    *set = larger;
    return true;
}

static void add_fingerprint(struct ucm_key_set *set, uint64_t fingerprint)
{
    if (set->count == set->size / 2 && !grow(set))
        return;
    uint64_t *slot = ucm_key_set_slot(set, fingerprint);
    set->count += *slot == 0;
    *slot = fingerprint;
}

void ucm_key_set_add(struct ucm_key_set *set, const ucm_id *key)
{
    add_fingerprint(set, ucm_key_fingerprint(key));
}

void ucm_key_set_add_all(struct ucm_key_set *set, const struct ucm_key_set *others)
{
    for (uint32_t i = 0; i < others->size; i++)
        if (others->slots[i] != 0)
            add_fingerprint(set, others->slots[i]);
}

void ucm_key_set_remove(struct ucm_key_set *set, const ucm_id *key)
{
    if (!ucm_key_set_has(set, key))
        return;
    uint64_t *slot = ucm_key_set_slot(set, ucm_key_fingerprint(key));
    *slot = 0;
    set->count--;
    /* Those that follow may have passed this slot on their way. */
    for (size_t at = (size_t)(slot - set->slots); set->slots[at = (at + 1) & (set->size - 1)];) {
        uint64_t fingerprint = set->slots[at];
        set->slots[at] = 0;
        *ucm_key_set_slot(set, fingerprint) = fingerprint;
    }
}

void ucm_key_set_clear(struct ucm_key_set *set)
{
    free(set->slots);
    *set = (struct ucm_key_set){0};
}
