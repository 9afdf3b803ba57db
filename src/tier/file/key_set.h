/* A set of keys, each kept as 8 bytes of its digest. Zeros are an empty set. */
#ifndef UCM_TIER_FILE_KEY_SET_H
#define UCM_TIER_FILE_KEY_SET_H

#include "base/util.h"

struct ucm_key_set {
    uint64_t *slots; /* at most half are taken, by linear probing; 0 is free */
    uint32_t size, count;
};

static inline uint64_t ucm_key_fingerprint(const ucm_id *key)
{
    uint64_t fingerprint;
    memcpy(&fingerprint, key->bytes + 8, sizeof fingerprint);
    return fingerprint ? fingerprint : 1;
}

/* The fingerprint's slot, or the free one where it belongs. For a set that has memory. */
static inline uint64_t *ucm_key_set_slot(const struct ucm_key_set *set, uint64_t fingerprint)
{
    uint64_t at = fingerprint & (set->size - 1);
    while (set->slots[at] != fingerprint && set->slots[at] != 0)
        at = (at + 1) & (set->size - 1);
    return &set->slots[at];
}

static inline bool ucm_key_set_has(const struct ucm_key_set *set, const ucm_id *key)
{
    return set->count > 0 && *ucm_key_set_slot(set, ucm_key_fingerprint(key)) != 0;
}

static inline void ucm_key_set_prefetch(const struct ucm_key_set *set, const ucm_id *key)
{
    if (set->count > 0)
        __builtin_prefetch(&set->slots[ucm_key_fingerprint(key) & (set->size - 1)]);
}

/* Without memory, the key is left out. */
void ucm_key_set_add(struct ucm_key_set *set, const ucm_id *key);
void ucm_key_set_add_all(struct ucm_key_set *set, const struct ucm_key_set *others);
void ucm_key_set_remove(struct ucm_key_set *set, const ucm_id *key);
/* Frees its memory too. */
void ucm_key_set_clear(struct ucm_key_set *set);

#endif
