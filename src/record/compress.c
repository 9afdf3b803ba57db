#include "record/compress.h"

#include "base/kernels.h"
#include "base/runs.h"
#include "base/sys.h"
#include "record/record.h"
#include "record/tiles.h"

#include <stdlib.h>

#define MAX_SAMPLED_ROWS 256

struct encoder {
    const struct ucm_codec_kernels *kernels;
    struct ucm_header header;
    struct ucm_survey survey;
    uint8_t gathered[UCM_TILE_BYTES], decoded[UCM_TILE_BYTES];
};

/* `raw` is at the shard's start, as in the next two. */
static bool make_tables(struct encoder *encoder, const struct ucm_stored_shard *shard,
                        struct ucm_runs_cursor raw, uint8_t *tables)
{
    struct ucm_survey *survey = &encoder->survey;
    uint32_t head_bytes = shard->cell_bytes / shard->heads, blocks = encoder->header.blocks;
    size_t rows = (size_t)blocks * (head_bytes / (2U * shard->channels));
    for (uint32_t head = 0; head < shard->heads; head++) {
        /* Odd, because the rows of a shape that was guessed may be keys and values in turn. */
        survey->stride = ucm_divide_up(rows, MAX_SAMPLED_ROWS) | 1;
        survey->rows = survey->sampled = 0;
        memset(survey->exponent_sums, 0, shard->channels * sizeof *survey->exponent_sums);
        struct ucm_runs_cursor cursor = {raw.run, raw.offset + (size_t)head * head_bytes};
        struct ucm_tile first = ucm_tile_at(shard, tables, head * head_bytes);
        for (uint32_t block = 0; block < blocks; block++) {
            for (uint32_t at = 0, bytes; at < head_bytes; at += bytes) {
                struct ucm_tile tile = ucm_tile_at(shard, tables, at);
                bytes = 2 * (uint32_t)ucm_tile_values(&tile);
                encoder->kernels->survey(&tile, ucm_runs_view(&cursor, bytes, encoder->gathered),
                                         survey);
            }
            cursor.offset += shard->cell_bytes - head_bytes;
        }
        if (!encoder->kernels->make_table(&first, survey, (uint8_t *)first.table))
            return false;
    }
    return true;
}

/* Returns the stored length, or 0 if the shard's codec does not make it smaller. */
static size_t encode_shard(struct encoder *encoder, const struct ucm_stored_shard *shard,
                           struct ucm_runs_cursor raw, uint8_t *out)
{
    uint32_t raw_bytes = shard->cell_bytes * encoder->header.blocks;
    size_t stored = ucm_shard_tables_bytes(shard), most = raw_bytes - raw_bytes / 32;
    if (stored >= most || !make_tables(encoder, shard, raw, out))
        return 0;
    for (uint32_t at = 0, bytes; at < raw_bytes; at += bytes) {
        struct ucm_tile tile = ucm_tile_at(shard, out, at);
        bytes = 2 * (uint32_t)ucm_tile_values(&tile);
        size_t encoded = encoder->kernels->encode(
            &tile, ucm_runs_view(&raw, bytes, encoder->gathered), out + stored);
        stored += encoded;
        if (stored >= most || (at == 0 && encoded >= bytes && shard->element != UCM_ELEMENT_BF16))
            return 0;
    }
    return stored;
}

/* Gives a lossy shard the checksums of what it decodes to. They would vouch for any damage that the
 * raw cells had, so those are checked first. */
static int replace_checksums(struct encoder *encoder, uint32_t index, struct ucm_runs_cursor raw,
                             const uint8_t *out)
{
    struct ucm_header *header = &encoder->header;
    const struct ucm_stored_shard *shard = &header->shards[index];
    const uint8_t *stored = out + ucm_shard_tables_bytes(shard);
    for (size_t cell = (size_t)index * header->blocks, end = cell + header->blocks; cell < end;
         cell++) {
        uint32_t before = ucm_cell_seed(&header->label.key, cell), after = before;
        for (uint32_t at = 0, bytes; at < shard->cell_bytes; at += bytes) {
            struct ucm_tile tile = ucm_tile_at(shard, out, at);
            bytes = 2 * (uint32_t)ucm_tile_values(&tile);
            encoder->kernels->decode(&tile, stored, encoder->decoded);
            stored += ucm_tile_stored_bytes(&tile, stored);
            before = ucm_crc32c(before, ucm_runs_view(&raw, bytes, encoder->gathered), bytes);
            after = ucm_crc32c(after, encoder->decoded, bytes);
        }
        if (before != header->checksums[cell])
            return -EBADMSG;
        header->checksums[cell] = after;
    }
    return 0;
}

