/* A ring that a stored record is read into, and its way from there into its raw buffer: decrypted
 * in place, and then decoded. */
#ifndef UCM_STORE_OPS_UNPACKER_H
#define UCM_STORE_OPS_UNPACKER_H

#include "record/decoder.h"
#include "record/encryption.h"
#include "store/ops/read_ring.h"

/* It starts as zeros. */
struct ucm_unpacker {
    struct ucm_read_ring ring;
    struct ucm_cipher cipher; /* for its user to open, if the record is encrypted */
    struct ucm_decoder decoder;
    uint64_t first_byte, end_byte; /* in the stored record, of what it needs */
    struct iovec *chunks;          /* the ring again, without the tags */
    uint64_t next_chunk;
    uint64_t decrypted_to; /* as the decoder counts */
};

/* The most that a record of this span takes as stored. */
size_t ucm_most_stored_bytes(const struct ucm_span *span);

int ucm_unpacker_open(struct ucm_unpacker *unpacker, const struct ucm_span *span,
                      size_t step_bytes);
/* For a range of shards. The header must outlive it. */
int ucm_unpacker_begin(struct ucm_unpacker *unpacker, const struct ucm_header *header,
                       uint32_t first_shard, uint32_t end_shard,
                       const struct ucm_record_buffer *raw);
/* Adds about `step_bytes` to the raw record, from the stored bytes before `landed`. Returns 1 if
 * those may hold more, and else 0. */
int ucm_unpack(struct ucm_unpacker *unpacker, uint64_t landed, size_t step_bytes);
/* Leaves zeros. */
void ucm_unpacker_close(struct ucm_store *store, struct ucm_unpacker *unpacker);

static inline bool ucm_unpacker_is_done(const struct ucm_unpacker *unpacker)
{
    return unpacker->decoder.header && ucm_decoder_is_done(&unpacker->decoder);
}

#endif
