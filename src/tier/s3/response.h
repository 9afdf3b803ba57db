/* What a server answered. Only its codes are kept: the text of an error can quote the request, and
 * with it the session token. */
#ifndef UCM_TIER_S3_RESPONSE_H
#define UCM_TIER_S3_RESPONSE_H

#include "tier/s3/address.h"

enum ucm_s3_status {
    UCM_S3_PARTIAL = 206,
    UCM_S3_BAD_REQUEST = 400,
    UCM_S3_FORBIDDEN = 403,
    UCM_S3_NOT_FOUND = 404,
    UCM_S3_PRECONDITION_FAILED = 412,
    UCM_S3_BAD_RANGE = 416,
    UCM_S3_NOT_IMPLEMENTED = 501,
};

struct ucm_s3_response {
    int status; /* 0 until it has come */
    char code[64], region[64], etag[96];
    uint64_t first_byte, object_bytes; /* the latter is UINT64_MAX if it does not say */
};

void ucm_s3_response_add_header(struct ucm_s3_response *response, const char *line);
void ucm_s3_response_add_error(struct ucm_s3_response *response, const char *xml);

static inline bool ucm_s3_is_success(const struct ucm_s3_response *response)
{
    return response->status / 100 == 2;
}

/* The server knows the keys and does not let them do this, as far as the response tells. */
bool ucm_s3_is_denied(const struct ucm_s3_response *response);
bool ucm_s3_is_not_implemented(const struct ucm_s3_response *response);
bool ucm_s3_is_worth_retrying(const struct ucm_s3_response *response);
/* Fails with the cause and the fix of a response that was not wanted. */
int ucm_s3_explain(const struct ucm_s3_address *address, const struct ucm_s3_response *response);

#endif
