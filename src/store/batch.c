/* From the caller's batch to a task's spans. */
#include "base/arguments.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/sys.h"
#include "base/util.h"
#include "store/task.h"
#include "store/use_counts.h"
#include "tier/evict/evict.h"

#include <stdlib.h>

static bool moves_bytes(enum ucm_task_kind kind)
{
    return kind == UCM_TASK_LOAD || kind == UCM_TASK_DUMP;
}

/* Asking about every address would cost more than the copy. A wild one is mostly an extreme. */
static int check_reach(struct ucm_device *device, const struct ucm_batch *batch, size_t row)
{
    const uint64_t *bytes =
        batch->layout->segment_bytes + batch->layout->first_segment[batch->first_shard];
    size_t lowest = 0, highest = 0;
    uint64_t last_byte = 0;
    for (size_t i = 0, segment = 0; i < batch->address_count; i++, segment++) {
        segment = segment == row ? 0 : segment;
        uint64_t address = batch->addresses[i];
        if (address == 0)
            return UCM_FAIL(EINVAL, "address %zu is null", i);
        if (address < batch->addresses[lowest])
            lowest = i;
        uint64_t last = address + ucm_min(bytes[segment] - 1, UINT64_MAX - address);
        if (last > last_byte) {
            last_byte = last;
            highest = i;
        }
    }
    if (batch->address_count == 0 || !device->ops->has_memory_at)
        return 0;
    bool low_is_there = device->ops->has_memory_at(batch->addresses[lowest]);
    if (low_is_there && device->ops->has_memory_at(last_byte))
        return 0;
    return UCM_FAIL(EINVAL,
                    "address %zu does not lie in this process's memory: check the store's device",
                    low_is_there ? highest : lowest);
}

static int check_addresses(struct ucm_device *device, const struct ucm_batch *batch)
{
    const struct ucm_layout *layout = batch->layout;
    if (batch->first_shard >= layout->shard_count ||
        batch->shard_count > layout->shard_count - batch->first_shard)
        return UCM_FAIL(EINVAL, "the batch wants shard %llu, but a block has %u",
                        (unsigned long long)batch->first_shard + ucm_max(batch->shard_count, 1) - 1,
                        layout->shard_count);
    uint32_t end =
        batch->shard_count ? batch->first_shard + batch->shard_count : layout->shard_count;
    size_t row = layout->first_segment[end] - layout->first_segment[batch->first_shard];
    if (batch->address_count != batch->count * row)
        return UCM_FAIL(EINVAL, "%zu blocks of %zu segments need %zu addresses, not %zu",
                        batch->count, row, batch->count * row, batch->address_count);
    if (!UCM_POINTS_IF_ANY(batch->addresses, batch->address_count))
        return UCM_FAIL(EINVAL, "addresses is NULL or misaligned");
    return check_reach(device, batch, row);
}

static int check_batch(const struct ucm_task *task, const struct ucm_batch *batch)
{
    if (!UCM_POINTS(batch) || batch->size < sizeof *batch)
        return UCM_FAIL(
            EINVAL, "the batch is NULL or misaligned, or its size is not sizeof(struct ucm_batch)");
    if (!ucm_is_handle(batch->layout, UCM_HANDLE_LAYOUT))
        return UCM_FAIL(EINVAL, "the batch's layout is NULL, freed, or not from ucm_layout_create");
    if (!batch->ids && batch->count > 0)
        return UCM_FAIL(EINVAL, "the batch's ids are NULL");
    if (batch->count > UCM_MAX_BATCH_BLOCKS || batch->position > INT32_MAX)
        return UCM_FAIL(EINVAL, "a batch holds %d blocks at most, from a position below 2^31",
                        UCM_MAX_BATCH_BLOCKS);
    if (batch->used_at_ns > INT64_MAX)
        return UCM_FAIL(EINVAL, "used_at_ns is not a time");
    if (batch->flags & ~(uint64_t)UCM_HAND_OFF)
        return UCM_FAIL(EINVAL, "the batch's flags have an unknown bit: give 0 or UCM_HAND_OFF");

    bool fetches = task->kind == UCM_TASK_PREFETCH || task->kind == UCM_TASK_PIN;
    if (!fetches && !moves_bytes(task->kind))
        return 0;
    if (batch->layout->part_count != 1 || batch->layout->shard_count == 0)
        return UCM_FAIL(EINVAL, "this task needs a layout with shards and exactly one part");
    if (fetches)
        return task->store->cache ? 0
                                  : UCM_FAIL(EINVAL, "this store has no Cache to prefetch or pin "
                                                     "in: see store_pipeline and the log");
    if (!task->store->device)
        return UCM_FAIL(EINVAL, "this store was opened for lookups alone: give it a device");
    if (task->kind == UCM_TASK_DUMP && batch->position % batch->layout->record_blocks != 0)
        return UCM_FAIL(EINVAL, "a dump must start at a multiple of record_blocks");
    bool is_whole = batch->first_shard == 0 &&
                    (batch->shard_count == 0 || batch->shard_count == batch->layout->shard_count);
    if (task->kind == UCM_TASK_DUMP && (batch->flags & UCM_HAND_OFF) && !is_whole)
        return UCM_FAIL(EINVAL, "a hand-off needs all the shards of its blocks in one batch");
    return check_addresses(task->store->device, batch);
}

