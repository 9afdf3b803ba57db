#include "record/record.h"

#include "base/kernels.h"
#include "base/sys.h"
#include "base/util.h"
#include "record/buffer.h"

#include <errno.h>
#include <stdlib.h>

#define CHECKSUMMED_FROM offsetof(struct ucm_record_header, format)
#define SIZES_AT sizeof(struct ucm_record_header)

static size_t checksums_at(const struct ucm_shape *shape)
{
    return SIZES_AT + shape->layout->shard_count * sizeof(uint32_t);
}

struct ucm_shape ucm_record_shape(const struct ucm_layout *layout, uint32_t blocks)
{
    struct ucm_shape shape = {layout, blocks, (size_t)blocks * layout->shard_count, 0, 0};
    shape.header_bytes =
        ucm_round_up(checksums_at(&shape) + shape.cells * sizeof(uint32_t), UCM_IO_ALIGNMENT);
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
    header.checksum =
        ucm_buffer_checksum(buffer, CHECKSUMMED_FROM, shape->header_bytes - CHECKSUMMED_FROM, 0);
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
    if (memcmp(header.magic, UCM_RECORD_MAGIC, sizeof header.magic) != 0 ||
        !ucm_id_equal(&header.key, key) || header.header_bytes < UCM_IO_ALIGNMENT)
        return -EBADMSG;
    if (header.header_bytes > shape->header_bytes) {
        /* Only part of it was read, so its checksum cannot be verified. Its own counts can. */
        uint64_t entries = (uint64_t)header.shards * ((uint64_t)header.blocks + 1);
        bool plausible = header.blocks == shape->blocks &&
                         header.header_bytes ==
                             ucm_round_up(SIZES_AT + entries * sizeof(uint32_t), UCM_IO_ALIGNMENT);
        return plausible ? -EMEDIUMTYPE : -EBADMSG;
    }
    if (header.checksum !=
        ucm_buffer_checksum(buffer, CHECKSUMMED_FROM, header.header_bytes - CHECKSUMMED_FROM, 0))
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
