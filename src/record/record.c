#include "record/record.h"

#include "base/kernels.h"
#include "base/sys.h"
#include "base/util.h"
#include "record/header.h"

#include <errno.h>
#include <stdlib.h>

#define CHECKSUMMED_FROM offsetof(struct ucm_record_header, format)
#define SIZES_AT sizeof(struct ucm_record_header)
#define AUDIT_STEP_BYTES (256 * UCM_KIB) /* checksummed while it is in the CPU's cache */

static size_t checksums_at(const struct ucm_shape *shape)
{
    return SIZES_AT + shape->layout->shard_count * sizeof(uint32_t);
}

static uint64_t header_size(uint64_t blocks, uint64_t shards)
{
    return ucm_round_up(SIZES_AT + shards * (blocks + 1) * sizeof(uint32_t), UCM_IO_ALIGNMENT);
}

static uint32_t header_checksum(const struct ucm_record_buffer *buffer, size_t header_bytes)
{
    return ucm_buffer_checksum(buffer, CHECKSUMMED_FROM, header_bytes - CHECKSUMMED_FROM, 0);
}

static bool has_magic(const struct ucm_record_header *header)
{
    return memcmp(header->magic, UCM_RECORD_MAGIC, sizeof header->magic) == 0;
}

struct ucm_shape ucm_record_shape(const struct ucm_layout *layout, uint32_t blocks)
{
    struct ucm_shape shape = {layout, blocks, (size_t)blocks * layout->shard_count, 0, 0};
    shape.header_bytes = header_size(blocks, layout->shard_count);
    shape.bytes = ucm_round_up(ucm_cell_offset(&shape, shape.cells), UCM_IO_ALIGNMENT);
    return shape;
}

size_t ucm_cell_offset(const struct ucm_shape *shape, size_t cell)
{
    uint32_t shard = (uint32_t)(cell / shape->blocks), block = (uint32_t)(cell % shape->blocks);
    size_t offset = shape->header_bytes + shape->blocks * shape->layout->shard_offset[shard];
    return block ? offset + block * ucm_shard_bytes(shape->layout, shard) : offset;
}

uint32_t ucm_cell_seed(const ucm_id *key, size_t cell)
{
    uint32_t index = (uint32_t)cell;
    return ucm_crc32c(ucm_crc32c(0, key, sizeof *key), &index, sizeof index);
}

void ucm_record_keys(const struct ucm_record_name *names, size_t count, struct ucm_record_ref *refs)
{
    ucm_id keys[UCM_MAX_SHORT_FIELDS];
    ucm_digest_short_fields(UCM_TAG_RECORD, names, sizeof *names, count, keys);
    for (size_t i = 0; i < count; i++)
        refs[i].key = keys[i];
}

void ucm_record_seal(const struct ucm_record_buffer *buffer, const struct ucm_shape *shape,
                     const ucm_id *key, const ucm_id *name_space, uint64_t first_block,
                     const uint32_t *checksums)
{
    struct ucm_record_header header = {.magic = UCM_RECORD_MAGIC,
                                       .format = UCM_RECORD_FORMAT,
                                       .key = *key,
                                       .name_space = *name_space,
                                       .header_bytes = (uint32_t)shape->header_bytes,
                                       .blocks = shape->blocks,
                                       .shards = shape->layout->shard_count,
                                       .first_block = (uint32_t)first_block};
    uint32_t sizes[UCM_MAX_SHARDS];
    for (uint32_t shard = 0; shard < header.shards; shard++)
        sizes[shard] = (uint32_t)ucm_shard_bytes(shape->layout, shard);

    size_t payload_end = ucm_cell_offset(shape, shape->cells);
    ucm_buffer_zero(buffer, payload_end, shape->bytes - payload_end);
    ucm_buffer_zero(buffer, 0, shape->header_bytes);
    ucm_buffer_put(buffer, 0, &header, sizeof header);
    ucm_buffer_put(buffer, SIZES_AT, sizes, header.shards * sizeof *sizes);
    ucm_buffer_put(buffer, checksums_at(shape), checksums, shape->cells * sizeof *checksums);
    header.checksum = header_checksum(buffer, shape->header_bytes);
    ucm_buffer_put(buffer, 0, &header, sizeof header);
}

bool ucm_record_has_shape(const struct ucm_record_buffer *buffer, const struct ucm_shape *shape)
{
    struct ucm_record_header header;
    ucm_buffer_get(buffer, 0, &header, sizeof header);
    if (buffer->bytes != shape->bytes || header.format != UCM_RECORD_FORMAT ||
        header.header_bytes != shape->header_bytes || header.blocks != shape->blocks ||
        header.shards != shape->layout->shard_count)
        return false;
    uint32_t sizes[UCM_MAX_SHARDS];
    ucm_buffer_get(buffer, SIZES_AT, sizes, header.shards * sizeof *sizes);
    for (uint32_t shard = 0; shard < header.shards; shard++)
        if (sizes[shard] != ucm_shard_bytes(shape->layout, shard))
            return false;
    return true;
}

