/* Records each task's uses in the history, and retunes each tier's bonus and lease. */
#ifndef UCM_STORE_USE_COUNTS_H
#define UCM_STORE_USE_COUNTS_H

#include "store/store.h"

/* Once the tiers are open. With no memory for a history, they evict by recency alone. */
void ucm_use_counts_open(struct ucm_store *store);
void ucm_use_counts_close(struct ucm_store *store);
/* For a load or dump that has no time, and whose ranks are therefore the present's. Gives it those
 * of the request that it seems to be for, if there is one. */
bool ucm_join_request(struct ucm_store *store, struct ucm_chain *chain, bool is_dump);
/* Gives the refs of a new task their levels. */
void ucm_count_uses(struct ucm_store *store, const struct ucm_chain *chain,
                    enum ucm_counting counting);

#endif
