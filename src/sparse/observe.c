#include "sparse/openmp.h"
#include "sparse/request.h"
#include "sparse/sparse.h"

static void list_largest(float *totals, int size, uint8_t *channels, int count)
{
    for (int i = 0; i < count; i++) {
        int best = 0;
        for (int channel = 1; channel < size; channel++)
            best = totals[channel] > totals[best] ? channel : best;
        channels[i] = (uint8_t)best;
        totals[best] = -1;
    }
}

static void calibrate_head(void *state, size_t item)
{
    const struct ucm_sparse_request *request = state;
    const struct ucm_sparse_model *model = request->model;
    float totals[UCM_SPARSE_MAX_HEAD_SIZE] = {0};
    for (int block = 0; block < request->row->end; block++)
        request->kernels->add_channels(model, ucm_keys_of(request, block, (int)item),
                                       model->summary == UCM_PRUNED, totals);
    void *calibration = ucm_summary_of(request, UCM_CALIBRATION, (int)item);
    if (model->summary == UCM_PRUNED) {
        list_largest(totals, model->head_size, calibration, model->channels);
        return;
    }
    float tokens = (float)request->row->end * (float)model->block_tokens;
    for (int channel = 0; channel < model->head_size; channel++)
        ((uint16_t *)calibration)[channel] = ucm_half_of_float(totals[channel] / tokens);
}

static void summarise_block(void *state, size_t item)
{
    const struct ucm_sparse_request *request = state;
    int block = request->row->summarised + (int)item;
    for (int head = 0; head < request->model->kv_heads; head++)
        request->kernels->summarise(request->model, ucm_keys_of(request, block, head),
                                    ucm_summary_of(request, UCM_CALIBRATION, head),
                                    ucm_summary_of(request, block, head));
}

void ucm_private_sparse_observe(const struct ucm_sparse_model *model,
                                const struct ucm_sparse_batch *batch, int layer,
                                const void *queries, int64_t token_stride, int64_t head_stride)
{
    for (int index = 0; index < batch->count; index++) {
        struct ucm_sparse_request request = ucm_request_of(model, batch, index, layer);
        const struct ucm_sparse_row *row = request.row;
        float *noted =
            request.queries + (size_t)(row->step % model->votes) * ucm_query_floats(model);
        int64_t start = batch->inputs[row->input].token * token_stride;
        for (int head = 0; head < model->query_heads; head++, start += head_stride)
            for (int channel = 0; channel < model->head_size; channel++)
                *noted++ = model->scale * ucm_element(model->dtype, queries, start + channel);

        if (row->summarised == 0 && (model->summary == UCM_HASH || model->summary == UCM_PRUNED))
            ucm_parallel_for((size_t)model->kv_heads, true, calibrate_head, &request);
        if (row->summarised < row->end)
            ucm_parallel_for((size_t)(row->end - row->summarised), true, summarise_block, &request);
    }
}
