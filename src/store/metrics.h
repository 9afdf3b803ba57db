/* What a store adds to the process's metrics. */
#ifndef UCM_STORE_METRICS_H
#define UCM_STORE_METRICS_H

#include "store/store.h"

/* Once the tiers are open; and when maintenance has ended. */
void ucm_store_metrics_open(struct ucm_store *store);
void ucm_store_metrics_close(struct ucm_store *store);
/* Sets the gauges. Called a few times a second. */
void ucm_store_metrics_maintain(struct ucm_store *store);

void ucm_count_damaged(struct ucm_store *store, const char *tier_name);
void ucm_count_dropped(struct ucm_store *store);

/* Before its first task, for a store whose transfers are only a test. */
UCM_API void ucm_private_store_hide_transfers(ucm_store *store);

/* Why a lookup missed, for the Python package. */

/* False while a lower tier is out of service. */
UCM_API bool ucm_private_store_is_whole(ucm_store *store);

#endif
