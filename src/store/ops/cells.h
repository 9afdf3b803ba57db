/* Copies a record's cells between its buffer and the addresses of a task. */
#ifndef UCM_STORE_OPS_CELLS_H
#define UCM_STORE_OPS_CELLS_H

#include "store/task.h"

struct ucm_cell_range {
    size_t first, end;
};

/* The cells of the task's shards, those of skipped blocks included. */
static inline struct ucm_cell_range ucm_span_cells(const struct ucm_span *span)
{
    const struct ucm_batch *batch = &span->task->batch;
    size_t blocks = (size_t)span->skipped + span->count;
    return (struct ucm_cell_range){batch->first_shard * blocks,
                                   ((size_t)batch->first_shard + batch->shard_count) * blocks};
}

/* Copies those cells in the range that the task has addresses for. `checksums`, unless NULL, gets
 * that of every cell in the range, at the cell's index. The caller has entered the task. */
int ucm_copy_cells(const struct ucm_span *span, const struct ucm_record_buffer *buffer,
                   struct ucm_cell_range range, uint32_t *checksums);

/* Enters the task and copies all its cells of this record. Fails if the task has stopped. */
int ucm_copy_span(const struct ucm_span *span, const struct ucm_record_buffer *buffer,
                  uint32_t *checksums);

struct ucm_span_buffer {
    struct ucm_span *span;
    struct ucm_record_buffer buffer;
};

/* As ucm_copy_span without checksums, for several spans of one task in one copy. */
int ucm_copy_spans(const struct ucm_span_buffer *spans, size_t count);
/* As ucm_copy_span for a record's last shards, and then writes its header. `earlier` has the
 * checksums of the others, or is NULL if the task has all. */
int ucm_copy_and_seal(const struct ucm_span *span, const struct ucm_record_buffer *buffer,
                      uint64_t first_block, uint32_t *earlier);

#endif
