/* Seals and compresses a record, lets the input edit it, and may mend the header's checksum to get
 * behind that check. The audit then parses the header and runs the decoders. */
#include "base/kernels.h"
#include "base/util.h"
#include "fuzz.h"
#include "record/audit.h"
#include "record/compress.h"
#include "record/record.h"

#define MOST_SHARDS 3
#define CHECKSUM_AT 8
#define CHECKSUMMED_FROM 12

static const ucm_id key = {{1, 2, 3}};

static ucm_layout *take_layout(struct input *input)
{
    uint32_t segments[MOST_SHARDS];
    uint64_t bytes[MOST_SHARDS];
    struct ucm_shard_shape shapes[MOST_SHARDS];
    struct ucm_layout_spec spec = {.size = sizeof spec,
                                   .parts = &(struct ucm_part){0},
                                   .part_count = 1,
                                   .record_blocks = UCM_MAX_RECORD_BLOCKS,
                                   .shard_count = 1 + (uint32_t)(take(input, 1) % MOST_SHARDS),
                                   .shard_segments = segments,
                                   .segment_bytes = bytes,
                                   .shard_shapes = shapes};
    for (uint32_t shard = 0; shard < spec.shard_count; shard++) {
        uint64_t bits = take(input, 2);
        shapes[shard] = (struct ucm_shard_shape){(bits + 1) % 4, bits & 4 ? 2 : 1,
                                                 (uint16_t)(32 + (bits & 48)), bits & 8 ? 16 : 0};
        segments[shard] = 1;
        bytes[shard] = (40 - bits / 64 % 32) * 2 * shapes[shard].heads * shapes[shard].channels +
                       (bits >> 13 == 7);
    }
    ucm_layout *layout = NULL;
    REQUIRE(ucm_layout_create(&spec, &layout) == 0);
    return layout;
}

static void seal(struct input *input, const struct ucm_record_buffer *buffer,
                 const struct ucm_shape *shape)
{
    uint8_t *bytes = buffer->runs->iov_base;
    uint32_t noise = 1, checksums[2 * MOST_SHARDS];
    for (uint16_t *value = (uint16_t *)bytes; value < (uint16_t *)(bytes + shape->bytes); value++) {
        noise = noise * 1664525 + 1013904223;
        *value = (uint16_t)((noise >> 16 & 0x81FF) | (noise >> 8 & 63 ? 0x3C00 : 0x3000));
    }
    bytes[shape->header_bytes + 1] ^= (uint8_t)take(input, 1);
    for (size_t cell = 0; cell < shape->cells; cell++) {
        size_t at = ucm_cell_offset(shape, cell);
        checksums[cell] = ucm_crc32c(ucm_cell_seed(&key, cell), bytes + at,
                                     ucm_cell_offset(shape, cell + 1) - at);
    }
    struct ucm_record_label label = {.key = key, .compression = (take(input, 1) + 1) % UCM_CODECS};
    REQUIRE(ucm_record_seal(buffer, shape, &label, checksums) == 0);
}

static void edit(struct input *input, struct iovec record)
{
    uint8_t *bytes = record.iov_base;
    bool mends_checksum = take(input, 1) % 2;
    while (input->left > 0) {
        size_t reach = take(input, 1) % 2 ? record.iov_len : 208;
        size_t at = take(input, 2) % reach;
        bytes[at] = (uint8_t)take(input, 1);
    }
    uint32_t checksum =
        ucm_crc32c(0, bytes + CHECKSUMMED_FROM, UCM_IO_ALIGNMENT - CHECKSUMMED_FROM);
    if (mends_checksum)
        memcpy(bytes + CHECKSUM_AT, &checksum, sizeof checksum);
}

struct in_memory {
    struct ucm_record_source source;
    const uint8_t *bytes;
};

static int read_memory(struct ucm_record_source *source, void *to, size_t bytes, uint64_t offset)
{
    REQUIRE(offset + bytes <= source->bytes);
    memcpy(to, UCM_CONTAINER(source, struct in_memory, source)->bytes + offset, bytes);
    return 0;
}

static int audit(struct iovec record)
{
    struct in_memory memory = {{.key = key, .bytes = record.iov_len, .read = read_memory},
                               record.iov_base};
    struct ucm_record_info info;
    return ucm_record_audit(&memory.source, true, &(struct ucm_keyring){0}, &info);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct input input = {data, size};
    ucm_layout *layout = take_layout(&input);
    struct ucm_shape shape = ucm_record_shape(layout, 1 + (uint32_t)(take(&input, 1) % 2));
    struct iovec raw = {malloc(shape.bytes), shape.bytes}, compressed;
    REQUIRE(raw.iov_base != NULL);
    struct ucm_record_buffer buffer = {.runs = &raw, .run_count = 1, .bytes = shape.bytes};
    seal(&input, &buffer, &shape);
    REQUIRE(ucm_record_compress(&buffer, &key, &compressed) == 0);
    struct iovec stored = compressed.iov_base ? compressed : raw;
    REQUIRE(audit(stored) == 0);

    uint8_t intact[UCM_IO_ALIGNMENT];
    memcpy(intact, stored.iov_base, sizeof intact);
    edit(&input, stored);
    int audited = audit(stored);
    REQUIRE(audited == 0 || audited == -EBADMSG || audited == -EMEDIUMTYPE || audited == -ENOKEY);
    struct ucm_header header;
    buffer.runs = &stored;
    int opened = ucm_record_open(&buffer, &shape, &key, &header);
    ucm_header_free(&header);
    bool has_same_checksum = memcmp(intact, stored.iov_base, CHECKSUMMED_FROM) == 0;
    bool is_intact = memcmp(intact, stored.iov_base, sizeof intact) == 0;
    REQUIRE(is_intact ? opened == 0 : opened < 0 || !has_same_checksum);

    /* A writer may meet a pool whose bytes have changed. */
    struct iovec again = {0};
    if (!compressed.iov_base && ucm_record_compress(&buffer, &key, &again) == 0)
        free(again.iov_base);
    free(compressed.iov_base);
    free(raw.iov_base);
    ucm_layout_free(layout);
    return 0;
}
