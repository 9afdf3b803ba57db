/* Seals a record, lets the input edit it, and may mend the header's checksum to get behind that
 * check.
 */
#include "base/kernels.h"
#include "fuzz.h"
#include "record/header.h"
#include "record/record.h"

#define MOST_SHARDS 8
#define HEADER_CHECKSUMMED_FROM offsetof(struct ucm_record_header, format)

static const ucm_id key = {{1, 2, 3}};

static ucm_layout *take_layout(struct input *input)
{
    uint32_t segments[MOST_SHARDS];
    uint64_t bytes[MOST_SHARDS];
    struct ucm_layout_spec spec = {sizeof spec,
                                   &(struct ucm_part){0},
                                   1,
                                   UCM_MAX_RECORD_BLOCKS,
                                   1 + (uint32_t)(take(input, 1) % MOST_SHARDS),
                                   segments,
                                   bytes,
                                   0};
    for (uint32_t shard = 0; shard < spec.shard_count; shard++) {
        segments[shard] = 1;
        bytes[shard] = 1 + take(input, 1) % 8;
    }
    ucm_layout *layout = NULL;
    REQUIRE(ucm_layout_create(&spec, &layout) == 0);
    return layout;
}

static void seal(const struct ucm_record_buffer *buffer, const struct ucm_shape *shape,
                 uint32_t *checksums)
{
    uint8_t *bytes = buffer->runs->iov_base;
    memset(bytes, 0x5A, shape->bytes);
    for (size_t cell = 0; cell < shape->cells; cell++) {
        size_t at = ucm_cell_offset(shape, cell);
        checksums[cell] = ucm_crc32c(ucm_cell_seed(&key, cell), bytes + at,
                                     ucm_cell_offset(shape, cell + 1) - at);
    }
    ucm_record_seal(buffer, shape, &key, &key, 0, checksums);
}

static void edit(struct input *input, uint8_t *bytes, const struct ucm_shape *shape)
{
    bool mends_checksum = take(input, 1) % 2;
    while (input->left > 0) {
        size_t reach = take(input, 1) % 2 ? shape->bytes : 128;
        size_t at = take(input, 2) % reach;
        bytes[at] = (uint8_t)take(input, 1);
    }
    struct ucm_record_header *header = (struct ucm_record_header *)bytes;
    if (mends_checksum && header->header_bytes >= sizeof *header &&
        header->header_bytes <= shape->bytes)
        header->checksum = ucm_crc32c(0, bytes + HEADER_CHECKSUMMED_FROM,
                                      header->header_bytes - HEADER_CHECKSUMMED_FROM);
}

static bool are_equal(const uint8_t *a, const uint8_t *b, size_t first, size_t end)
{
    return memcmp(a + first, b + first, end - first) == 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct input input = {data, size};
    ucm_layout *layout = take_layout(&input);
    uint64_t blocks = take(&input, 1);
    struct ucm_shape shape =
        ucm_record_shape(layout, blocks == 255 ? 256 : 1 + (uint32_t)blocks % 4);
    uint8_t *bytes = malloc(shape.bytes), *intact = malloc(shape.bytes);
    uint32_t *checksums = calloc(shape.cells, sizeof *checksums);
    REQUIRE(bytes && intact && checksums);
    struct ucm_record_buffer buffer = {
        .runs = &(struct iovec){bytes, shape.bytes}, .run_count = 1, .bytes = shape.bytes};
    seal(&buffer, &shape, checksums);
    memcpy(intact, bytes, shape.bytes);
    edit(&input, bytes, &shape);

    int opened = ucm_record_open(&buffer, &shape, &key, checksums);
    int verified = ucm_record_verify(&buffer, &shape, &key);
    REQUIRE(opened == 0 || opened == -EBADMSG || opened == -EMEDIUMTYPE);
    REQUIRE(opened == 0 ? verified == 0 || verified == -EBADMSG : verified == opened);

    size_t checksums_at = sizeof(struct ucm_record_header) + layout->shard_count * sizeof(uint32_t);
    bool header_is_intact = are_equal(bytes, intact, 0, shape.header_bytes);
    bool cells_are_intact =
        are_equal(bytes, intact, shape.header_bytes, ucm_cell_offset(&shape, shape.cells));
    if (header_is_intact)
        REQUIRE(opened == 0 && (verified == 0) == cells_are_intact);
    if (opened ==
        0) { /* all but the namespace, the place in the chain and the checksums is as expected */
        REQUIRE(header_is_intact || !are_equal(bytes, intact, 8, 12));
        REQUIRE(are_equal(bytes, intact, 0, 8) && are_equal(bytes, intact, 12, 32));
        REQUIRE(are_equal(bytes, intact, 48, 60) && are_equal(bytes, intact, 64, checksums_at));
        REQUIRE(memcmp(checksums, bytes + checksums_at, shape.cells * sizeof *checksums) == 0);
    }
    free(bytes);
    free(intact);
    free(checksums);
    ucm_layout_free(layout);
    return 0;
}
