/* Digests of tagged fields, so that no two different lists of fields hash the same bytes. */
#ifndef UCM_KEY_HASHER_H
#define UCM_KEY_HASHER_H

#include "ucm/key.h"

#include <openssl/sha.h>
#include <stdbool.h>

/* Stored keys depend on these numbers. */
enum ucm_tag {
    UCM_TAG_NAME = 1,
    UCM_TAG_VALUE = 2,
    UCM_TAG_PARENT = 3,
    UCM_TAG_TOKENS = 4,
    UCM_TAG_LOOKAHEAD = 5,
    UCM_TAG_EXTRA_PLACE = 6,
    UCM_TAG_EXTRA_DATA = 7,
    UCM_TAG_RECORD_1 = 8,
    UCM_TAG_EXACT_RECORD = 9,
    UCM_TAG_INT8_RECORD = 10,
    UCM_TAG_K6V4_RECORD = 11,
};

struct ucm_hasher {
    struct evp_md_ctx_st *md5; /* NULL for SHA-256 */
    SHA256_CTX sha256;
    bool failed;
};

int ucm_hasher_open(struct ucm_hasher *hasher, enum ucm_hash hash);
void ucm_hasher_add(struct ucm_hasher *hasher, enum ucm_tag tag, const void *data, size_t bytes);
/* Gives the digest of the fields added so far, and starts the next. */
void ucm_hasher_digest(struct ucm_hasher *hasher, ucm_id *out);
/* The digests are good only if this returns 0. */
int ucm_hasher_close(struct ucm_hasher *hasher);

#define UCM_MAX_SHORT_FIELDS 16

/* The SHA-256 digest of each field. A field has 47 bytes at most, to fit one hash block. */
void ucm_digest_short_fields(enum ucm_tag tag, const void *fields, size_t bytes, size_t count,
                             ucm_id *out);

#endif