static void *copy_array(const void *items, size_t count, size_t size)
{
    void *copy = UCM_SYS_POINTER(malloc, count * size + 1);
    if (copy && count > 0)
        memcpy(copy, items, count * size);
    return copy;
}

static void cut_into_spans(struct ucm_task *task)
{
    const struct ucm_batch *batch = &task->batch;
    const struct ucm_layout *layout = task->layout;
    uint64_t record = batch->position / layout->record_blocks;
    uint32_t skipped = (uint32_t)(batch->position % layout->record_blocks);
    struct ucm_record_ref *ref = task->refs;
    struct ucm_record_name names[UCM_MAX_SHORT_FIELDS];
    size_t named = 0;
    for (size_t first = 0, i = 0; first < batch->count; first += task->spans[i++].count) {
        uint32_t count = (uint32_t)ucm_min(layout->record_blocks - skipped, batch->count - first);
        struct ucm_span *span = &task->spans[i];
        span->task = task;
        span->refs = ref;
        span->first = first;
        span->count = count;
        span->skipped = skipped;
        for (uint32_t part = 0; part < layout->part_count; part++, ref++) {
            ref->rank = ucm_rank((int64_t)batch->used_at_ns, record + i);
            names[named++] = (struct ucm_record_name){batch->ids[first + count - 1],
                                                      layout->parts[part], skipped + count};
            if (named == UCM_COUNT(names)) {
                ucm_record_keys(names, named, ref + 1 - named);
                named = 0;
            }
        }
        task->span_count++;
        skipped = 0;
    }
    if (named > 0)
        ucm_record_keys(names, named, ref - named);
}

int ucm_task_take_batch(struct ucm_task *task, const struct ucm_batch *given)
{
    int rc = check_batch(task, given);
    if (rc < 0)
        return rc;
    struct ucm_batch *batch = &task->batch;
    *batch = *given;
    task->layout = ucm_layout_retain(given->layout);
    if (!moves_bytes(task->kind)) {
        batch->first_shard = batch->shard_count = 0;
        batch->address_count = 0;
    }
    if (batch->shard_count == 0)
        batch->shard_count = task->layout->shard_count - batch->first_shard;
    int64_t now = ucm_wall_time();
    if (batch->used_at_ns == 0 || (int64_t)batch->used_at_ns > now + UCM_CLOCK_TOLERANCE)
        batch->used_at_ns = (uint64_t)now;

    size_t most_spans = batch->count / task->layout->record_blocks + 2;
    batch->ids = copy_array(given->ids, batch->count, sizeof(ucm_id));
    batch->addresses = copy_array(given->addresses, batch->address_count, sizeof(uint64_t));
    task->results = UCM_SYS_POINTER(calloc, batch->count + 1, sizeof *task->results);
    task->spans = UCM_SYS_POINTER(calloc, most_spans, sizeof *task->spans);
    task->refs = UCM_SYS_POINTER(calloc, most_spans * task->layout->part_count, sizeof *task->refs);
    if (!batch->ids || !batch->addresses || !task->results || !task->spans || !task->refs)
        return UCM_OUT_OF_MEMORY();
    for (size_t i = 0; i < batch->count; i++)
        task->results[i] = -EINPROGRESS;

    struct ucm_device *device = task->store->device;
    if (moves_bytes(task->kind) && device->ops->make_fence)
        rc = device->ops->make_fence(device, batch->stream, batch->event, &task->fence);
    if (rc < 0)
        return rc;
    cut_into_spans(task);
    ucm_task_count_uses(task);
    return 0;
}
