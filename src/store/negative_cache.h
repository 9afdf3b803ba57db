/* Recent failures of a lower tier's records. The handle that reads a record is seldom the one that
 * looks it up, so the entries are in Cache's pool, or without Cache are shared by the process. A
 * newer entry may push out an older one, which costs one more failed load. */
#ifndef UCM_STORE_NEGATIVE_CACHE_H
#define UCM_STORE_NEGATIVE_CACHE_H

#include "tier/cache/cache.h"

enum ucm_fault {
    UCM_FAULT_NONE,
    UCM_FAULT_READ_FAILED, /* its read failed: the next write replaces it */
    UCM_FAULT_HIDDEN,      /* and it could not be removed either: lookups miss */
};

struct ucm_negative_cache {
    _Atomic uint64_t *words;
    uint32_t count;
    ucm_id tier;
};

/* `cache` may be NULL. */
struct ucm_negative_cache ucm_negative_cache_of(const struct ucm_tier *tier,
                                                struct ucm_tier *cache);

/* An entry lasts ten minutes, since another host may have repaired the record. */
enum ucm_fault ucm_negative_cache_get(const struct ucm_negative_cache *table, const ucm_id *key);
void ucm_negative_cache_put(const struct ucm_negative_cache *table, const ucm_id *key,
                            enum ucm_fault fault);

#endif
