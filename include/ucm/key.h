/* Namespaces and block ids. Any thread may call. docs/internals/formats.md has the hashed bytes. */
#ifndef UCM_KEY_H
#define UCM_KEY_H

#include "ucm/base.h"

enum ucm_hash {
    UCM_HASH_SHA256 = 0, /* cut to 128 bits */
    UCM_HASH_MD5 = 1,    /* collides on demand: only for trusted prompts */
};

struct ucm_field {
    const char *name;
    const void *data;
    size_t bytes;
};

/* Digests all that shapes KV other than the request. The order of the fields counts. */
UCM_API int ucm_namespace(enum ucm_hash hash, const struct ucm_field *fields, size_t count,
                          ucm_id *out);

enum ucm_extra_kind {
    UCM_EXTRA_SALT = 1,
    UCM_EXTRA_ADAPTER = 2,
    UCM_EXTRA_MEDIA = 3,
    UCM_EXTRA_EMBEDDINGS = 4,
    UCM_EXTRA_TOKEN_MASK = 5,
};

/* An input other than token ids that changes KV from one token on. */
struct ucm_extra {
    uint32_t kind;
    /* 0: all of `data` enters the block that holds `token`. Otherwise `data` has a row of this
     * many bytes for each token from `token` on, and each block takes its own rows. */
    uint32_t row_bytes;
    uint64_t token; /* counted from the head of the request */
    const void *data;
    size_t bytes;
};

struct ucm_prompt {
    size_t size;
    ucm_id parent;        /* the namespace, or the id of the block before tokens[0] */
    uint64_t first_token; /* the place of tokens[0] in the request, on a block boundary */
    const uint32_t *tokens;
    size_t token_count;
    const struct ucm_extra *extras;
    size_t extra_count;
    uint32_t block_tokens;
    uint32_t lookahead; /* tokens past a block that shape its KV, as with an EAGLE drafter */
    uint32_t hash;      /* an enum ucm_hash */
};

/* Writes the id of each block whose tokens and lookahead are all there, `capacity` at most.
 * Returns how many it wrote. */
UCM_API int64_t ucm_block_ids(const struct ucm_prompt *prompt, ucm_id *ids, size_t capacity);

#endif
