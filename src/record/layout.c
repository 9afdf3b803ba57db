#include "record/layout.h"

#include "base/arguments.h"
#include "base/error.h"
#include "base/sys.h"
#include "base/util.h"
#include "codec/codec.h"

#include <stdlib.h>

static int check_spec(const struct ucm_layout_spec *spec, size_t *segments)
{
    if (!UCM_VALID_PTR(spec->parts) || spec->part_count < 1 || spec->part_count > UCM_MAX_PARTS)
        return UCM_FAIL(EINVAL, "a layout needs an aligned array of 1 to %d parts", UCM_MAX_PARTS);
    if (spec->record_blocks < 1 || spec->record_blocks > UCM_MAX_RECORD_BLOCKS)
        return UCM_FAIL(EINVAL, "a record holds 1 to %d blocks, not %u", UCM_MAX_RECORD_BLOCKS,
                        spec->record_blocks);
    if (spec->shard_count > UCM_MAX_SHARDS)
        return UCM_FAIL(EINVAL, "a block has %d shards at most, not %u", UCM_MAX_SHARDS,
                        spec->shard_count);
    if (spec->shard_count > 0 &&
        (!UCM_VALID_PTR(spec->shard_segments) || !UCM_VALID_PTR(spec->segment_bytes)))
        return UCM_FAIL(EINVAL, "shard_segments or segment_bytes is NULL or misaligned");
    if (spec->shard_shapes && !UCM_VALID_PTR(spec->shard_shapes))
        return UCM_FAIL(EINVAL, "shard_shapes is misaligned");
    for (uint32_t shard = 0; shard < spec->shard_count && spec->shard_shapes; shard++)
        if (spec->shard_shapes[shard].element > UCM_ELEMENT_OTHER)
            return UCM_FAIL(EINVAL, "the element of shard %u is not an enum ucm_element", shard);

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

static int check_heads(const struct ucm_layout_spec *spec, size_t segments)
{
    uint32_t heads = spec->parts->heads, total = spec->parts->total_heads;
    bool is_even = heads > 0 && total <= UCM_MAX_PARTS && total % heads == 0;
    for (const struct ucm_part *part = spec->parts; part < spec->parts + spec->part_count; part++)
        is_even = is_even && part->heads == heads && part->total_heads == total &&
                  part->first_head < total && part->first_head % heads == 0;
    for (size_t segment = 0; segment < segments; segment++)
        is_even = is_even && spec->segment_bytes[segment] % heads == 0;
    if (is_even)
        return 0;
    return UCM_FAIL(EINVAL,
                    "heads_are_runs needs parts that split %d heads at most evenly, and segments "
                    "that their heads divide",
                    UCM_MAX_PARTS);
}

/* As the spec, but each segment has `times` / `over` of its bytes. */
static int make_layout(const struct ucm_layout_spec *spec, size_t segments, uint32_t times,
                       uint32_t over, ucm_layout **out)
{
    size_t edges = (size_t)spec->shard_count + 1;
    ucm_layout *layout =
        UCM_SYS_POINTER(calloc, 1,
                        sizeof *layout + (segments + edges) * sizeof(uint64_t) +
                            edges * (sizeof(uint32_t) + sizeof(struct ucm_shard_shape)) +
                            spec->part_count * sizeof(struct ucm_part));
    if (!layout)
        return UCM_OUT_OF_MEMORY();
    atomic_init(&layout->handle_kind, UCM_HANDLE_LAYOUT);
    atomic_init(&layout->references, 1);
    layout->format = UCM_RECORD_FORMAT;
    layout->part_count = spec->part_count;
    layout->record_blocks = spec->record_blocks;
    layout->shard_count = spec->shard_count;
    layout->segment_bytes = (uint64_t *)(layout + 1);
    layout->shard_offset = layout->segment_bytes + segments;
    layout->first_segment = (uint32_t *)(layout->shard_offset + edges);
    layout->parts = (struct ucm_part *)(layout->first_segment + edges);
    layout->shapes = (struct ucm_shard_shape *)(layout->parts + spec->part_count);
    memcpy(layout->parts, spec->parts, spec->part_count * sizeof(struct ucm_part));

    uint32_t segment = 0;
    uint64_t offset = 0;
    for (uint32_t shard = 0; shard < spec->shard_count; shard++) {
        for (uint32_t i = 0; i < spec->shard_segments[shard]; i++, segment++) {
            layout->segment_bytes[segment] = spec->segment_bytes[segment] / over * times;
            offset += layout->segment_bytes[segment];
        }
        layout->first_segment[shard + 1] = segment;
        layout->shard_offset[shard + 1] = offset;
    }
    *out = layout;
    return 0;
}

/* The parts of so many heads that overlap the spec's. Returns 0 if they are too many. */
static uint32_t list_overlaps(const struct ucm_layout_spec *spec, uint32_t heads,
                              struct ucm_part *parts)
{
    uint32_t count = 0;
    for (const struct ucm_part *own = spec->parts; own < spec->parts + spec->part_count; own++) {
        struct ucm_part part = *own;
        part.heads = heads;
        for (part.first_head -= own->first_head % heads;
             part.first_head < own->first_head + own->heads; part.first_head += heads) {
            if (count > 0 && memcmp(&parts[count - 1], &part, sizeof part) == 0)
                continue;
            if (count == UCM_MAX_PARTS)
                return 0;
            parts[count++] = part;
        }
    }
    return count;
}

struct origin {
    uint32_t format, secret;
};

static int add_split(const struct ucm_layout_spec *spec, size_t segments, uint32_t times,
                     uint32_t over, struct origin origin, ucm_layout **last)
{
    int rc = make_layout(spec, segments, times, over, &(*last)->next_split);
    if (rc == 0) {
        *last = (*last)->next_split;
        (*last)->format = origin.format;
        (*last)->secret = origin.secret;
    }
    return rc;
}

static int add_head_splits(const struct ucm_layout_spec *spec, size_t segments,
                           struct origin origin, const ucm_layout *layout, ucm_layout **last)
{
    const struct ucm_part *own = spec->parts;
    uint64_t head_bytes = layout->shard_offset[layout->shard_count] / own->heads;
    struct ucm_part parts[UCM_MAX_PARTS];
    struct ucm_layout_spec split = *spec;
    split.parts = parts;
    int rc = 0;
    for (uint32_t heads = own->total_heads; heads > 0 && rc == 0; heads--)
        if (heads != own->heads && own->total_heads % heads == 0 &&
            head_bytes * heads <= UCM_MAX_RECORD_BYTES / spec->record_blocks &&
            (split.part_count = list_overlaps(spec, heads, parts)) > 0)
            rc = add_split(&split, segments, heads, own->heads, origin, last);
    return rc;
}

static int add_splits(const struct ucm_layout_spec *spec, size_t segments, ucm_layout *layout)
{
    ucm_layout *last = layout;
    int rc = 0;
    static const struct origin origins[] = {{UCM_RECORD_FORMAT, 0}, {UCM_RECORD_FORMAT, 1}, {1, 0}};
    for (size_t i = 0; i < UCM_COUNT(origins) && rc == 0; i++) {
        if (i > 0)
            rc = add_split(spec, segments, 1, 1, origins[i], &last);
        if (rc == 0 && spec->heads_are_runs)
            rc = add_head_splits(spec, segments, origins[i], layout, &last);
    }
    return rc;
}

static void set_shapes(const struct ucm_layout_spec *spec, ucm_layout *layout)
{
    for (uint32_t shard = 0; shard < spec->shard_count; shard++)
        layout->shapes[shard] = ucm_codec_shape(
            spec->shard_shapes ? spec->shard_shapes[shard] : (struct ucm_shard_shape){0},
            spec->shard_segments[shard], ucm_shard_bytes(layout, shard));
}

int ucm_layout_create(const struct ucm_layout_spec *given, ucm_layout **out)
{
    if (!UCM_VALID_PTR(out))
        return UCM_FAIL(EINVAL, "out is NULL or misaligned");
    if (!UCM_VALID_PTR(given) || given->size < offsetof(struct ucm_layout_spec, shard_shapes))
        return UCM_FAIL(
            EINVAL,
            "the spec is NULL or misaligned, or its size is not sizeof(struct ucm_layout_spec)");
    struct ucm_layout_spec spec = {0};
    memcpy(&spec, given, ucm_min(given->size, sizeof spec));
    size_t segments = 0;
    int rc = check_spec(&spec, &segments);
    if (rc == 0 && spec.heads_are_runs)
        rc = check_heads(&spec, segments);
    ucm_layout *layout = NULL;
    if (rc == 0)
        rc = make_layout(&spec, segments, 1, 1, &layout);
    if (rc == 0)
        rc = add_splits(&spec, segments, layout);
    if (rc != 0) {
        ucm_layout_release(layout);
        return rc;
    }
    set_shapes(&spec, layout);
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
    while (layout && atomic_fetch_sub(&layout->references, 1) == 1) {
        struct ucm_layout *next = layout->next_split;
        free(layout);
        layout = next;
    }
}

void ucm_layout_free(ucm_layout *layout)
{
    if (!ucm_is_handle(layout, UCM_HANDLE_LAYOUT))
        return;
    atomic_store(&layout->handle_kind, UCM_HANDLE_NONE);
    ucm_layout_release(layout);
}
