/* Loads several of Cache's records in one copy, for a device on which each copy ends in a wait. */
#ifndef UCM_STORE_OPS_LOAD_GROUP_H
#define UCM_STORE_OPS_LOAD_GROUP_H

#include "store/task.h"

/* Takes over a new task whose spans have their jobs. Those that it cannot load go to the loaders,
 * each alone. */
void ucm_load_in_groups(struct ucm_task *task);

#endif
