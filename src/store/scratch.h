/* Private memory for a record in transit, where there is no Cache or no room in it. */
#ifndef UCM_STORE_SCRATCH_H
#define UCM_STORE_SCRATCH_H

#include "record/buffer.h"

#include <pthread.h>

struct ucm_scratch {
    pthread_mutex_t lock;
    pthread_cond_t room;
    struct ucm_scratch_mapping *spare;
    size_t spare_bytes, transient_bytes, partial_bytes;
};

void ucm_scratch_init(struct ucm_scratch *scratch);
void ucm_scratch_destroy(struct ucm_scratch *scratch);

/* Only its dumper can finish a partial record. So beyond their limit, buffers for those fail with
 * -ENOSPC, while the others wait a moment for room and then get -EAGAIN. */
int ucm_scratch_take(struct ucm_scratch *scratch, size_t bytes, bool is_partial,
                     struct ucm_record_buffer *out);
void ucm_scratch_return(struct ucm_scratch *scratch, struct ucm_record_buffer *buffer);

#endif
