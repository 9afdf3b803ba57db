/* For sparse attention in UCM's own Python package. */
#ifndef UCM_STORE_OPS_OFFLOAD_H
#define UCM_STORE_OPS_OFFLOAD_H

#include "store/task.h"

/* As ucm_dump of all shards, for ids that nothing else has, but only to Cache. The records are
 * pinned from the start until the task is freed. */
UCM_API int ucm_private_offload(ucm_store *store, const struct ucm_batch *batch, ucm_task **task);

#endif
