/* Lists the records in a bucket. */
#ifndef UCM_TIER_S3_LIST_H
#define UCM_TIER_S3_LIST_H

#include "tier/s3/client.h"

struct ucm_s3_object {
    ucm_id key;
    uint64_t bytes;
    int64_t written_at_ns;
};

/* Calls `visit` for each record whose key starts with this byte, until it returns an error. */
int ucm_s3_list(struct ucm_s3_client *client, uint8_t first_byte, int64_t timeout_ns,
                int (*visit)(const struct ucm_s3_object *object, void *state), void *state);

#endif
