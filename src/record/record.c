#include "record/record.h"

#include "base/kernels.h"
#include "base/util.h"

#include <errno.h>

struct ucm_shape ucm_record_shape(const struct ucm_layout *layout, uint32_t blocks)
{
    struct ucm_shape shape = {layout, blocks, (size_t)blocks * layout->shard_count, 0, 0};
    shape.header_bytes = ucm_header_bytes(layout->format, blocks, layout->shard_count);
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

void ucm_record_keys(struct ucm_naming naming, struct ucm_record_name *names, size_t count,
                     struct ucm_record_ref *refs)
{
    static const enum ucm_tag tags[UCM_CODECS] = {UCM_TAG_EXACT_RECORD, UCM_TAG_EXACT_RECORD,
                                                  UCM_TAG_INT8_RECORD, UCM_TAG_K6V4_RECORD};
    for (size_t i = 0; i < count && naming.format > 1; i++)
        for (size_t byte = 0; byte < sizeof naming.mask; byte++)
            names[i].last_id.bytes[byte] ^= naming.mask.bytes[byte];
    ucm_id keys[UCM_MAX_SHORT_FIELDS];
    ucm_digest_short_fields(naming.format == 1 ? UCM_TAG_RECORD_1 : tags[naming.compression], names,
                            sizeof *names, count, keys);
    for (size_t i = 0; i < count; i++)
        refs[i].key = keys[i];
}

void ucm_record_finish(const struct ucm_record_buffer *buffer, const struct ucm_header *header)
{
    size_t end = ucm_stored_offset(header, header->shard_count);
    ucm_buffer_zero(buffer, end, -end % UCM_IO_ALIGNMENT);
    ucm_header_write(header, buffer);
}

int ucm_record_seal(const struct ucm_record_buffer *buffer, const struct ucm_shape *shape,
                    const struct ucm_record_label *label, const uint32_t *checksums)
{
    struct ucm_header header;
    int rc = ucm_header_make(shape->layout, shape->blocks, &header);
    if (rc < 0)
        return rc;
    header.label = *label;
    memcpy(header.checksums, checksums, shape->cells * sizeof *checksums);
    ucm_record_finish(buffer, &header);
    ucm_header_free(&header);
    return 0;
}

bool ucm_record_has_shape(const struct ucm_record_buffer *buffer, const struct ucm_shape *shape)
{
    return buffer->bytes == shape->bytes &&
           ucm_header_has_layout(buffer, shape->layout, shape->blocks);
}

int ucm_record_open(const struct ucm_record_buffer *buffer, const struct ucm_shape *shape,
                    const ucm_id *key, struct ucm_header *header)
{
    int rc = ucm_header_read(buffer, shape->header_bytes, key, header);
    /* Only part of it was read, so its checksum cannot be verified. Its own counts agree. */
    if (rc == -EMSGSIZE)
        return -EMEDIUMTYPE;
    if (rc < 0 || ucm_header_has_layout(buffer, shape->layout, shape->blocks))
        return rc;
    ucm_header_free(header);
    return -EMEDIUMTYPE;
}

int ucm_record_verify(const struct ucm_record_buffer *buffer, const struct ucm_shape *shape,
                      const ucm_id *key)
{
    if (buffer->bytes != shape->bytes)
        return -EBADMSG;
    struct ucm_header header;
    int rc = ucm_record_open(buffer, shape, key, &header);
    for (size_t cell = 0; cell < shape->cells && rc == 0; cell++) {
        size_t offset = ucm_cell_offset(shape, cell), end = ucm_cell_offset(shape, cell + 1);
        if (ucm_buffer_checksum(buffer, offset, end - offset, ucm_cell_seed(key, cell)) !=
            header.checksums[cell])
            rc = -EBADMSG;
    }
    ucm_header_free(&header);
    return rc;
}
