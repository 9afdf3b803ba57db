/* The kernels that score blocks, at the width of lanes.h. */
#ifndef UCM_SPARSE_SCORE_LANES_H
#define UCM_SPARSE_SCORE_LANES_H

#include "sparse/byte_lanes.h"
#include "sparse/summarise_lanes.h"

/* Query heads that share a pass over the codes: a strip's sums for them fill half the registers. */
#define PACK 4

typedef float logit_rows[PACK][UCM_SPARSE_MAX_BLOCK_TOKENS];

/* Overwrites the logits from `count` up to a whole vector. The heads' long chains of dependent
 * operations overlap only if they are side by side. */
INLINE void weigh(float (*logits)[UCM_SPARSE_MAX_BLOCK_TOKENS], int count, struct ucm_masses masses,
                  int first_head, const int heads)
{
    floats peaks[PACK], sums[PACK];
    for (int head = 0; head < heads; head++) {
        for (int i = count; i % LANES; i++)
            logits[head][i] = LOWEST;
        peaks[head] = all(LOWEST);
        sums[head] = all(0);
    }
    for (int i = 0; i < count; i += LANES)
        for (int head = 0; head < heads; head++)
            peaks[head] = larger(load(&logits[head][i]), peaks[head]);
    for (int head = 0; head < heads; head++)
        peaks[head] = all(largest_of(peaks[head]));
    for (int i = 0; i < count; i += LANES)
#pragma GCC unroll 4
        for (int head = 0; head < heads; head++)
            sums[head] += exponential(load(&logits[head][i]) - peaks[head]);
    for (int head = 0; head < heads; head++) {
        masses.peaks[(size_t)(first_head + head) * masses.stride] = peaks[head][0];
        masses.weights[(size_t)(first_head + head) * masses.stride] = sum_of(sums[head]);
    }
}

static void weigh_keys(const struct ucm_sparse_model *model, const char *keys, int tokens,
                       const float *queries, int count, struct ucm_masses masses)
{
    float logits[UCM_SPARSE_MAX_BLOCK_TOKENS] = {0};
    for (int head = 0; head < count; head++, queries += model->head_size) {
        for (int token = 0; token < tokens; token += STRIP) {
            floats sums[STRIP_VECTORS] = {{0}};
            for (int channel = 0; channel < model->head_size; channel++)
                for (int i = 0; i < STRIP_VECTORS; i++)
                    sums[i] +=
                        queries[channel] * load_keys(model, keys, channel, token + i * LANES);
            memcpy(&logits[token], sums, sizeof sums);
        }
        weigh(&logits, tokens, masses, head, 1);
    }
}

/* A logit is base + unit * (factors . codes). */
struct estimator {
    float base, unit;
    int8_t factors[UCM_SPARSE_MAX_HEAD_SIZE];
};

INLINE void make_estimators(size_t size, const uint16_t *ranges, const float *queries,
                            struct estimator *estimators, const int heads)
{
    floats factors[PACK][UCM_SPARSE_MAX_HEAD_SIZE / LANES], bases[PACK], largest[PACK];
    for (int head = 0; head < heads; head++) {
        bases[head] = all(0);
        largest[head] = all(1e-30F);
    }
    for (size_t channel = 0; channel < size; channel += LANES) {
        floats low = load_halves(&ranges[channel]), step = load_halves(&ranges[size + channel]);
        for (int head = 0; head < heads; head++) {
            floats query = load(&queries[(size_t)head * size + channel]), factor = query * step;
            bases[head] += query * low;
            largest[head] = larger((floats)((words)factor & INT32_MAX), largest[head]);
            factors[head][channel / LANES] = factor;
        }
    }
    float scales[PACK];
    for (int head = 0; head < heads; head++) {
        float most = largest_of(largest[head]);
        scales[head] = UCM_SPARSE_TOP_FACTOR / most;
        estimators[head].unit = most * (1.0F / UCM_SPARSE_TOP_FACTOR);
        estimators[head].base = sum_of(bases[head]);
    }
    for (size_t channel = 0; channel < size; channel += STRIP) {
        for (int head = 0; head < heads; head++) {
            floats strip[STRIP_VECTORS];
            for (size_t i = 0; i < STRIP_VECTORS; i++)
                strip[i] = factors[head][channel / LANES + i] * scales[head];
            store_bytes(&estimators[head].factors[channel], strip);
        }
    }
}

