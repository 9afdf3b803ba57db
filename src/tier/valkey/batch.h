/* Pipelines commands to the nodes that have their keys, and follows redirections. */
#ifndef UCM_TIER_VALKEY_BATCH_H
#define UCM_TIER_VALKEY_BATCH_H

#include "tier/valkey/nodes.h"

/* Takes one round trip, however many nodes there are. A command may run twice, and one with a
 * download must be alone. A reply that is an error is no failure. After a failure, the commands
 * of other nodes still have their replies. Free them either way. */
int ucm_valkey_run(struct ucm_valkey_client *client, struct ucm_valkey_command *commands,
                   size_t count);
/* Runs one, and expects a reply of this type. */
int ucm_valkey_run_one(struct ucm_valkey_client *client, struct ucm_valkey_command *command,
                       int type);

#endif
