#include "store/ops/cells.h"

#include "base/clock.h"
#include "base/runs.h"
#include "base/sys.h"
#include "base/util.h"
#include "record/buffer.h"

#include <stdlib.h>

#define STACK_PIECES 512

struct gathering {
    struct ucm_task *task;
    struct ucm_runs_cursor cursor;
    size_t position; /* the cursor's, in the record */
    const struct iovec *last_run;
    int rc;
    size_t count, room;
    struct ucm_piece *pieces;
    struct ucm_piece on_stack[STACK_PIECES];
};

/* The pieces are left unset: this runs for every step of a read. */
static void begin_gathering(struct gathering *gathering, struct ucm_task *task)
{
    gathering->task = task;
    gathering->rc = 0;
    gathering->count = 0;
    gathering->room = STACK_PIECES;
    gathering->pieces = gathering->on_stack;
}

static void copy_gathered(struct gathering *gathering)
{
    struct ucm_task *task = gathering->task;
    struct ucm_device *device = task->store->device;
    enum ucm_direction direction = task->kind == UCM_TASK_DUMP ? UCM_FROM_ENGINE : UCM_TO_ENGINE;
    if (gathering->count > 0 && gathering->rc == 0)
        gathering->rc = device->ops->copy(device, direction, gathering->pieces, gathering->count);
    gathering->count = 0;
}

static void free_pieces(struct gathering *gathering)
{
    if (gathering->pieces != gathering->on_stack)
        free(gathering->pieces);
}

static int end_gathering(struct gathering *gathering)
{
    copy_gathered(gathering);
    free_pieces(gathering);
    return gathering->rc;
}

static void make_room(struct gathering *gathering)
{
    size_t bytes = gathering->room * sizeof *gathering->pieces;
    bool copies_are_dear = gathering->task->store->device->group_bytes > 0;
    struct ucm_piece *more = copies_are_dear ? UCM_SYS_POINTER(malloc, 2 * bytes) : NULL;
    if (!more) {
        copy_gathered(gathering);
        return;
    }
    memcpy(more, gathering->pieces, bytes);
    free_pieces(gathering);
    gathering->pieces = more;
    gathering->room *= 2;
}

static void gather(struct gathering *gathering, size_t offset, uint64_t address, size_t bytes,
                   uint32_t *checksum)
{
    gathering->cursor.offset += offset - gathering->position;
    gathering->position = offset + bytes;
    for (size_t done = 0; done < bytes;) {
        if (gathering->count == gathering->room)
            make_room(gathering);
        struct iovec span = ucm_runs_next(&gathering->cursor, bytes - done);
        struct ucm_piece *piece = &gathering->pieces[gathering->count++];
        *piece = (struct ucm_piece){
            .host = span.iov_base, .engine = address + done, .bytes = span.iov_len};
        piece->checksum = checksum;
        piece->continues = gathering->count > 1 && gathering->cursor.run == gathering->last_run &&
                           piece[-1].host + piece[-1].bytes == piece->host;
        gathering->last_run = gathering->cursor.run;
        done += span.iov_len;
    }
}

/* The heads that a record has in common with the task's part. */
struct overlap {
    uint64_t own_heads, heads;
    uint64_t first_stored, first_own; /* counted from the start of each part */
    bool is_whole_record;
};

static struct overlap overlap_of(const struct ucm_span *span)
{
    if (!span->split || span->part->heads == span->task->layout->parts->heads)
        return (struct overlap){.own_heads = 1, .heads = 1, .is_whole_record = true};
    const struct ucm_part *own = span->task->layout->parts, *stored = span->part;
    uint64_t first = ucm_max(own->first_head, stored->first_head);
    uint64_t end = ucm_min(own->first_head + own->heads, stored->first_head + stored->heads);
    return (struct overlap){own->heads, end - first, first - stored->first_head,
                            first - own->first_head, end - first == stored->heads};
}

