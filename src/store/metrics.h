/* What a store adds to the process's metrics. */
#ifndef UCM_STORE_METRICS_H
#define UCM_STORE_METRICS_H

#include "store/store.h"

/* Call the first once the tiers are open, and the second when maintenance has ended. */
void ucm_store_metrics_open(struct ucm_store *store);
void ucm_store_metrics_close(struct ucm_store *store);
/* Sets the gauges. Called a few times a second. */
void ucm_store_metrics_maintain(struct ucm_store *store);

void ucm_count_damaged(struct ucm_store *store, const char *tier_name);
void ucm_count_declined(const char *tier_name);
void ucm_count_dropped(struct ucm_store *store);

#endif
