/* Takes requests through one session, and tries again those that meet a passing fault. */
#ifndef UCM_TIER_S3_BATCH_H
#define UCM_TIER_S3_BATCH_H

#include "tier/s3/client.h"

struct ucm_s3_batch {
    const struct ucm_s3_address *address;
    struct ucm_s3_keys keys;
    struct ucm_http_session *session;
    size_t lanes;
    struct ucm_s3_request *requests;
    size_t count;
    int64_t deadline;
    int64_t timeout_ns; /* with a connection on which nothing moves */
};

/* As ucm_s3_client_run. Leaves the session idle. */
int ucm_s3_batch_run(const struct ucm_s3_batch *batch);

#endif
