/* Dumps with UCM_HAND_OFF. They run on the readers, which are sized for the lower tiers' round
 * trips, so that a slow last tier holds up no ordinary dump. */
#ifndef UCM_STORE_OPS_HAND_OFF_H
#define UCM_STORE_OPS_HAND_OFF_H

#include "store/task.h"

/* A span's job, for a store with a tier below Cache. */
void ucm_hand_off_run(struct ucm_job *job);

#endif
