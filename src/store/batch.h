/* The kinds of task, and the check of a caller's batch for each. */
#ifndef UCM_STORE_BATCH_H
#define UCM_STORE_BATCH_H

#include "base/arguments.h"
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

static inline bool ucm_batch_is_readable(const struct ucm_batch *given)
{
    return UCM_VALID_PTR(given) && given->size >= offsetof(struct ucm_batch, tenant);
}

/* Checks a caller's batch, and copies it with zeros for the fields that its size leaves out. */
int ucm_batch_read(const struct ucm_store *store, enum ucm_task_kind kind,
                   const struct ucm_batch *given, struct ucm_batch *out);

#endif
