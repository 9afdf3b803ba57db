/* Signed requests to one bucket: many at once, on kept connections, and retried. */
#ifndef UCM_TIER_S3_CLIENT_H
#define UCM_TIER_S3_CLIENT_H

#include "tier/s3/batch.h"

/* Requests at once: for a read or a short lookup, and for a long lookup. */
#define UCM_S3_FEW_LANES 8
#define UCM_S3_MANY_LANES UCM_HTTP_MAX_LANES

struct ucm_s3_client;

/* Asks nothing of the server. */
int ucm_s3_client_open(const struct ucm_config *config, struct ucm_s3_client **out);
const struct ucm_s3_address *ucm_s3_client_address(const struct ucm_s3_client *client);
/* Returns 0 once each request has a response that another try would not change. */
int ucm_s3_client_run(struct ucm_s3_client *client, struct ucm_s3_request *requests, size_t count,
                      int64_t deadline);
void ucm_s3_client_close(struct ucm_s3_client *client);

#endif
