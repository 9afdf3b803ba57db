/* Lists the records on every node. */
#ifndef UCM_TIER_VALKEY_LIST_H
#define UCM_TIER_VALKEY_LIST_H

#include "tier/valkey/nodes.h"

struct ucm_valkey_listing {
    ucm_id *keys; /* sorted, and each once */
    size_t count, room;
};

/* After a failure it has those that were found. Free `keys` either way. */
int ucm_valkey_list(struct ucm_valkey_client *client, struct ucm_valkey_listing *listing);

#endif