/* Adds the channels from `channel` up to `end` to the logits of a strip of tokens. */
INLINE void estimate_strip(const struct ucm_sparse_model *model, const uint32_t *codes,
                           const struct estimator *estimators, size_t channel, size_t end,
                           floats logits[PACK][STRIP_VECTORS], const int heads, const int bits)
{
    pairs sums[PACK][STRIP_VECTORS] = {{{0}}};
    for (; channel < end; codes += model->group_tokens) {
        __builtin_prefetch(codes + model->head_bytes / 2);
#pragma GCC unroll 4
        for (int shift = 0; shift < 8; shift += bits, channel += 4) {
            for (size_t i = 0; i < STRIP_VECTORS; i++) {
                words bytes = (words)load(&codes[i * LANES]) >> shift;
                bytes &= 0x01010101U * ((1U << bits) - 1);
                for (int head = 0; head < heads; head++)
                    sums[head][i] += multiply_bytes(bytes, &estimators[head].factors[channel]);
            }
        }
    }
    for (int head = 0; head < heads; head++)
        for (size_t i = 0; i < STRIP_VECTORS; i++)
            logits[head][i] += estimators[head].unit * add_pairs(sums[head][i]);
}

INLINE void estimate_group(const struct ucm_sparse_model *model, const uint16_t *ranges,
                           const float *queries, int first, logit_rows logits, const int heads,
                           const int bits)
{
    size_t size = (size_t)model->head_size, tokens = (size_t)model->group_tokens;
    const size_t run = bits == 2 ? 128 : 32; /* channels whose sums fit 16 bits */
    struct estimator estimators[PACK];
    for (size_t i = 0; i < 2 * size; i += 32)
        __builtin_prefetch(ranges + i + model->head_bytes);
    make_estimators(size, ranges, queries, estimators, heads);
    for (size_t token = 0; token < tokens; token += STRIP) {
        const uint32_t *codes = (const uint32_t *)(ranges + 2 * size) + token;
        floats strips[PACK][STRIP_VECTORS];
        for (int head = 0; head < heads; head++)
            for (size_t i = 0; i < STRIP_VECTORS; i++)
                strips[head][i] = all(estimators[head].base);
        for (size_t channel = 0; channel < size; channel += run)
            estimate_strip(model, codes + channel * (size_t)bits / 32 * tokens, estimators, channel,
                           channel + run < size ? channel + run : size, strips, heads, bits);
        for (int head = 0; head < heads; head++)
            for (size_t i = 0; i < STRIP_VECTORS; i++)
                store(&logits[head][(size_t)first + token + i * LANES], strips[head][i]);
    }
}

INLINE void estimate_sketch(const struct ucm_sparse_model *model, const uint16_t *summary,
                            const float *queries, logit_rows logits, const int heads)
{
    int group_halves = model->head_size * (2 + model->group_tokens * model->bits / 16);
    for (int token = 0; token < model->block_tokens; token += model->group_tokens) {
        if (model->bits == 2)
            estimate_group(model, summary, queries, token, logits, heads, 2);
        else
            estimate_group(model, summary, queries, token, logits, heads, 4);
        summary += group_halves;
    }
}

