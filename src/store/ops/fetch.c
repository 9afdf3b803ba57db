#include "store/ops/fetch.h"

#include "base/error.h"
#include "base/log.h"
#include "base/sys.h"
#include "base/util.h"
#include "record/buffer.h"
#include "store/ops/cells.h"

#include <stdlib.h>

struct arrival {
    struct ucm_read read;
    const struct ucm_span *span;
    const struct ucm_record_buffer *buffer;
    struct ucm_shape shape;
    bool has_header;
    struct ucm_cell_range left;
    uint32_t *stated, *found; /* checksums, by cell */
};

/* The check shares its pass with the copy, so a bad cell is already with the engine. Some attention
 * kernels multiply unused slots by zero, where a stray NaN would spread: leave zeros instead. */
static int scrub(const struct arrival *arrival, struct ucm_cell_range range)
{
    size_t offset = ucm_cell_offset(&arrival->shape, range.first);
    ucm_buffer_zero(arrival->buffer, offset, ucm_cell_offset(&arrival->shape, range.end) - offset);
    ucm_copy_cells(arrival->span, arrival->buffer, range, NULL);
    return -EBADMSG;
}

static int pass_on(struct arrival *arrival, uint64_t end)
{
    if (!arrival->has_header) {
        if (end < arrival->shape.header_bytes)
            return 0;
        int rc = ucm_record_open(arrival->buffer, &arrival->shape, &arrival->span->refs->key,
                                 arrival->stated);
        if (rc < 0)
            return rc;
        arrival->has_header = true;
    }
    struct ucm_cell_range whole = {arrival->left.first, arrival->left.first};
    while (whole.end < arrival->left.end && ucm_cell_offset(&arrival->shape, whole.end + 1) <= end)
        whole.end++;
    arrival->left.first = whole.end;

    /* The task must not end between a bad copy and its scrubbing. */
    int rc = ucm_task_enter(arrival->span->task);
    if (rc < 0)
        return rc;
    rc = ucm_copy_cells(arrival->span, arrival->buffer, whole, arrival->found);
    if (rc == 0 && memcmp(arrival->found + whole.first, arrival->stated + whole.first,
                          (whole.end - whole.first) * sizeof(uint32_t)) != 0)
        rc = scrub(arrival, whole);
    ucm_task_leave(arrival->span->task);
    return rc;
}

static int landed(struct ucm_read *read, uint64_t end)
{
    int rc = pass_on(UCM_CONTAINER(read, struct arrival, read), end);
    read->refused = rc < 0;
    return rc;
}

static int read_range(struct ucm_lower *lower, struct arrival *arrival, size_t start, size_t end)
{
    struct iovec *runs = UCM_SYS_POINTER(calloc, arrival->buffer->run_count, sizeof *runs);
    if (!runs)
        return -ENOMEM;
    struct ucm_buffer_cursor cursor = {.run = arrival->buffer->runs};
    size_t count = 0;
    for (size_t at = start; at < end; at += runs[count++].iov_len)
        runs[count] = ucm_buffer_span(&cursor, at, end - at);
    arrival->read.runs = runs;
    arrival->read.run_count = count;
    arrival->read.offset = start;
    int rc = ucm_lower_read(lower, &arrival->span->refs->key, &arrival->read);
    free(runs);
    return rc;
}

static int read_shards(struct ucm_lower *lower, struct arrival *arrival)
{
    arrival->left = ucm_span_cells(arrival->span);
    size_t start = ucm_cell_offset(&arrival->shape, arrival->left.first);
    size_t end =
        ucm_round_up(ucm_cell_offset(&arrival->shape, arrival->left.end), UCM_IO_ALIGNMENT);
    start -= start % UCM_IO_ALIGNMENT;
    int rc = read_range(lower, arrival, 0, arrival->shape.header_bytes);
    return rc < 0 || start == end ? rc : read_range(lower, arrival, start, end);
}

static int read_whole(struct ucm_lower *lower, struct arrival *arrival)
{
    arrival->left = (struct ucm_cell_range){0, arrival->shape.cells};
    return read_range(lower, arrival, 0, arrival->shape.bytes);
}

static int count_damage(struct ucm_store *store, const char *tier_name, const ucm_id *key)
{
    ucm_count_damaged(store, tier_name);
    UCM_WARN_LIMITED("record %s in %s is damaged: dropping it, to be computed again",
                     ucm_id_hex(key).text, tier_name);
    return -EBADMSG;
}

static int read_from(struct ucm_store *store, size_t index, struct arrival *arrival)
{
    struct ucm_lower *lower = &store->lowers[index];
    const ucm_id *key = &arrival->span->refs->key;
    arrival->has_header = false;
    arrival->read.step_bytes =
        lower->tier->ops->reads_in_any_order ? arrival->shape.bytes : store->read_step_bytes;
    bool whole =
        arrival->buffer->cache || index > 0 || ucm_task_has_all_shards(arrival->span->task);
    int rc = whole ? read_whole(lower, arrival) : read_shards(lower, arrival);

    if (rc == -EBADMSG || rc == -ENODATA) {
        ucm_lower_remove(lower, key);
        return count_damage(store, lower->stage.name, key);
    }
    if (rc == -EMEDIUMTYPE)
        UCM_WARN_LIMITED("load kv cache failed: record %s in %s (stored with other shard sizes)",
                         ucm_id_hex(key).text, lower->stage.name);
    return rc;
}

int ucm_check_adopted(const struct ucm_span *span, const struct ucm_record_buffer *buffer)
{
    struct ucm_store *store = span->task->store;
    struct ucm_shape shape = ucm_span_shape(span);
    int rc = ucm_record_verify(buffer, &shape, &span->refs->key);
    if (rc == 0)
        ucm_cache_ops(store)->mark_checked(store->cache, buffer);
    if (rc != -EBADMSG)
        return rc;
    store->cache->ops->remove(store->cache, &span->refs->key);
    return count_damage(store, ucm_tier_kind_name(UCM_TIER_CACHE), &span->refs->key);
}

int ucm_fetch(const struct ucm_span *span, const struct ucm_record_buffer *buffer)
{
    struct ucm_store *store = span->task->store;
    struct arrival arrival = {
        .read.landed = landed,
        .span = span,
        .buffer = buffer,
        .shape = ucm_span_shape(span),
    };
    arrival.stated = UCM_SYS_POINTER(calloc, 2 * arrival.shape.cells, sizeof(uint32_t));
    if (!arrival.stated)
        return -ENOMEM;
    arrival.found = arrival.stated + arrival.shape.cells;

    int result = -ENOENT;
    for (size_t index = 0; index < store->lower_count && result < 0; index++) {
        int rc = read_from(store, index, &arrival);
        if (rc != -ENOENT)
            result = rc < 0 ? rc : (int)index;
    }
    free(arrival.stated);
    return result;
}
