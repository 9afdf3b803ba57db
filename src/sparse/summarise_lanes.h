/* The kernels that make summaries, at the width of lanes.h. A vector runs across tokens. */
#ifndef UCM_SPARSE_SUMMARISE_LANES_H
#define UCM_SPARSE_SUMMARISE_LANES_H

#include "sparse/kernels.h"
#include "sparse/lanes.h"

#define MAX_GROUP_TOKENS 32

INLINE floats load_keys(const struct ucm_sparse_model *model, const char *keys, int channel,
                        int token)
{
    int64_t at = model->channel_offsets[channel];
    if (!model->tokens_adjoin) {
        float gathered[LANES];
        for (int i = 0; i < LANES; i++)
            gathered[i] = ucm_element(model->dtype, keys, at + model->token_offsets[token + i]);
        return load(gathered);
    }
    return load_elements(model->dtype, keys, at + token);
}

static void add_channels(const struct ucm_sparse_model *model, const char *keys, bool magnitudes,
                         float *totals)
{
    for (int channel = 0; channel < model->head_size; channel++) {
        floats sum = all(0);
        for (int token = 0; token < model->block_tokens; token += LANES) {
            floats key = load_keys(model, keys, channel, token);
            sum += magnitudes ? larger(key, -key) : key;
        }
        totals[channel] += sum_of(sum);
    }
}

static void sketch_group(const struct ucm_sparse_model *model, const char *keys, int first,
                         uint16_t *ranges)
{
    size_t size = (size_t)model->head_size, tokens = (size_t)model->group_tokens;
    uint32_t *codes = (uint32_t *)(ranges + 2 * size);
    float top = (float)((1 << model->bits) - 1);
    for (size_t channel = 0; channel < size; channel++) {
        floats group[MAX_GROUP_TOKENS / LANES], high = all(LOWEST), negated_low = all(LOWEST);
        for (size_t i = 0; i < tokens / LANES; i++) {
            group[i] = load_keys(model, keys, (int)channel, first + (int)i * LANES);
            high = larger(group[i], high);
            negated_low = larger(-group[i], negated_low);
        }
        float low = -largest_of(negated_low);
        ranges[channel] = ucm_half_of_float(low);
        ranges[size + channel] = ucm_half_of_float((largest_of(high) - low) / top);
        low = ucm_float_of_half(ranges[channel]);
        float step = ucm_float_of_half(ranges[size + channel]);

        size_t bit = channel * (size_t)model->bits;
        size_t shift = channel % 4 * 8 + bit % 32 / (4 * (size_t)model->bits) * (size_t)model->bits;
        uint32_t *word = codes + bit / 32 * tokens;
        for (size_t i = 0; i < tokens / LANES; i++, word += LANES) {
            floats level = step > 0 ? (group[i] - low) / step + 0.5F : all(0);
            level = smaller(larger(level, all(0)), all(top));
            words code = (words) __builtin_convertvector(level, ints) << shift;
            store(word, (floats)(shift ? code | (words)load(word) : code));
        }
    }
}

/* Any fixed sequence that looks random would do. */
INLINE bool flips(int round, int channel)
{
    uint32_t mixed = (uint32_t)(round * UCM_SPARSE_MAX_HEAD_SIZE + channel + 1) * 0x9e3779b1U;
    return (mixed ^ mixed >> 15) * 0x85ebca6bU >> 31;
}

/* Flips of sign between Hadamard transforms are close to a random rotation, and need no matrix. */
static void rotate(floats *channels, int count)
{
    for (int round = 0; round < UCM_SPARSE_HASH_ROUNDS; round++) {
        for (int i = 0; i < count; i++)
            channels[i] = flips(round, i) ? -channels[i] : channels[i];
        for (int span = 1; span < count; span *= 2) {
            for (int i = 0; i < count; i = (i + span + 1) & ~span) {
                floats a = channels[i], b = channels[i + span];
                channels[i] = a + b;
                channels[i + span] = a - b;
            }
        }
    }
}

INLINE words signs_of(const floats *channels)
{
    words signs = {0};
    for (int bit = 0; bit < 32; bit++)
        signs |= (words)(channels[bit] > 0) & 1U << bit;
    return signs;
}

static void hash_keys(const struct ucm_sparse_model *model, const char *keys, const uint16_t *mean,
                      uint32_t *signs)
{
    for (int token = 0; token < model->block_tokens; token += LANES) {
        floats channels[UCM_SPARSE_MAX_HEAD_SIZE] = {{0}};
        for (int i = 0; i < model->head_size; i++)
            channels[i] = load_keys(model, keys, i, token) - ucm_float_of_half(mean[i]);
        rotate(channels, model->hash_bits);
        for (int bit = 0; bit < model->hash_bits; bit += 32)
            store(&signs[bit / 32 * model->block_tokens + token], (floats)signs_of(&channels[bit]));
    }
}

static void hash_query(const struct ucm_sparse_model *model, const float *query, uint32_t *signs)
{
    floats channels[UCM_SPARSE_MAX_HEAD_SIZE] = {{0}};
    for (int i = 0; i < model->head_size; i++)
        channels[i] = all(query[i]);
    rotate(channels, model->hash_bits);
    for (int bit = 0; bit < model->hash_bits; bit += 32)
        signs[bit / 32] = signs_of(&channels[bit])[0];
}

static void merge_channel(const struct ucm_sparse_model *model, const char *keys, int channel,
                          uint16_t *units)
{
    float values[UCM_SPARSE_MAX_BLOCK_TOKENS] = {0};
    for (int token = 0; token < model->block_tokens; token += LANES)
        store(&values[token], load_keys(model, keys, channel, token));
    for (int unit = 0, token = 0; unit < model->unit_stride; unit++) {
        float sum = 0;
        for (int i = 0; i < model->merge && token < model->block_tokens; i++)
            sum += values[token++];
        units[unit] = ucm_half_of_float(sum / (float)model->merge);
    }
}

static void summarise(const struct ucm_sparse_model *model, const char *keys,
                      const void *calibration, void *summary)
{
    uint16_t *halves = summary;
    if (model->summary == UCM_SKETCH) {
        int groups = model->block_tokens / model->group_tokens;
        for (int group = 0; group < groups; group++, halves += model->head_bytes / 2 / groups)
            sketch_group(model, keys, group * model->group_tokens, halves);
    } else if (model->summary == UCM_HASH) {
        hash_keys(model, keys, calibration, summary);
    } else if (model->summary == UCM_PRUNED) {
        for (int i = 0; i < model->channels; i++, halves += model->unit_stride)
            merge_channel(model, keys, ((const uint8_t *)calibration)[i], halves);
    } else {
        float totals[UCM_SPARSE_MAX_HEAD_SIZE] = {0};
        add_channels(model, keys, false, totals);
        for (int i = 0; i < model->head_size; i++)
            halves[i] = ucm_half_of_float(totals[i] / (float)model->block_tokens);
    }
}

#endif
