#include "store/ops/fetch.h"

#include "base/log.h"
#include "base/runs.h"
#include "base/sys.h"
#include "base/util.h"
#include "record/buffer.h"
#include "store/metrics.h"
#include "store/ops/cells.h"

#include <stdlib.h>

struct fetch {
    struct ucm_read read;
    const struct ucm_span *span;
    const struct ucm_record_buffer *buffer;
    struct ucm_shape shape;
    bool has_header;
    struct ucm_cell_range left;
    uint32_t *expected, *found; /* checksums, by cell */
};

/* The check shares its pass with the copy, so a bad cell is already with the engine. Some attention
 * kernels multiply unused slots by zero, where a stray NaN would spread: leave zeros instead. */
static int zero_cells(const struct fetch *fetch, struct ucm_cell_range range)
{
    size_t offset = ucm_cell_offset(&fetch->shape, range.first);
    ucm_buffer_zero(fetch->buffer, offset, ucm_cell_offset(&fetch->shape, range.end) - offset);
    ucm_copy_cells(fetch->span, fetch->buffer, range, NULL);
    return -EBADMSG;
}

static int verify_and_copy(struct fetch *fetch, uint64_t end)
{
    if (!fetch->has_header) {
        if (end < fetch->shape.header_bytes)
            return 0;
        int rc =
            ucm_record_open(fetch->buffer, &fetch->shape, &fetch->span->refs->key, fetch->expected);
        if (rc < 0)
            return rc;
        fetch->has_header = true;
    }
    struct ucm_cell_range whole = {fetch->left.first, fetch->left.first};
    while (whole.end < fetch->left.end && ucm_cell_offset(&fetch->shape, whole.end + 1) <= end)
        whole.end++;
    fetch->left.first = whole.end;

    /* The task must not end between a bad copy and its zeroing. */
    int rc = ucm_task_enter(fetch->span->task);
    if (rc < 0)
        return rc;
    rc = ucm_copy_cells(fetch->span, fetch->buffer, whole, fetch->found);
    if (rc == 0 && memcmp(fetch->found + whole.first, fetch->expected + whole.first,
                          (whole.end - whole.first) * sizeof(uint32_t)) != 0)
        rc = zero_cells(fetch, whole);
    ucm_task_leave(fetch->span->task);
    return rc;
}

static int landed(struct ucm_read *read, uint64_t end)
{
    int rc = verify_and_copy(UCM_CONTAINER(read, struct fetch, read), end);
    read->refused = rc < 0;
    return rc;
}

static int read_range(struct ucm_lower *lower, struct fetch *fetch, size_t start, size_t end)
{
    struct iovec *runs = UCM_SYS_POINTER(calloc, fetch->buffer->run_count, sizeof *runs);
    if (!runs)
        return -ENOMEM;
    struct ucm_runs_cursor cursor = {fetch->buffer->runs, start};
    size_t count = 0;
    for (size_t at = start; at < end; at += runs[count++].iov_len)
        runs[count] = ucm_runs_next(&cursor, end - at);
    fetch->read.runs = runs;
    fetch->read.run_count = count;
    fetch->read.offset = start;
    int rc = ucm_lower_read(lower, &fetch->span->refs->key, &fetch->read);
    free(runs);
    return rc;
}

static int read_shards(struct ucm_lower *lower, struct fetch *fetch)
{
    fetch->left = ucm_span_cells(fetch->span);
    size_t start = ucm_cell_offset(&fetch->shape, fetch->left.first);
    size_t end = ucm_round_up(ucm_cell_offset(&fetch->shape, fetch->left.end), UCM_IO_ALIGNMENT);
    start -= start % UCM_IO_ALIGNMENT;
    int rc = read_range(lower, fetch, 0, fetch->shape.header_bytes);
    return rc < 0 || start == end ? rc : read_range(lower, fetch, start, end);
}

static int read_whole(struct ucm_lower *lower, struct fetch *fetch)
{
    fetch->left = (struct ucm_cell_range){0, fetch->shape.cells};
    return read_range(lower, fetch, 0, fetch->shape.bytes);
}

static int count_damage(struct ucm_store *store, const char *tier_name, const ucm_id *key)
{
    ucm_count_damaged(store, tier_name);
    UCM_WARN_LIMITED("record %s in %s is damaged: dropping it, to be computed again",
                     ucm_id_hex(key).text, tier_name);
    return -EBADMSG;
}

static int read_from(struct ucm_store *store, size_t index, struct fetch *fetch)
{
    struct ucm_lower *lower = &store->lowers[index];
    const ucm_id *key = &fetch->span->refs->key;
    fetch->has_header = false;
    fetch->read.step_bytes =
        lower->tier->ops->reads_in_any_order ? fetch->shape.bytes : store->read_step_bytes;
    bool whole = fetch->buffer->cache || index > 0 || ucm_task_has_all_shards(fetch->span->task);
    int rc = whole ? read_whole(lower, fetch) : read_shards(lower, fetch);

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
        ucm_cache_mark_checked(store->cache, buffer);
    if (rc != -EBADMSG)
        return rc;
    store->cache->ops->remove(store->cache, &span->refs->key);
    return count_damage(store, ucm_tier_kind_name(UCM_TIER_CACHE), &span->refs->key);
}

int ucm_fetch(const struct ucm_span *span, const struct ucm_record_buffer *buffer)
{
    struct ucm_store *store = span->task->store;
    struct fetch fetch = {
        .read.landed = landed,
        .span = span,
        .buffer = buffer,
        .shape = ucm_span_shape(span),
    };
    fetch.expected = UCM_SYS_POINTER(calloc, 2 * fetch.shape.cells, sizeof(uint32_t));
    if (!fetch.expected)
        return -ENOMEM;
    fetch.found = fetch.expected + fetch.shape.cells;

    int result = -ENOENT;
    for (size_t index = 0; index < store->lower_count && result < 0; index++) {
        int rc = read_from(store, index, &fetch);
        if (rc != -ENOENT)
            result = rc < 0 ? rc : (int)index;
    }
    free(fetch.expected);
    return result;
}
