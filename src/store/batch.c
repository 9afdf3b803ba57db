#include "store/batch.h"

#include "base/error.h"
#include "record/layout.h"

/* Checking every address would cost more than the copy. A bad one is usually an extreme. */
static int check_extremes(struct ucm_device *device, const struct ucm_batch *batch, size_t row)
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
    if (!UCM_VALID_ARRAY(batch->addresses, batch->address_count))
        return UCM_FAIL(EINVAL, "addresses is NULL or misaligned");
    return check_extremes(device, batch, row);
}

static int check(const struct ucm_store *store, enum ucm_task_kind kind,
                 const struct ucm_batch *batch)
{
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

    bool fetches = kind == UCM_TASK_PREFETCH || kind == UCM_TASK_PIN;
    if (!fetches && !ucm_moves_bytes(kind))
        return 0;
    if (batch->layout->part_count != 1 || batch->layout->shard_count == 0)
        return UCM_FAIL(EINVAL, "this task needs a layout with shards and exactly one part");
    if (fetches)
        return store->cache ? 0
                            : UCM_FAIL(EINVAL, "this store has no Cache to prefetch or pin "
                                               "in: see store_pipeline and the log");
    if (!store->device)
        return UCM_FAIL(EINVAL, "this store was opened for lookups alone: give it a device");
    if (kind == UCM_TASK_DUMP && batch->position % batch->layout->record_blocks != 0)
        return UCM_FAIL(EINVAL, "a dump must start at a multiple of record_blocks");
    bool is_whole = batch->first_shard == 0 &&
                    (batch->shard_count == 0 || batch->shard_count == batch->layout->shard_count);
    if (kind == UCM_TASK_DUMP && (batch->flags & UCM_HAND_OFF) && !is_whole)
        return UCM_FAIL(EINVAL, "a hand-off needs all the shards of its blocks in one batch");
    return check_addresses(store->device, batch);
}

int ucm_batch_read(const struct ucm_store *store, enum ucm_task_kind kind,
                   const struct ucm_batch *given, struct ucm_batch *out)
{
    if (!ucm_batch_is_readable(given))
        return UCM_FAIL(
            EINVAL, "the batch is NULL or misaligned, or its size is not sizeof(struct ucm_batch)");
    struct ucm_batch batch = {0};
    memcpy(&batch, given, ucm_min(given->size, sizeof batch));
    int rc = check(store, kind, &batch);
    if (rc == 0)
        *out = batch;
    return rc;
}
