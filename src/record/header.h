/* A record's first bytes, in every format. docs/internals/formats.md gives them byte by byte. */
#ifndef UCM_RECORD_HEADER_H
#define UCM_RECORD_HEADER_H

#include "codec/codec.h"
#include "record/buffer.h"
#include "record/keyring.h"
#include "record/layout.h"

#define UCM_HEADER_START_BYTES 64 /* which every format has */
#define UCM_TAG_BYTES 16
#define UCM_NEVER_EXPIRES INT64_MAX /* as a time of creation in Cache */

struct ucm_stored_shard {
    uint32_t cell_bytes;
    uint32_t stored_bytes; /* of all its cells */
    uint8_t codec, element;
    uint16_t heads, channels, key_channels;
};
_Static_assert(sizeof(struct ucm_stored_shard) == 16, "layout changed: raise UCM_RECORD_FORMAT");

/* What a record says of itself that its layout does not. Format 1 has only the first three. */
struct ucm_record_label {
    ucm_id key, name_space;
    uint32_t first_block;        /* its place in the chain */
    enum ucm_codec compression;  /* that its writer wants below Cache */
    struct ucm_secret_id secret; /* likewise */
    ucm_id tenant;
    int64_t created_at_ns;
};

struct ucm_header {
    uint32_t format, blocks, shard_count;
    size_t bytes;
    struct ucm_record_label label;
    struct ucm_stored_shard *shards;
    uint32_t *checksums; /* of each cell, as it is once decoded */
    bool is_encrypted;
    ucm_id salt;
    uint8_t tag[UCM_TAG_BYTES];
};

size_t ucm_header_bytes(uint32_t format, uint64_t blocks, uint64_t shards);
/* How many bytes ucm_header_read wants, by a record's first UCM_HEADER_START_BYTES. */
size_t ucm_header_claimed_bytes(const void *bytes);

/* Checks the header in the buffer's first `bytes`. -EBADMSG if it is damaged; -EMEDIUMTYPE if it is
 * of a newer format; -EMSGSIZE if it is longer. It then needs no ucm_header_free. */
int ucm_header_read(const struct ucm_record_buffer *buffer, size_t bytes, const ucm_id *key,
                    struct ucm_header *header);
/* For a raw record of the newest format. Its label and checksums are left to fill in. */
int ucm_header_make(const struct ucm_layout *layout, uint32_t blocks, struct ucm_header *header);
/* In the newest format. */
void ucm_header_write(const struct ucm_header *header, const struct ucm_record_buffer *buffer);
void ucm_header_free(struct ucm_header *header);

/* Checks nothing else, and so reads only part of it. */
bool ucm_header_has_layout(const struct ucm_record_buffer *buffer, const struct ucm_layout *layout,
                           uint32_t blocks);
/* Likewise, from a record's first UCM_IO_ALIGNMENT bytes. 0 for format 1. */
int64_t ucm_header_created_at(const void *page);

/* A time that is as far ahead counts too, or a clock that steps back would lengthen its life. */
static inline bool ucm_is_expired(int64_t created_at_ns, int64_t now, int64_t max_age_ns)
{
    return max_age_ns > 0 && (created_at_ns < now - max_age_ns || created_at_ns > now + max_age_ns);
}

/* Neither compressed nor encrypted. */
bool ucm_header_is_raw(const struct ucm_header *header);
/* Makes it describe the record once decoded. */
void ucm_header_make_raw(struct ucm_header *header);
/* Where a shard starts as stored; for the one past the last, where the padding does. */
uint64_t ucm_stored_offset(const struct ucm_header *header, uint32_t shard);

static inline struct ucm_shard_shape ucm_stored_shape(const struct ucm_stored_shard *shard)
{
    return (struct ucm_shard_shape){shard->element, shard->heads, shard->channels,
                                    shard->key_channels};
}

#endif
