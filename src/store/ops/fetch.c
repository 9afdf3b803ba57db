/* A raw record is read straight into its buffer. Any other is read into a ring, and unpacked from
 * there a step at a time. Only its header tells which it is, and how long. */
#include "store/ops/fetch.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/runs.h"
#include "base/sys.h"
#include "base/util.h"
#include "store/metrics.h"
#include "store/ops/cells.h"
#include "store/ops/unpacker.h"

#include <stdlib.h>

#define STOP_READING (-EALREADY)
#define EXPIRED (-EKEYEXPIRED)

struct fetch {
    struct ucm_read read;
    const struct ucm_span *span;
    const struct ucm_record_buffer *buffer;
    struct ucm_shape shape;
    uint32_t *found; /* checksums, by cell */

    /* Of the tier that is being read. */
    struct ucm_lower *lower;
    uint64_t read_end;
    uint32_t first_shard, end_shard;
    struct ucm_cell_range left;
    struct ucm_header header; /* with no shards until it has landed */
    struct ucm_unpacker unpacker;
};

static bool is_unpacking(const struct fetch *fetch)
{
    return fetch->unpacker.ring.record.runs != NULL;
}

static const struct ucm_record_buffer *landing_buffer(const struct fetch *fetch)
{
    return is_unpacking(fetch) ? &fetch->unpacker.ring.record : fetch->buffer;
}

/* The check shares its pass with the copy, so a bad cell is already with the engine. Some attention
 * kernels multiply unused slots by zero, where a stray NaN would spread: leave zeros instead. */
static int zero_cells(const struct fetch *fetch, struct ucm_cell_range range)
{
    size_t offset = ucm_cell_offset(&fetch->shape, range.first);
    ucm_buffer_zero(fetch->buffer, offset, ucm_cell_offset(&fetch->shape, range.end) - offset);
    ucm_copy_cells(fetch->span, fetch->buffer, range, NULL);
    return -EBADMSG;
}

/* The cells that end by this offset in the raw record. */
static int verify_and_copy(struct fetch *fetch, uint64_t end)
{
    struct ucm_cell_range whole = {fetch->left.first, fetch->left.first};
    while (whole.end < fetch->left.end && ucm_cell_offset(&fetch->shape, whole.end + 1) <= end)
        whole.end++;
    fetch->left.first = whole.end;

    /* The task must not end between a bad copy and its zeroing. */
    int rc = ucm_task_enter(fetch->span->task);
    if (rc < 0)
        return rc;
    rc = ucm_copy_cells(fetch->span, fetch->buffer, whole, fetch->found);
    if (rc == 0 && memcmp(fetch->found + whole.first, fetch->header.checksums + whole.first,
                          (whole.end - whole.first) * sizeof(uint32_t)) != 0)
        rc = zero_cells(fetch, whole);
    ucm_task_leave(fetch->span->task);
    return rc;
}

static int begin_unpacking(struct fetch *fetch)
{
    return ucm_unpacker_begin(&fetch->unpacker, &fetch->header, fetch->first_shard,
                              fetch->end_shard, fetch->buffer);
}

static int unpack(struct fetch *fetch, uint64_t end)
{
    for (int more = 1; more > 0;) {
        more = ucm_unpack(&fetch->unpacker, end, fetch->span->task->store->decode_step_bytes);
        int rc = more < 0 ? more : verify_and_copy(fetch, fetch->unpacker.decoder.raw_at);
        if (rc < 0)
            return rc;
    }
    /* That saves a file a read, but would cost a remote tier its connection. */
    bool stops =
        ucm_unpacker_is_done(&fetch->unpacker) && !fetch->lower->tier->ops->reads_in_any_order;
    return stops ? STOP_READING : 0;
}

/* Its key depends on the codec and the secret, so a record that has others is not what it claims.
 */
static int check_label(struct fetch *fetch)
{
    const struct ucm_store *store = fetch->span->task->store;
    struct ucm_header *header = &fetch->header;
    enum ucm_codec codec = header->label.compression;
    if ((ucm_codec_is_lossy(codec) && codec != store->compression) ||
        header->is_encrypted != (store->keyring.count > 0))
        return -EBADMSG;
    int rc = header->is_encrypted
                 ? ucm_cipher_open(&fetch->unpacker.cipher, &store->keyring, header)
                 : 0;
    if (rc < 0)
        return rc == -ENOKEY ? -EBADMSG : rc;
    return ucm_is_expired(header->label.created_at_ns, ucm_wall_time(), store->max_age_ns) ? EXPIRED
                                                                                           : 0;
}

static int open_header(struct fetch *fetch)
{
    const struct ucm_span *span = fetch->span;
    int rc =
        ucm_record_open(landing_buffer(fetch), &fetch->shape, &span->refs->key, &fetch->header);
    if (rc < 0 || (rc = check_label(fetch)) < 0) {
        ucm_header_free(&fetch->header);
        return rc;
    }
    bool is_raw = ucm_header_is_raw(&fetch->header);
    if (fetch->header.format > 1)
        atomic_store(&span->task->layout->latest_was_raw, is_raw);
    if (is_unpacking(fetch))
        return begin_unpacking(fetch);
    return is_raw || fetch->read_end == fetch->header.bytes ? 0 : STOP_READING;
}

static int landed(struct ucm_read *read, uint64_t end)
{
    struct fetch *fetch = UCM_CONTAINER(read, struct fetch, read);
    int rc = !fetch->header.shards && end >= fetch->shape.header_bytes ? open_header(fetch) : 0;
    if (rc == 0 && fetch->header.shards)
        rc = is_unpacking(fetch) ? unpack(fetch, end) : verify_and_copy(fetch, end);
    read->refused = rc < 0;
    return rc;
}

