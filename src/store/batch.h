/* The kinds of task, and the check of a caller's batch for each. */
#ifndef UCM_STORE_BATCH_H
#define UCM_STORE_BATCH_H

#include "store/store.h"

enum ucm_task_kind {
    UCM_TASK_LOOKUP,
    UCM_TASK_LOOKUP_PREFIX,
    UCM_TASK_LOAD,
    UCM_TASK_DUMP,
    UCM_TASK_PREFETCH,
    UCM_TASK_PIN,
    UCM_TASK_REMOVE,
    UCM_TASK_FLUSH,
    UCM_TASK_LOCATE,
};

static inline bool ucm_moves_bytes(enum ucm_task_kind kind)
{
    return kind == UCM_TASK_LOAD || kind == UCM_TASK_DUMP;
}

int ucm_batch_check(const struct ucm_store *store, enum ucm_task_kind kind,
                    const struct ucm_batch *batch);

#endif
