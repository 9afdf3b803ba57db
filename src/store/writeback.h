/* From Cache to the tiers below. The queue is in the shared pool, not in this process, so records
 * that a killed process left dirty are finished by whoever is there next. */
#ifndef UCM_STORE_WRITEBACK_H
#define UCM_STORE_WRITEBACK_H

#include "store/task.h"

void ucm_writeback_init(struct ucm_store *store);
/* Waits while records are written back to make room. -EEXIST if Cache has the record. */
int ucm_span_reserve_in_cache(const struct ucm_span *span, unsigned purpose,
                              struct ucm_record_buffer *buffer);
/* Writes to the first `count` lower tiers. Returns how the last of them did. */
int ucm_write_lower(struct ucm_store *store, const struct ucm_record_ref *ref,
                    const struct ucm_record_buffer *record, size_t count);
/* Waits until the records that are dirty now are not. Ends early if `task` does. */
int ucm_writeback_wait(struct ucm_store *store, struct ucm_task *task, int64_t deadline);

#endif
