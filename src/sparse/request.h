/* Where one layer of one row has its keys and summaries. */
#ifndef UCM_SPARSE_REQUEST_H
#define UCM_SPARSE_REQUEST_H

#include "sparse/kernels.h"

#define UCM_CALIBRATION (-1) /* in place of a block */

struct ucm_sparse_request {
    const struct ucm_sparse_model *model;
    const struct ucm_sparse_kernels *kernels;
    const struct ucm_sparse_row *row;
    char *cache;
    const int *blocks;
    float *queries;
};

static inline size_t ucm_query_floats(const struct ucm_sparse_model *model)
{
    return (size_t)model->query_heads * (size_t)model->head_size;
}

static inline struct ucm_sparse_request ucm_request_of(const struct ucm_sparse_model *model,
                                                       const struct ucm_sparse_batch *batch,
                                                       int index, int layer)
{
    const struct ucm_sparse_row *row = &batch->rows[index];
    return (struct ucm_sparse_request){
        .model = model,
        .kernels = ucm_sparse_kernels(model),
        .row = row,
        .cache = model->caches[layer],
        .blocks =
            batch->table + (ptrdiff_t)batch->inputs[row->input].table_row * batch->table_stride,
        .queries = row->queries + (size_t)layer * (size_t)model->votes * ucm_query_floats(model)};
}

static inline int ucm_blocks_of(const struct ucm_sparse_request *request)
{
    return (request->row->length + request->model->block_tokens - 1) / request->model->block_tokens;
}

static inline const char *ucm_keys_of(const struct ucm_sparse_request *request, int block, int head)
{
    const struct ucm_sparse_model *model = request->model;
    return request->cache + request->blocks[block] * model->page_stride +
           (size_t)model->head_offsets[head] * ucm_element_bytes(model);
}

static inline void *ucm_summary_of(const struct ucm_sparse_request *request, int block, int head)
{
    const struct ucm_sparse_model *model = request->model;
    int page = request->row->pages[(block + 1) / model->page_summaries];
    ptrdiff_t place = (block + 1) % model->page_summaries * model->kv_heads + head;
    return request->cache + page * model->page_stride + place * model->head_bytes;
}

#endif
