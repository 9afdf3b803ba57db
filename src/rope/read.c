#include "base/util.h"
#include "rope/turn.h"
#include "sparse/element.h"
#include "sparse/openmp.h"

#define RUN_TOKENS 32

struct reading {
    const struct ucm_rope_model *model;
    const char *cache;
    const int64_t *slots;
    const int *shifts;
    size_t count;
    float *keys, *values;
};

static void read_head(const struct reading *reading, size_t token, int head)
{
    const struct ucm_rope_model *model = reading->model;
    const struct ucm_packing *keys = &model->keys, *values = &model->values;
    int64_t slot = reading->slots[token], offset = slot % model->block_tokens;
    const char *page = reading->cache + slot / model->block_tokens * model->page_stride;
    int key_at = keys->heads[head] + keys->tokens[offset];
    int value_at = values->heads[head] + values->tokens[offset];
    ptrdiff_t to = ((ptrdiff_t)token * model->kv_heads + head) * model->head_size;

    float key[UCM_SPARSE_MAX_HEAD_SIZE] = {0}, spare[UCM_SPARSE_MAX_HEAD_SIZE];
    for (int i = 0; i < model->head_size; i++)
        key[i] = ucm_element(model->dtype, page, key_at + keys->channels[model->order[i]]);
    ucm_turn_by(model, key, reading->shifts[token], spare);
    for (int i = 0; i < model->head_size; i++)
        reading->keys[to + model->order[i]] = key[i];
    for (int i = 0; i < model->head_size; i++)
        reading->values[to + i] = ucm_element(model->dtype, page, value_at + values->channels[i]);
}

static void read_run(void *state, size_t item)
{
    const struct reading *reading = state;
    size_t first = item * RUN_TOKENS;
    for (int head = 0; head < reading->model->kv_heads; head++)
        for (size_t token = first; token < first + RUN_TOKENS && token < reading->count; token++)
            read_head(reading, token, head);
}

void ucm_private_rope_read(const struct ucm_rope_model *model, int layer, const int64_t *slots,
                           const int *shifts, size_t count, float *keys, float *values)
{
    struct reading reading = {model, model->caches[layer], slots, shifts, count, NULL, NULL};
    reading.keys = keys;
    reading.values = values;
    ucm_parallel_for(ucm_divide_up(count, RUN_TOKENS), true, read_run, &reading);
}
