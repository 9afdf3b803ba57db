/* A thread that grows the pool ahead of its use, and pins it for the device. The first touch of
 * shared memory is some twenty times slower than a copy, and so is a copy that is not pinned. */
#ifndef UCM_TIER_CACHE_GROWER_H
#define UCM_TIER_CACHE_GROWER_H

#include "base/thread_pool.h"
#include "device/device.h"
#include "tier/cache/pool.h"

struct ucm_grower {
    struct ucm_job job;
    struct ucm_thread_pool *thread;
    struct ucm_pool *pool;
    struct ucm_device *device;
    size_t grown_bytes, pinned_bytes;
    _Atomic uint64_t ready_bytes; /* mapped, and pinned unless the device has refused */
    atomic_bool closing;
};

int ucm_grower_start(struct ucm_grower *grower, struct ucm_pool *pool, struct ucm_device *device,
                     const cpu_set_t *cores);
/* Also for one that is all zeros. Afterwards the pool may be unmapped. */
void ucm_grower_stop(struct ucm_grower *grower);

#endif
