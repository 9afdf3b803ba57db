/* Where the objects are. No message repeats an address that is malformed: it may hold a secret. */
#ifndef UCM_TIER_S3_ADDRESS_H
#define UCM_TIER_S3_ADDRESS_H

#include "config/config.h"
#include "tier/s3/profile.h"

#define UCM_S3_MAX_PREFIX_BYTES 960 /* S3 allows a whole name 1,024 */
#define UCM_S3_PATH_BYTES 3200
#define UCM_S3_QUERY_BYTES 10240

/* An object's URL is scheme://host, `path` and its name. */
struct ucm_s3_address {
    const char *scheme;
    char server[512], host[768]; /* with the port; the host may also have the bucket */
    char path[UCM_S3_PATH_BYTES];
    size_t bucket_path_bytes; /* those of `path` that lead to the bucket itself */
    char bucket[256], prefix[UCM_S3_MAX_PREFIX_BYTES + 1], region[64];
    bool is_loopback;
};

/* Settings override the profile. */
int ucm_s3_address_parse(const struct ucm_s3_config *config, const struct ucm_s3_profile *profile,
                         struct ucm_s3_address *address);
int ucm_s3_identify(const struct ucm_s3_address *address, bool read_only, ucm_id *identity);
/* For the records whose keys start with this byte, in the form that is signed. `token` continues a
 * listing unless it is empty, and has 2,048 bytes at most. */
void ucm_s3_list_query(const struct ucm_s3_address *address, uint8_t first_byte, const char *token,
                       char query[UCM_S3_QUERY_BYTES]);

#endif
