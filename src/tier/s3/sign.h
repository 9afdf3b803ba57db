/* AWS Signature Version 4. libcurl has its own, but before 8.0 it lacks a header that S3 needs, and
 * its treatment of encoded paths differs from one release to the next. */
#ifndef UCM_TIER_S3_SIGN_H
#define UCM_TIER_S3_SIGN_H

#include "tier/s3/address.h"

#define UCM_S3_MAX_SIGNED_LINES 5

struct ucm_s3_signature {
    char host[800], date[32], token[UCM_S3_TOKEN_BYTES + 32], authorization[640];
};

/* Gives the header lines of a request, whose path and query are encoded, and returns their count.
 * They point into `signature`. Bodies are not signed: records have checksums of their own. */
int ucm_s3_sign(const struct ucm_s3_address *address, const struct ucm_s3_keys *keys,
                const char *method, const char *path, const char *query,
                struct ucm_s3_signature *signature, const char **lines);

#endif
