#include "store/ops/unpacker.h"

#include "base/sys.h"

#include <stdlib.h>

size_t ucm_most_stored_bytes(const struct ucm_span *span)
{
    struct ucm_shape shape = ucm_span_shape(span);
    if (span->task->store->keyring.count == 0)
        return shape.bytes;
    return shape.header_bytes +
           ucm_round_up(ucm_encrypted_bytes(shape.bytes - shape.header_bytes), UCM_IO_ALIGNMENT);
}

int ucm_unpacker_open(struct ucm_unpacker *unpacker, const struct ucm_span *span, size_t step_bytes)
{
    /* Beside a step: the start of a tile, and of a chunk, which must not straddle the ring's end.
     */
    size_t kept = step_bytes + UCM_MAX_STORED_TILE_BYTES;
    if (span->task->store->keyring.count > 0)
        kept = ucm_round_up(kept + UCM_CHUNK_BYTES, UCM_CHUNK_BYTES);
    return ucm_read_ring_open_now(span, ucm_most_stored_bytes(span), kept, &unpacker->ring);
}

static int list_chunks(struct ucm_unpacker *unpacker, size_t header_bytes)
{
    uint64_t first = (unpacker->first_byte - header_bytes) / UCM_CHUNK_DATA_BYTES;
    uint64_t end = ucm_divide_up(unpacker->end_byte - header_bytes, UCM_CHUNK_DATA_BYTES);
    unpacker->chunks = UCM_SYS_POINTER(calloc, end + 1, sizeof *unpacker->chunks);
    if (!unpacker->chunks)
        return -ENOMEM;
    struct ucm_runs_cursor cursor = {unpacker->ring.record.runs, header_bytes};
    for (uint64_t chunk = 0; chunk < end; chunk++) {
        unpacker->chunks[chunk] = ucm_runs_next(&cursor, UCM_CHUNK_DATA_BYTES);
        cursor.offset += UCM_TAG_BYTES;
    }
    unpacker->decoder.stored =
        (struct ucm_runs_cursor){unpacker->chunks, unpacker->first_byte - header_bytes};
    unpacker->next_chunk = first;
    unpacker->first_byte = header_bytes + first * UCM_CHUNK_BYTES;
    unpacker->end_byte = header_bytes + ucm_min(end * UCM_CHUNK_BYTES,
                                                ucm_encrypted_bytes(unpacker->cipher.data_bytes));
    return 0;
}

int ucm_unpacker_begin(struct ucm_unpacker *unpacker, const struct ucm_header *header,
                       uint32_t first_shard, uint32_t end_shard,
                       const struct ucm_record_buffer *raw)
{
    struct ucm_decoder *decoder = &unpacker->decoder;
    int rc = ucm_decoder_open(decoder, header, first_shard, end_shard);
    decoder->stored = (struct ucm_runs_cursor){unpacker->ring.record.runs, decoder->stored_at};
    decoder->raw = (struct ucm_runs_cursor){raw->runs, decoder->raw_at};
    unpacker->first_byte = decoder->stored_at;
    unpacker->end_byte = ucm_stored_offset(header, end_shard);
    return rc == 0 && header->is_encrypted ? list_chunks(unpacker, header->bytes) : rc;
}

/* Returns 1, or 0 if the next chunk has not landed. */
static int decrypt_next(struct ucm_unpacker *unpacker, uint64_t landed)
{
    uint64_t chunk = unpacker->next_chunk, header_bytes = unpacker->decoder.header->bytes;
    uint64_t start = header_bytes + chunk * UCM_CHUNK_BYTES;
    if (start >= unpacker->end_byte ||
        landed < ucm_min(start + UCM_CHUNK_BYTES, unpacker->end_byte))
        return 0;
    int rc = ucm_decrypt_chunk(&unpacker->cipher, chunk, unpacker->chunks[chunk].iov_base);
    unpacker->next_chunk++;
    unpacker->decrypted_to = header_bytes + chunk * UCM_CHUNK_DATA_BYTES +
                             ucm_chunk_data_bytes(&unpacker->cipher, chunk);
    return rc < 0 ? rc : 1;
}

int ucm_unpack(struct ucm_unpacker *unpacker, uint64_t landed, size_t step_bytes)
{
    struct ucm_decoder *decoder = &unpacker->decoder;
    int rc = 1;
    for (uint64_t until = decoder->raw_at + step_bytes; rc > 0 && decoder->raw_at < until;) {
        rc = ucm_decode_tile(decoder, unpacker->chunks ? unpacker->decrypted_to : landed);
        if (rc == 0 && unpacker->chunks)
            rc = decrypt_next(unpacker, landed);
    }
    return rc > 0 ? 1 : rc;
}

void ucm_unpacker_close(struct ucm_store *store, struct ucm_unpacker *unpacker)
{
    free(unpacker->chunks);
    ucm_decoder_close(&unpacker->decoder);
    ucm_cipher_close(&unpacker->cipher);
    ucm_read_ring_close(store, &unpacker->ring);
    *unpacker = (struct ucm_unpacker){0};
}
