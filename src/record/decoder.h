/* Turns a record's stored bytes into its cells as they arrive. It trusts only the header: the
 * cells' checksums tell whether what it gives is right. */
#ifndef UCM_RECORD_DECODER_H
#define UCM_RECORD_DECODER_H

#include "base/runs.h"
#include "record/header.h"

struct ucm_decoder {
    /* The caller points these at the bytes that have those offsets, and may move them. */
    struct ucm_runs_cursor stored, raw;
    uint64_t stored_at, raw_at;

    const struct ucm_header *header;
    uint32_t shard, end_shard;
    uint64_t shard_stored_at, shard_raw_at;
    uint8_t *tables;
};

/* For a range of shards. The header must outlive it. Needs ucm_decoder_close, even if it fails. */
int ucm_decoder_open(struct ucm_decoder *decoder, const struct ucm_header *header,
                     uint32_t first_shard, uint32_t end_shard);
void ucm_decoder_close(struct ucm_decoder *decoder);

/* Decodes one tile, which lies within one cell, and returns its raw length. Returns 0 if none is
 * left, or the next does not end by `stored_end`. */
int ucm_decode_tile(struct ucm_decoder *decoder, uint64_t stored_end);

static inline bool ucm_decoder_is_done(const struct ucm_decoder *decoder)
{
    return decoder->shard == decoder->end_shard;
}

#endif