int ucm_record_open(const struct ucm_record_buffer *buffer, const struct ucm_shape *shape,
                    const ucm_id *key, uint32_t *checksums)
{
    struct ucm_record_header header;
    ucm_buffer_get(buffer, 0, &header, sizeof header);
    if (!has_magic(&header) || !ucm_id_equal(&header.key, key) ||
        header.header_bytes < UCM_IO_ALIGNMENT)
        return -EBADMSG;
    if (header.header_bytes > shape->header_bytes) {
        /* Only part of it was read, so its checksum cannot be verified. Its own counts can. */
        bool plausible = header.blocks == shape->blocks &&
                         header.header_bytes == header_size(header.blocks, header.shards);
        return plausible ? -EMEDIUMTYPE : -EBADMSG;
    }
    if (header.checksum != header_checksum(buffer, header.header_bytes))
        return -EBADMSG;
    if (!ucm_record_has_shape(buffer, shape))
        return -EMEDIUMTYPE;
    ucm_buffer_get(buffer, checksums_at(shape), checksums, shape->cells * sizeof *checksums);
    return 0;
}

int ucm_record_verify(const struct ucm_record_buffer *buffer, const struct ucm_shape *shape,
                      const ucm_id *key)
{
    if (buffer->bytes != shape->bytes)
        return -EBADMSG;
    uint32_t *checksums = UCM_SYS_POINTER(calloc, shape->cells, sizeof *checksums);
    int rc = checksums ? ucm_record_open(buffer, shape, key, checksums) : -ENOMEM;
    for (size_t cell = 0; cell < shape->cells && rc == 0; cell++) {
        size_t offset = ucm_cell_offset(shape, cell), end = ucm_cell_offset(shape, cell + 1);
        if (ucm_buffer_checksum(buffer, offset, end - offset, ucm_cell_seed(key, cell)) !=
            checksums[cell])
            rc = -EBADMSG;
    }
    free(checksums);
    return rc;
}

static uint64_t length_of(const struct ucm_record_header *header, const uint32_t *sizes)
{
    uint64_t block_bytes = 0;
    for (uint32_t shard = 0; shard < header->shards; shard++)
        block_bytes += sizes[shard];
    return ucm_round_up(header->header_bytes + header->blocks * block_bytes, UCM_IO_ALIGNMENT);
}

static int check_cells(struct ucm_record_source *source, const struct ucm_record_header *header,
                       const uint32_t *sizes)
{
    uint8_t *step = UCM_SYS_POINTER(malloc, AUDIT_STEP_BYTES);
    int rc = step ? 0 : -ENOMEM;
    const uint32_t *checksums = sizes + header->shards;
    uint64_t offset = header->header_bytes;
    size_t filled = 0, taken = 0;
    for (size_t cell = 0; cell < (size_t)header->shards * header->blocks && rc == 0; cell++) {
        uint32_t checksum = ucm_cell_seed(&source->key, cell);
        for (size_t left = sizes[cell / header->blocks]; left > 0;) {
            if (taken == filled) {
                taken = 0;
                filled = ucm_min(AUDIT_STEP_BYTES, source->bytes - offset);
                if ((rc = source->read(source, step, filled, offset)) < 0)
                    break;
                offset += filled;
            }
            size_t piece = ucm_min(left, filled - taken);
            checksum = ucm_crc32c(checksum, step + taken, piece);
            taken += piece;
            left -= piece;
        }
        if (rc == 0 && checksum != checksums[cell])
            rc = -EBADMSG;
    }
    free(step);
    return rc;
}

static int audit(struct ucm_record_source *source, struct ucm_record_header header, bool cells,
                 struct ucm_record_info *info)
{
    if (!has_magic(&header) || header.format != UCM_RECORD_FORMAT ||
        !ucm_id_equal(&header.key, &source->key) || header.blocks > UCM_MAX_RECORD_BLOCKS ||
        header.shards > UCM_MAX_SHARDS ||
        header.header_bytes != header_size(header.blocks, header.shards) ||
        header.header_bytes > source->bytes)
        return -EBADMSG;
    size_t table_bytes = header.header_bytes - SIZES_AT;
    uint32_t *table = UCM_SYS_POINTER(malloc, table_bytes);
    int rc = table ? source->read(source, table, table_bytes, SIZES_AT) : -ENOMEM;
    struct iovec runs[] = {{&header, SIZES_AT}, {table, table_bytes}};
    struct ucm_record_buffer buffer = {.runs = runs};
    if (rc == 0 && header_checksum(&buffer, header.header_bytes) != header.checksum)
        rc = -EBADMSG;
    if (rc == 0) {
        *info = (struct ucm_record_info){true, header.name_space, header.blocks};
        if (length_of(&header, table) != source->bytes)
            rc = -EBADMSG;
        else if (cells)
            rc = check_cells(source, &header, table);
    }
    free(table);
    return rc;
}

int ucm_record_audit(struct ucm_record_source *source, bool cells, struct ucm_record_info *info)
{
    *info = (struct ucm_record_info){0};
    struct ucm_record_header header = {0};
    int rc = source->bytes < SIZES_AT ? -EBADMSG : source->read(source, &header, SIZES_AT, 0);
    if (rc < 0)
        return rc;
    if (!has_magic(&header) || header.format <= UCM_RECORD_FORMAT || header.format > UINT8_MAX)
        return audit(source, header, cells, info);
    /* It claims a newer format. If its checksum is that of ours, the number is damaged. */
    header.format = UCM_RECORD_FORMAT;
    struct ucm_record_info as_ours = {0};
    rc = audit(source, header, false, &as_ours);
    if (as_ours.is_known)
        return -EBADMSG;
    return rc == -EBADMSG ? -EMEDIUMTYPE : rc;
}
