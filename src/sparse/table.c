#include "sparse/request.h"
#include "sparse/sparse.h"

void ucm_private_sparse_write_table(const struct ucm_sparse_model *model,
                                    const struct ucm_sparse_batch *batch, int layer, int *table,
                                    int table_stride)
{
    for (int index = 0; index < batch->count; index++) {
        struct ucm_sparse_request request = ucm_request_of(model, batch, index, layer);
        const struct ucm_sparse_row *row = request.row;
        int *entry = table + (ptrdiff_t)batch->inputs[row->input].table_row * table_stride;
        const int *chosen = row->chosen + (ptrdiff_t)layer * row->keep;
        for (int block = 0; block < row->first; block++)
            *entry++ = request.blocks[block];
        for (int i = 0; i < row->keep; i++)
            *entry++ = chosen[i] < 0 ? ~chosen[i] : request.blocks[chosen[i]];
        for (int block = row->end; block < ucm_blocks_of(&request); block++)
            *entry++ = request.blocks[block];
    }
}
