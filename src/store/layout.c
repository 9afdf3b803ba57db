#include "store/layout.h"

#include "base/arguments.h"
#include "base/error.h"
#include "base/sys.h"
#include "base/util.h"

#include <stdlib.h>

static int check_spec(const struct ucm_layout_spec *spec, size_t *segments)
{
    if (!UCM_POINTS(spec) || spec->size < sizeof *spec)
        return UCM_FAIL(
            EINVAL,
            "the spec is NULL or misaligned, or its size is not sizeof(struct ucm_layout_spec)");
    if (!UCM_POINTS(spec->parts) || spec->part_count < 1 || spec->part_count > UCM_MAX_PARTS)
        return UCM_FAIL(EINVAL, "a layout needs an aligned array of 1 to %d parts", UCM_MAX_PARTS);
    if (spec->record_blocks < 1 || spec->record_blocks > UCM_MAX_RECORD_BLOCKS)
        return UCM_FAIL(EINVAL, "a record holds 1 to %d blocks, not %u", UCM_MAX_RECORD_BLOCKS,
                        spec->record_blocks);
    if (spec->shard_count > UCM_MAX_SHARDS)
        return UCM_FAIL(EINVAL, "a block has %d shards at most, not %u", UCM_MAX_SHARDS,
                        spec->shard_count);
    if (spec->shard_count > 0 &&
        (!UCM_POINTS(spec->shard_segments) || !UCM_POINTS(spec->segment_bytes)))
        return UCM_FAIL(EINVAL, "shard_segments or segment_bytes is NULL or misaligned");

    *segments = 0;
    for (uint32_t shard = 0; shard < spec->shard_count; shard++)
        *segments += spec->shard_segments[shard];
    if (*segments > UCM_MAX_SEGMENTS)
        return UCM_FAIL(EINVAL, "a block has %d segments at most, not %zu", UCM_MAX_SEGMENTS,
                        *segments);
    uint64_t room = UCM_MAX_RECORD_BYTES / spec->record_blocks;
    for (size_t segment = 0; segment < *segments; segment++) {
        uint64_t bytes = spec->segment_bytes[segment];
        if (bytes == 0)
            return UCM_FAIL(EINVAL, "segment %zu has no bytes", segment);
        if (bytes > room)
            return UCM_FAIL(EINVAL, "a record holds 2 GiB at most: use smaller blocks, or fewer "
                                    "in a record");
        room -= bytes;
    }
    return 0;
}

int ucm_layout_create(const struct ucm_layout_spec *spec, ucm_layout **out)
{
    size_t segments = 0;
    int rc = UCM_POINTS(out) ? check_spec(spec, &segments)
                             : UCM_FAIL(EINVAL, "out is NULL or misaligned");
    if (rc < 0)
        return rc;
    size_t edges = (size_t)spec->shard_count + 1;
    ucm_layout *layout =
        UCM_SYS_POINTER(calloc, 1,
                        sizeof *layout + (segments + edges) * sizeof(uint64_t) +
                            edges * sizeof(uint32_t) + spec->part_count * sizeof(struct ucm_part));
    if (!layout)
        return UCM_OUT_OF_MEMORY();
    atomic_init(&layout->handle_kind, UCM_HANDLE_LAYOUT);
    atomic_init(&layout->references, 1);
    layout->part_count = spec->part_count;
    layout->record_blocks = spec->record_blocks;
    layout->shard_count = spec->shard_count;
    layout->segment_bytes = (uint64_t *)(layout + 1);
    layout->shard_offset = layout->segment_bytes + segments;
    layout->first_segment = (uint32_t *)(layout->shard_offset + edges);
    layout->parts = (struct ucm_part *)(layout->first_segment + edges);
    memcpy(layout->parts, spec->parts, spec->part_count * sizeof(struct ucm_part));

    uint32_t segment = 0;
    uint64_t offset = 0;
    for (uint32_t shard = 0; shard < spec->shard_count; shard++) {
        for (uint32_t i = 0; i < spec->shard_segments[shard]; i++, segment++) {
            layout->segment_bytes[segment] = spec->segment_bytes[segment];
            offset += spec->segment_bytes[segment];
        }
        layout->first_segment[shard + 1] = segment;
        layout->shard_offset[shard + 1] = offset;
    }
    *out = layout;
    return 0;
}

struct ucm_layout *ucm_layout_retain(const struct ucm_layout *layout)
{
    struct ucm_layout *shared = (struct ucm_layout *)layout; /* only the count ever changes */
    atomic_fetch_add(&shared->references, 1);
    return shared;
}

void ucm_layout_release(struct ucm_layout *layout)
{
    if (layout && atomic_fetch_sub(&layout->references, 1) == 1)
        free(layout);
}

void ucm_layout_free(ucm_layout *layout)
{
    if (!ucm_is_handle(layout, UCM_HANDLE_LAYOUT))
        return;
    atomic_store(&layout->handle_kind, UCM_HANDLE_NONE);
    ucm_layout_release(layout);
}
