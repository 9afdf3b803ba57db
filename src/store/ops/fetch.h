#ifndef UCM_STORE_OPS_FETCH_H
#define UCM_STORE_OPS_FETCH_H

#include "store/task.h"

/* Reads the span's record from the first lower tier that has an intact copy, checking and passing
 * on each cell as it lands. Returns the index of that tier among the lower ones.
 *
 * A buffer from Cache gets the whole record, as does one of scratch memory if a tier above is to be
 * filled from it. Otherwise only the header and the task's shards are read. */
int ucm_fetch(const struct ucm_span *span, const struct ucm_record_buffer *buffer);

/* Checks the span's record in Cache, whose buffer is `unchecked`, and drops it if it is damaged. */
int ucm_check_adopted(const struct ucm_span *span, const struct ucm_record_buffer *buffer);

#endif