static void gather_cells(struct gathering *gathering, const struct ucm_span *span,
                         const struct ucm_record_buffer *buffer, struct ucm_cell_range range,
                         uint32_t *checksums)
{
    struct ucm_task *task = span->task;
    const struct ucm_batch *batch = &task->batch;
    struct ucm_shape shape = ucm_span_shape(span);
    const struct ucm_layout *layout = shape.layout;
    struct overlap overlap = overlap_of(span);
    struct ucm_cell_range wanted = ucm_span_cells(span);
    size_t row = span->reads_ahead ? 0 : batch->address_count / batch->count;

    gathering->cursor = (struct ucm_runs_cursor){.run = buffer->runs};
    gathering->position = 0;
    gathering->last_run = NULL;
    size_t offset = ucm_cell_offset(&shape, range.first);
    for (size_t cell = range.first; cell < range.end && gathering->rc == 0; cell++) {
        uint32_t shard = (uint32_t)(cell / shape.blocks), block = (uint32_t)(cell % shape.blocks);
        uint32_t *checksum = checksums ? &checksums[cell] : NULL;
        if (checksum)
            *checksum = ucm_cell_seed(&span->refs->key, cell);
        bool is_wanted =
            row > 0 && cell >= wanted.first && cell < wanted.end && block >= span->skipped;
        if (checksum && !(is_wanted && overlap.is_whole_record)) {
            *checksum =
                ucm_buffer_checksum(buffer, offset, ucm_shard_bytes(layout, shard), *checksum);
            checksum = NULL;
        }
        if (!is_wanted) {
            offset += ucm_shard_bytes(layout, shard);
            continue;
        }
        uint32_t segment = layout->first_segment[shard];
        const uint64_t *address = batch->addresses + (span->first + block - span->skipped) * row +
                                  (segment - layout->first_segment[batch->first_shard]);
        for (; segment < layout->first_segment[shard + 1]; segment++) {
            uint64_t head = task->layout->segment_bytes[segment] / overlap.own_heads;
            gather(gathering, offset + overlap.first_stored * head,
                   *address++ + overlap.first_own * head, overlap.heads * head, checksum);
            offset += layout->segment_bytes[segment];
        }
    }
}

int ucm_copy_cells(const struct ucm_span *span, const struct ucm_record_buffer *buffer,
                   struct ucm_cell_range range, uint32_t *checksums)
{
    struct gathering gathering;
    begin_gathering(&gathering, span->task);
    gather_cells(&gathering, span, buffer, range, checksums);
    return end_gathering(&gathering);
}

int ucm_copy_spans(const struct ucm_span_buffer *spans, size_t count)
{
    struct ucm_task *task = spans->span->task;
    int rc = ucm_task_enter(task);
    if (rc < 0)
        return rc;
    struct gathering gathering;
    begin_gathering(&gathering, task);
    for (const struct ucm_span_buffer *each = spans; each < spans + count; each++)
        gather_cells(&gathering, each->span, &each->buffer, ucm_span_cells(each->span), NULL);
    rc = end_gathering(&gathering);
    ucm_task_leave(task);
    return rc;
}

int ucm_copy_span(const struct ucm_span *span, const struct ucm_record_buffer *buffer,
                  uint32_t *checksums)
{
    int rc = ucm_task_enter(span->task);
    if (rc < 0)
        return rc;
    rc = ucm_copy_cells(span, buffer, ucm_span_cells(span), checksums);
    ucm_task_leave(span->task);
    return rc;
}

int ucm_copy_and_seal(const struct ucm_span *span, const struct ucm_record_buffer *buffer,
                      uint64_t first_block, uint32_t *earlier)
{
    struct ucm_shape shape = ucm_span_shape(span);
    uint32_t *checksums = earlier ? earlier : UCM_SYS_POINTER(calloc, shape.cells, sizeof *earlier);
    int rc = checksums ? ucm_copy_span(span, buffer, checksums) : -ENOMEM;
    struct ucm_record_label label = {.key = span->refs->key,
                                     .name_space = span->task->batch.name_space,
                                     .first_block = (uint32_t)first_block,
                                     .compression = span->task->store->compression,
                                     .tenant = span->task->batch.tenant,
                                     .secret = span->task->store->keyring.secrets->id,
                                     .created_at_ns =
                                         span->is_offload ? UCM_NEVER_EXPIRES : ucm_wall_time()};
    if (rc == 0)
        rc = ucm_record_seal(buffer, &shape, &label, checksums);
    if (!earlier)
        free(checksums);
    return rc;
}
