/* What pools must leave of shared memory to the engine, and to each other. */
#ifndef UCM_TIER_CACHE_HEADROOM_H
#define UCM_TIER_CACHE_HEADROOM_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define UCM_POOL_PREFIX "ucm-pool-"

static inline bool ucm_is_pool_name(const char *name)
{
    return strncmp(name, UCM_POOL_PREFIX, strlen(UCM_POOL_PREFIX)) == 0;
}

/* What a new pool in a directory could have. Other pools count at their full size. */
struct ucm_available {
    uint64_t memory, space;
    uint64_t max_budget; /* the most that it may take of those */
};

struct ucm_available ucm_measure_available(const char *directory);

/* Held from measuring until the new pool's file has its size, so that the next pool counts it. Any
 * user could hold it, so this gives up after a short wait. Pass the result to the unlock. */
int ucm_lock_pool_sizing(const char *directory);
void ucm_unlock_pool_sizing(int lock);

/* Whether the path shares /dev/shm's mount, and only the engine's headroom is left there. */
bool ucm_headroom_is_reached(const char *path);
/* Whether so little of that is left that an engine might not start. */
bool ucm_headroom_is_lost(const char *path);

#endif
