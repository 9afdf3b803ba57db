/* A string for each record, and small ones beside them that are read and written whole. */
#ifndef UCM_TIER_VALKEY_RECORDS_H
#define UCM_TIER_VALKEY_RECORDS_H

#include "tier/valkey/batch.h"

/* Runs a command such as EXISTS on each record. An answer is its integer, or a negative errno.
 * Returns one of those errors, if there are any. */
int ucm_valkey_query(struct ucm_valkey_client *client, const char *verb, const ucm_id *keys,
                     size_t count, int64_t *answers);

/* As the tier's calls of these names. */
int ucm_valkey_read(struct ucm_valkey_client *client, const ucm_id *key, struct ucm_read *read);
int ucm_valkey_write(struct ucm_valkey_client *client, const ucm_id *key,
                     const struct ucm_record *record, bool replace, int64_t lifetime_ns);
int ucm_valkey_remove(struct ucm_valkey_client *client, const ucm_id *key);

/* Returns its length: 0 if it is absent. */
int ucm_valkey_get_note(struct ucm_valkey_client *client, const char *name, char *content,
                        size_t room);
/* It does not expire. */
int ucm_valkey_put_note(struct ucm_valkey_client *client, const char *name, const char *content,
                        size_t bytes);

#endif
