#include "record/audit.h"

#include "base/kernels.h"
#include "base/sys.h"
#include "record/decoder.h"
#include "record/encryption.h"
#include "record/record.h"

#include <stdlib.h>
#include <unistd.h>

#define STEP_BYTES (256 * UCM_KIB) /* checksummed while it is in the CPU's cache */

struct check {
    struct ucm_record_source *source;
    struct ucm_decoder decoder;
    struct ucm_cipher cipher;
    uint64_t next_chunk;
    uint64_t read_to; /* as the decoder counts */
    struct iovec stored_run, tile_run;
    uint8_t stored[STEP_BYTES], tile[UCM_TILE_BYTES];
};

static int read_chunk(struct check *check, uint8_t *to)
{
    uint64_t chunk = check->next_chunk++;
    if (chunk * UCM_CHUNK_DATA_BYTES >= check->cipher.data_bytes)
        return -EBADMSG;
    size_t bytes = ucm_chunk_data_bytes(&check->cipher, chunk);
    check->read_to += bytes;
    int rc = check->source->read(check->source, to, bytes + UCM_TAG_BYTES,
                                 check->decoder.header->bytes + chunk * UCM_CHUNK_BYTES);
    return rc < 0 ? rc : ucm_decrypt_chunk(&check->cipher, chunk, to);
}

/* Keeps the start of a tile that the last read cut off. */
static int read_more(struct check *check)
{
    struct ucm_decoder *decoder = &check->decoder;
    size_t kept = check->read_to - decoder->stored_at;
    memmove(check->stored, check->stored + decoder->stored.offset, kept);
    decoder->stored.offset = 0;
    if (decoder->header->is_encrypted)
        return read_chunk(check, check->stored + kept);
    size_t bytes = ucm_min(STEP_BYTES - kept, check->source->bytes - check->read_to);
    if (bytes == 0)
        return -EBADMSG;
    check->read_to += bytes;
    return check->source->read(check->source, check->stored + kept, bytes, check->read_to - bytes);
}

static int check_cell(struct check *check, const struct ucm_header *header, size_t cell)
{
    uint32_t checksum = ucm_cell_seed(&header->label.key, cell);
    for (size_t left = header->shards[cell / header->blocks].cell_bytes; left > 0;) {
        check->decoder.raw = (struct ucm_runs_cursor){&check->tile_run, 0};
        int bytes = ucm_decode_tile(&check->decoder, check->read_to);
        int rc = bytes == 0 ? read_more(check) : bytes;
        if (rc < 0)
            return rc;
        checksum = ucm_crc32c(checksum, check->tile, (size_t)bytes);
        left -= (size_t)bytes;
    }
    return checksum == header->checksums[cell] ? 0 : -EBADMSG;
}

static int check_cells(struct ucm_record_source *source, const struct ucm_keyring *keyring,
                       struct ucm_header *header)
{
    struct check *check = UCM_SYS_POINTER(malloc, sizeof *check);
    if (!check)
        return -ENOMEM;
    check->source = source;
    check->cipher = (struct ucm_cipher){0};
    check->next_chunk = 0;
    check->read_to = header->bytes;
    check->stored_run = (struct iovec){check->stored, sizeof check->stored};
    check->tile_run = (struct iovec){check->tile, sizeof check->tile};
    int rc = ucm_decoder_open(&check->decoder, header, 0, header->shard_count);
    if (rc == 0 && header->is_encrypted)
        rc = ucm_cipher_open(&check->cipher, keyring, header);
    check->decoder.stored = (struct ucm_runs_cursor){&check->stored_run, 0};
    for (size_t cell = 0; cell < (size_t)header->shard_count * header->blocks && rc == 0; cell++)
        rc = check_cell(check, header, cell);
    ucm_cipher_close(&check->cipher);
    ucm_decoder_close(&check->decoder);
    free(check);
    return rc;
}

static int read_header(struct ucm_record_source *source, struct ucm_header *header)
{
    uint8_t start[UCM_HEADER_START_BYTES];
    int rc = source->bytes < sizeof start ? -EBADMSG : source->read(source, start, sizeof start, 0);
    if (rc < 0)
        return rc;
    size_t bytes = ucm_min(ucm_header_claimed_bytes(start), source->bytes);
    struct iovec runs[] = {{start, sizeof start},
                           {UCM_SYS_POINTER(malloc, bytes), bytes - sizeof start}};
    rc = runs[1].iov_base ? source->read(source, runs[1].iov_base, runs[1].iov_len, sizeof start)
                          : -ENOMEM;
    if (rc == 0)
        rc =
            ucm_header_read(&(struct ucm_record_buffer){.runs = runs}, bytes, &source->key, header);
    free(runs[1].iov_base);
    return rc == -EMSGSIZE ? -EBADMSG : rc;
}

int ucm_record_audit(struct ucm_record_source *source, bool cells,
                     const struct ucm_keyring *keyring, struct ucm_record_info *info)
{
    *info = (struct ucm_record_info){0};
    struct ucm_header header = {0};
    int rc = read_header(source, &header);
    if (rc < 0)
        return rc;
    *info = (struct ucm_record_info){true, header.format, header.blocks, header.label};
    if (ucm_record_length(&header) != source->bytes)
        rc = -EBADMSG;
    else if (cells)
        rc = check_cells(source, keyring, &header);
    ucm_header_free(&header);
    return rc;
}

int ucm_read_exactly(int fd, void *to, size_t bytes, uint64_t offset)
{
    for (size_t done = 0; done < bytes;) {
        int got = UCM_SYS(pread, fd, (char *)to + done, bytes - done, (off_t)(offset + done));
        if (got > 0)
            done += (size_t)got;
        else if (got != -EINTR)
            return got == 0 ? -EBADMSG : got;
    }
    return 0;
}
