/* Asks a directory for many records. On a shared mount each is a round trip, so they overlap. */
#ifndef UCM_TIER_FILE_PARALLEL_LOOKUP_H
#define UCM_TIER_FILE_PARALLEL_LOOKUP_H

#include "base/thread_pool.h"
#include "tier/file/index.h"

#define UCM_LOOKUP_WIDTH 32 /* threads, the caller's included */

/* As a tier's `lookup`. Without `threads`, the caller asks for one after another. */
int ucm_look_up_files(struct ucm_index *index, struct ucm_thread_pool *threads,
                      const struct ucm_record_ref *refs, size_t count, bool *found);

#endif