static int read_range(struct fetch *fetch, size_t start, size_t end)
{
    const struct ucm_record_buffer *buffer = landing_buffer(fetch);
    struct iovec *runs = UCM_SYS_POINTER(calloc, buffer->run_count, sizeof *runs);
    if (!runs)
        return -ENOMEM;
    struct ucm_runs_cursor cursor = {buffer->runs, start};
    size_t count = 0;
    for (size_t at = start; at < end; at += runs[count++].iov_len)
        runs[count] = ucm_runs_next(&cursor, end - at);
    fetch->read.runs = runs;
    fetch->read.run_count = count;
    fetch->read.offset = start;
    fetch->read_end = end;
    int rc = ucm_lower_read(fetch->lower, &fetch->span->refs->key, &fetch->read);
    free(runs);
    bool is_whole = ucm_unpacker_is_done(&fetch->unpacker);
    return rc == STOP_READING || (rc == -ENODATA && is_whole) ? 0 : rc;
}

static int open_unpacker(struct fetch *fetch)
{
    return ucm_unpacker_open(&fetch->unpacker, fetch->span, fetch->read.step_bytes);
}

static int read_shards(struct fetch *fetch)
{
    size_t start = ucm_stored_offset(&fetch->header, fetch->first_shard);
    size_t end = ucm_stored_offset(&fetch->header, fetch->end_shard);
    if (!ucm_header_is_raw(&fetch->header)) {
        int rc = open_unpacker(fetch);
        if (rc < 0 || (rc = begin_unpacking(fetch)) < 0)
            return rc;
        start = fetch->unpacker.first_byte;
        end = fetch->unpacker.end_byte;
    }
    start -= start % UCM_IO_ALIGNMENT;
    end = ucm_round_up(end, UCM_IO_ALIGNMENT);
    return start == end ? verify_and_copy(fetch, end) : read_range(fetch, start, end);
}

/* Users' tiers and Mooncake need not pass on a record that is shorter than the read. */
static bool can_ask_for_too_much(const struct ucm_lower *lower)
{
    return lower->stage.kind != UCM_TIER_MODULE && lower->stage.kind != UCM_TIER_BRIDGE;
}

/* One read saves a round trip. It asks for the most, and guesses where the bytes belong. */
static int read_record(struct fetch *fetch, bool is_whole)
{
    bool is_raw = fetch->shape.layout->format == 1;
    bool at_once = is_whole && (is_raw || can_ask_for_too_much(fetch->lower));
    is_raw |= atomic_load(&fetch->span->task->layout->latest_was_raw);
    int rc = at_once && !is_raw ? open_unpacker(fetch) : 0;
    size_t end = at_once ? fetch->shape.bytes : fetch->shape.header_bytes;
    if (rc == 0)
        rc = read_range(fetch, 0, is_unpacking(fetch) ? ucm_most_stored_bytes(fetch->span) : end);
    if (rc == 0 && !fetch->header.shards) /* the tier never said that it had landed */
        rc = -EIO;
    if (rc == 0 && !is_unpacking(fetch) && !(at_once && ucm_header_is_raw(&fetch->header)))
        rc = read_shards(fetch);
    if (rc == 0 && fetch->left.first < fetch->left.end)
        rc = -EBADMSG;
    if (rc == 0 && is_whole && is_unpacking(fetch)) {
        ucm_header_make_raw(&fetch->header);
        ucm_record_finish(fetch->buffer, &fetch->header);
    }
    return rc;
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
    struct ucm_lower *lower = fetch->lower = &store->lowers[index];
    const struct ucm_batch *batch = &fetch->span->task->batch;
    const ucm_id *key = &fetch->span->refs->key;
    fetch->read.step_bytes = lower->tier->ops->reads_in_any_order
                                 ? ucm_most_stored_bytes(fetch->span)
                                 : store->read_step_bytes;
    bool whole = fetch->buffer->cache || index > 0 || ucm_task_has_all_shards(fetch->span->task);
    fetch->first_shard = whole ? 0 : batch->first_shard;
    fetch->end_shard =
        whole ? fetch->shape.layout->shard_count : batch->first_shard + batch->shard_count;
    fetch->left = (struct ucm_cell_range){(size_t)fetch->first_shard * fetch->shape.blocks,
                                          (size_t)fetch->end_shard * fetch->shape.blocks};
    int rc = read_record(fetch, whole);
    ucm_unpacker_close(store, &fetch->unpacker);
    ucm_header_free(&fetch->header);

    if (rc == EXPIRED) {
        ucm_lower_remove(lower, key);
        return -ENOENT;
    }
    if (rc == -EBADMSG || rc == -ENODATA) {
        ucm_lower_remove(lower, key);
        return count_damage(store, lower->stage.name, key);
    }
    if (rc == -EMEDIUMTYPE) {
        ucm_negative_cache_put(&lower->negative_cache, key,
                               UCM_FAULT_READ_FAILED); /* a dump replaces it */
        UCM_WARN_LIMITED("load kv cache failed: record %s in %s (stored with other shard sizes)",
                         ucm_id_hex(key).text, lower->stage.name);
    }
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
    fetch.found = UCM_SYS_POINTER(calloc, fetch.shape.cells, sizeof(uint32_t));
    if (!fetch.found)
        return -ENOMEM;

    int result = -ENOENT;
    for (size_t index = 0; index < store->lower_count && result < 0; index++) {
        int rc = read_from(store, index, &fetch);
        if (rc != -ENOENT)
            result = rc < 0 ? rc : (int)index;
    }
    free(fetch.found);
    return result;
}
