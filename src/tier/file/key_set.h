/* A set of keys, each kept as 8 bytes of its digest. Zeros are an empty set. */
#ifndef UCM_TIER_FILE_KEY_SET_H
#define UCM_TIER_FILE_KEY_SET_H

#include "base/util.h"

struct ucm_key_set {
    uint64_t *marks; /* at most half are taken, by linear probing; 0 is free */
    uint32_t size, count;
};

static inline uint64_t ucm_key_mark(const ucm_id *key)
{
    uint64_t mark;
    memcpy(&mark, key->bytes + 8, sizeof mark);
    return mark ? mark : 1;
}

/* The mark's place, or the free one where it belongs. For a set that has memory. */
static inline uint64_t *ucm_key_set_place(const struct ucm_key_set *set, uint64_t mark)
{
    uint64_t at = mark & (set->size - 1);
    while (set->marks[at] != mark && set->marks[at] != 0)
        at = (at + 1) & (set->size - 1);
    return &set->marks[at];
}

static inline bool ucm_key_set_has(const struct ucm_key_set *set, const ucm_id *key)
{
    return set->count > 0 && *ucm_key_set_place(set, ucm_key_mark(key)) != 0;
}

static inline void ucm_key_set_prefetch(const struct ucm_key_set *set, const ucm_id *key)
{
    if (set->count > 0)
        __builtin_prefetch(&set->marks[ucm_key_mark(key) & (set->size - 1)]);
}

/* Without memory, the key is left out. */
void ucm_key_set_add(struct ucm_key_set *set, const ucm_id *key);
void ucm_key_set_add_all(struct ucm_key_set *set, const struct ucm_key_set *others);
void ucm_key_set_remove(struct ucm_key_set *set, const ucm_id *key);
/* Frees its memory too. */
void ucm_key_set_clear(struct ucm_key_set *set);

#endif
