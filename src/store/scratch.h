/* Private memory for a record in transit, where there is no Cache or no room in it. It is one
 * arena, because pinning and unpinning a buffer for each record would stall a GPU. */
#ifndef UCM_STORE_SCRATCH_H
#define UCM_STORE_SCRATCH_H

#include "base/util.h"
#include "device/device.h"
#include "record/buffer.h"

#include <pthread.h>

#define UCM_SCRATCH_UNIT_BYTES (128 * UCM_KIB)
#define UCM_SCRATCH_UNITS 512

struct ucm_scratch {
    pthread_mutex_t lock;
    pthread_cond_t room;
    uint8_t *arena;
    struct ucm_device *pinned_for; /* may be NULL */
    bool is_taken[UCM_SCRATCH_UNITS];
    size_t partial_bytes;
};

void ucm_scratch_init(struct ucm_scratch *scratch);
/* Before its first use. If the device refuses, its copies are only slower. */
void ucm_scratch_pin(struct ucm_scratch *scratch, struct ucm_device *device);
void ucm_scratch_destroy(struct ucm_scratch *scratch);

/* Only its dumper can finish a partial record. So those come from the heap, and fail with -ENOSPC
 * beyond their limit, while the others wait a moment for room and then get -EAGAIN. */
int ucm_scratch_take(struct ucm_scratch *scratch, size_t bytes, bool is_partial,
                     struct ucm_record_buffer *out);
/* From the heap, unless it is small and the arena has room. */
int ucm_scratch_take_now(struct ucm_scratch *scratch, size_t bytes, struct ucm_record_buffer *out);
void ucm_scratch_return(struct ucm_scratch *scratch, struct ucm_record_buffer *buffer);

#endif