/* With the first codec that serves, from the one that is asked for down. */
static int store_shard(struct encoder *encoder, uint32_t index, struct ucm_runs_cursor raw,
                       uint8_t *out)
{
    struct ucm_stored_shard *shard = &encoder->header.shards[index];
    for (shard->codec = (uint8_t)encoder->header.label.compression; shard->codec != UCM_CODEC_RAW;
         shard->codec--) {
        bool fits = ucm_codec_fits(shard->codec, ucm_stored_shape(shard), shard->cell_bytes);
        size_t stored = fits ? encode_shard(encoder, shard, raw, out) : 0;
        if (stored > 0) {
            shard->stored_bytes = (uint32_t)stored;
            return ucm_codec_is_lossy(shard->codec) ? replace_checksums(encoder, index, raw, out)
                                                    : 0;
        }
    }
    return 0;
}

static void copy_raw_shards(const struct ucm_header *header, const struct ucm_record_buffer *raw,
                            uint8_t *out)
{
    size_t raw_at = header->bytes, stored_at = header->bytes;
    for (uint32_t i = 0; i < header->shard_count; i++) {
        const struct ucm_stored_shard *shard = &header->shards[i];
        if (shard->codec == UCM_CODEC_RAW)
            ucm_buffer_get(raw, raw_at, out + stored_at, shard->stored_bytes);
        raw_at += (size_t)shard->cell_bytes * header->blocks;
        stored_at += shard->stored_bytes;
    }
}

static int compress(struct encoder *encoder, const struct ucm_record_buffer *raw, struct iovec *out)
{
    struct ucm_header *header = &encoder->header;
    if (!ucm_header_is_raw(header) || ucm_stored_offset(header, header->shard_count) > raw->bytes)
        return -EBADMSG;
    /* A shard is given up only after the tile that makes it too long. */
    size_t room = ucm_round_up(raw->bytes + UCM_MAX_STORED_TILE_BYTES, UCM_IO_ALIGNMENT);
    uint8_t *memory = ucm_buffer_allocate(room);
    int rc = memory ? 0 : -ENOMEM;
    size_t end = header->bytes;
    struct ucm_runs_cursor cursor = {raw->runs, header->bytes};
    for (uint32_t i = 0; i < header->shard_count && rc == 0; i++) {
        rc = store_shard(encoder, i, cursor, memory + end);
        cursor.offset += (size_t)header->shards[i].cell_bytes * header->blocks;
        end += header->shards[i].stored_bytes;
    }
    size_t bytes = ucm_round_up(end, UCM_IO_ALIGNMENT);
    if (rc < 0 || bytes >= raw->bytes) {
        free(memory);
        return rc;
    }
    copy_raw_shards(header, raw, memory);
    memset(memory + end, 0, bytes - end);
    *out = (struct iovec){memory, bytes};
    ucm_header_write(header, &(struct ucm_record_buffer){.runs = out});
    return 0;
}

int ucm_record_compress(const struct ucm_record_buffer *raw, const ucm_id *key, struct iovec *out)
{
    *out = (struct iovec){0};
    struct encoder *encoder = UCM_SYS_POINTER(malloc, sizeof *encoder);
    if (!encoder)
        return -ENOMEM;
    encoder->kernels = ucm_codec_kernels();
    int rc = ucm_header_read(raw, raw->bytes, key, &encoder->header);
    if (rc == 0 && encoder->header.label.compression != UCM_CODEC_RAW)
        rc = compress(encoder, raw, out);
    ucm_header_free(&encoder->header);
    free(encoder);
    return rc;
}
