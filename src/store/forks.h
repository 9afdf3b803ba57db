/* Finds where a chain parts from earlier ones. A record is found by its last block, so no tier can
 * tell that a prompt shares only the start of one. The history therefore remembers blocks too. */
#ifndef UCM_STORE_FORKS_H
#define UCM_STORE_FORKS_H

#include "ucm/store.h"

#include <stdbool.h>

/* How many of these ids lead up to the last one that was added before, as far as is remembered.
 * Only every `stride`th counts. With `adds`, they are then added. */
UCM_API size_t ucm_private_store_shared_blocks(ucm_store *store, const ucm_id *ids, size_t count,
                                               size_t stride, bool adds);

#endif
