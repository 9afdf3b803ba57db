/* Which records a tier may decline, when it is full of leased ones or short of writes. */
#ifndef UCM_STORE_ADMISSION_H
#define UCM_STORE_ADMISSION_H

#include "store/task.h"

/* As ucm_lower_write, but also returns 0 if the tier declines the record. */
int ucm_offer_lower(struct ucm_store *store, size_t index, const struct ucm_record_ref *ref,
                    const struct ucm_record_buffer *record);
/* What a dump reserves room in Cache as. One for the tiers below always passes through it, so that
 * the engine never waits for a disk. */
unsigned ucm_dump_purpose(const struct ucm_task *task);

#endif