INLINE void estimate_units(const struct ucm_sparse_model *model, const uint16_t *summary,
                           const uint8_t *channels, const float *queries, logit_rows logits,
                           const int heads)
{
    for (int unit = 0; unit < model->unit_stride; unit += LANES) {
        floats sums[PACK] = {{0}};
        for (int i = 0; i < model->channels; i++) {
            floats means = load_halves(&summary[i * model->unit_stride + unit]);
            for (int head = 0; head < heads; head++)
                sums[head] += queries[head * model->head_size + channels[i]] * means;
        }
        for (int head = 0; head < heads; head++)
            store(&logits[head][unit], sums[head]);
    }
}

/* `heads` is a constant at each call, so that the sums stay in registers. */
INLINE void weigh_pack(const struct ucm_sparse_model *model, const void *summary,
                       const void *calibration, const float *queries, struct ucm_masses masses,
                       int first_head, const int heads)
{
    logit_rows logits;
    int count = model->block_tokens;
    if (model->summary == UCM_SKETCH) {
        estimate_sketch(model, summary, queries, logits, heads);
    } else {
        estimate_units(model, summary, calibration, queries, logits, heads);
        count /= model->merge;
    }
    weigh(logits, count, masses, first_head, heads);
}

static void weigh_summary(const struct ucm_sparse_model *model, const void *summary,
                          const void *calibration, const float *queries, int count,
                          struct ucm_masses masses)
{
    for (int head = 0; head < count; head += PACK, queries += PACK * (size_t)model->head_size) {
        if (count - head == 1)
            weigh_pack(model, summary, calibration, queries, masses, head, 1);
        else if (count - head == 2)
            weigh_pack(model, summary, calibration, queries, masses, head, 2);
        else if (count - head == 3)
            weigh_pack(model, summary, calibration, queries, masses, head, 3);
        else
            weigh_pack(model, summary, calibration, queries, masses, head, PACK);
    }
}

static float score_mean(const struct ucm_sparse_model *model, const void *summary,
                        const float *query)
{
    floats sum = all(0);
    for (int i = 0; i < model->head_size; i += LANES)
        sum += load_halves((const uint16_t *)summary + i) * load(&query[i]);
    return sum_of(sum);
}

static int distance(const struct ucm_sparse_model *model, const void *summary,
                    const uint32_t *signs)
{
    floats negated = all(LOWEST);
    for (int token = 0; token < model->block_tokens; token += LANES) {
        const uint32_t *keys = (const uint32_t *)summary + token;
        words differing = {0};
        for (int word = 0; word < model->hash_bits / 32; word++, keys += model->block_tokens)
            differing += count_bits((words)load(keys) ^ signs[word]);
        negated = larger(__builtin_convertvector(-(ints)differing, floats), negated);
    }
    return (int)-largest_of(negated);
}

static void add_shares(struct ucm_masses masses, size_t padded_blocks, float *scores)
{
    floats high = all(LOWEST), sum = all(0);
    for (size_t i = 0; i < padded_blocks; i += LANES)
        high = larger(load(&masses.peaks[i]), high);
    float peak = largest_of(high);
    for (size_t i = 0; i < padded_blocks; i += LANES) {
        floats mass = load(&masses.weights[i]) * exponential(load(&masses.peaks[i]) - peak);
        store(&masses.weights[i], mass);
        sum += mass;
    }
    float share = 1 / sum_of(sum);
    for (size_t i = 0; i < padded_blocks; i += LANES)
        store(&scores[i], load(&scores[i]) + load(&masses.weights[i]) * share);
}

static int count_at_least(const int32_t *ranks, size_t padded_count, int32_t least)
{
    ints counts = {0};
    for (size_t i = 0; i < padded_count; i += LANES)
        counts -= (ints)load(&ranks[i]) >= least;
    int count = 0;
    for (int i = 0; i < LANES; i++)
        count += counts[i];
    return count;
}

#define UCM_SPARSE_KERNELS                                                                    \
    {                                                                                         \
        add_channels, summarise, hash_query, weigh_keys, weigh_summary, score_mean, distance, \
            add_shares, count_at_least                                                        \
    }

#endif
