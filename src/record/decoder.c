#include "record/decoder.h"

#include "base/sys.h"
#include "record/tiles.h"

#include <stdlib.h>

/* Moves past the shards that are whole, which empty ones are at once. */
static int advance(struct ucm_decoder *decoder)
{
    for (; !ucm_decoder_is_done(decoder); decoder->shard++) {
        const struct ucm_stored_shard *shard = &decoder->header->shards[decoder->shard];
        uint64_t raw_bytes = (uint64_t)shard->cell_bytes * decoder->header->blocks;
        if (decoder->raw_at < decoder->shard_raw_at + raw_bytes)
            return 0;
        if (decoder->stored_at != decoder->shard_stored_at + shard->stored_bytes)
            return -EBADMSG;
        decoder->shard_raw_at = decoder->raw_at;
        decoder->shard_stored_at = decoder->stored_at;
    }
    return 0;
}

int ucm_decoder_open(struct ucm_decoder *decoder, const struct ucm_header *header,
                     uint32_t first_shard, uint32_t end_shard)
{
    *decoder = (struct ucm_decoder){.header = header, .shard = first_shard, .end_shard = end_shard};
    decoder->stored_at = decoder->shard_stored_at = ucm_stored_offset(header, first_shard);
    decoder->raw_at = header->bytes;
    for (uint32_t i = 0; i < first_shard; i++)
        decoder->raw_at += (uint64_t)header->shards[i].cell_bytes * header->blocks;
    decoder->shard_raw_at = decoder->raw_at;
    size_t largest = 1;
    for (uint32_t i = first_shard; i < end_shard; i++)
        largest = ucm_max(largest, ucm_shard_tables_bytes(&header->shards[i]));
    decoder->tables = UCM_SYS_POINTER(malloc, largest);
    return decoder->tables ? advance(decoder) : -ENOMEM;
}

void ucm_decoder_close(struct ucm_decoder *decoder)
{
    free(decoder->tables);
    decoder->tables = NULL;
}

/* They are copied as they come, since they may be longer than what the caller keeps. */
static bool take_tables(struct ucm_decoder *decoder, const struct ucm_stored_shard *shard,
                        uint64_t stored_end)
{
    uint64_t taken = decoder->stored_at - decoder->shard_stored_at;
    size_t total = ucm_shard_tables_bytes(shard);
    if (taken >= total)
        return true;
    size_t bytes = ucm_min(total - taken, stored_end - decoder->stored_at);
    ucm_runs_read(&decoder->stored, (char *)decoder->tables + taken, bytes);
    decoder->stored_at += bytes;
    return taken + bytes == total;
}

static void run_kernel(struct ucm_decoder *decoder, const struct ucm_tile *tile,
                       size_t stored_bytes)
{
    uint8_t gathered[UCM_MAX_STORED_TILE_BYTES], decoded[UCM_TILE_BYTES];
    const uint8_t *stored = ucm_runs_view(&decoder->stored, stored_bytes, gathered);
    size_t bytes = 2 * ucm_tile_values(tile);
    struct ucm_runs_cursor start = decoder->raw;
    struct iovec run = ucm_runs_next(&decoder->raw, bytes);
    ucm_codec_kernels()->decode(tile, stored, run.iov_len == bytes ? run.iov_base : decoded);
    if (run.iov_len < bytes) {
        ucm_runs_write(&start, (const char *)decoded, bytes);
        decoder->raw = start;
    }
}

static void copy_raw(struct ucm_decoder *decoder, size_t bytes)
{
    for (struct iovec run; bytes > 0; bytes -= run.iov_len) {
        run = ucm_runs_next(&decoder->stored, bytes);
        ucm_runs_write(&decoder->raw, run.iov_base, run.iov_len);
    }
}

int ucm_decode_tile(struct ucm_decoder *decoder, uint64_t stored_end)
{
    if (ucm_decoder_is_done(decoder) || stored_end <= decoder->stored_at)
        return 0;
    const struct ucm_stored_shard *shard = &decoder->header->shards[decoder->shard];
    if (!take_tables(decoder, shard, stored_end))
        return 0;
    uint32_t offset = (uint32_t)(decoder->raw_at - decoder->shard_raw_at);
    size_t bytes = ucm_min(UCM_TILE_BYTES, shard->cell_bytes - offset % shard->cell_bytes);
    size_t stored_bytes = bytes, landed = stored_end - decoder->stored_at;
    uint64_t shard_end = decoder->shard_stored_at + shard->stored_bytes;
    struct ucm_tile tile;
    if (shard->codec != UCM_CODEC_RAW) {
        char prefix[UCM_TILE_PREFIX_BYTES];
        if (landed < sizeof prefix)
            return 0;
        ucm_runs_read(&(struct ucm_runs_cursor){decoder->stored.run, decoder->stored.offset},
                      prefix, sizeof prefix);
        tile = ucm_tile_at(shard, decoder->tables, offset);
        bytes = 2 * ucm_tile_values(&tile);
        stored_bytes = ucm_tile_stored_bytes(&tile, (const uint8_t *)prefix);
    }
    if (stored_bytes == 0 || decoder->stored_at + stored_bytes > shard_end)
        return -EBADMSG;
    if (landed < stored_bytes)
        return 0;
    if (shard->codec == UCM_CODEC_RAW)
        copy_raw(decoder, bytes);
    else
        run_kernel(decoder, &tile, stored_bytes);
    decoder->stored_at += stored_bytes;
    decoder->raw_at += bytes;
    int rc = advance(decoder);
    return rc < 0 ? rc : (int)bytes;
}
