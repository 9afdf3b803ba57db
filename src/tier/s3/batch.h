/* Runs requests through one session, and retries those that fail transiently. */
#ifndef UCM_TIER_S3_BATCH_H
#define UCM_TIER_S3_BATCH_H

#include "tier/s3/http.h"
#include "tier/s3/response.h"

struct ucm_s3_name {
    char text[40]; /* below ucm-v1/ */
};

struct ucm_s3_request {
    enum ucm_http_method method;
    struct ucm_s3_name name;
    const struct ucm_record *upload;
    bool only_if_absent;
    /* A GET with `receive` is for the bytes from `next` to `end`. `next` advances ahead of each
     * call, and stops short only where the object does. An error ends all the requests. */
    uint64_t next, end;
    int (*receive)(struct ucm_s3_request *request, const char *data, size_t bytes);
    void *state;
    /* A GET with `query` lists the bucket. `page` gets a body: `next` bytes, `end` at most. */
    const char *query;
    char *page;
    struct ucm_s3_response response;
};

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
