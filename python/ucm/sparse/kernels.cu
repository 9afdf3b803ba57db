/* Sparse attention on a GPU: the twins of src/sparse, for NVRTC. _cuda_kernels.py defines the
 * model's constants, in capitals. A grid's z is the row of the batch. */
#include "types.h"

#define WARP 32
#define ALL_LANES 0xffffffffU
#define LANE ((int)threadIdx.x % WARP)
#define WARP_INDEX ((int)threadIdx.x / WARP)
#define CALIBRATION (-1) /* in place of a block */
#define LOWEST (-3e38F)

constexpr int GROUP = QUERY_HEADS / KV_HEADS, QUERY_FLOATS = QUERY_HEADS * HEAD_SIZE;
constexpr int PACK = 4; /* query heads that share a pass over a summary */
constexpr int WORD_CODES = 32 / BITS, TOKEN_WORDS = HEAD_SIZE / WORD_CODES;
constexpr int GROUP_HALVES = 2 * HEAD_SIZE + 2 * TOKEN_WORDS * GROUP_TOKENS;
constexpr int HASH_WORDS = HASH_BITS / WARP, LANE_CHANNELS = (HEAD_SIZE + WARP - 1) / WARP;
constexpr bool TAKES_SOFTMAX = SUMMARY == UCM_SKETCH || SUMMARY == UCM_PRUNED;

typedef unsigned short half;

struct call {
    const void *queries;
    long long token_stride, head_stride;
    float *scratch; /* [row][scratch_lines][scratch_blocks] */
    int *table;
    int scratch_lines, scratch_blocks, table_stride, layer;
};

#define KERNEL(name, threads)                             \
    extern "C" __global__ void __launch_bounds__(threads) \
        name(const ucm_sparse_model model, const ucm_sparse_batch batch, const struct call call)
#define INLINE __device__ __forceinline__

#ifdef __CUDACC__ /* cuda_fp16.h comes only with the toolkit */
INLINE float float_of_half(half bits)
{
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

INLINE half nearest_half(float value)
{
    half bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
#endif

INLINE half half_of_float(float value)
{
    return nearest_half(copysignf(fminf(fabsf(value), 65504.0F), value));
}

INLINE float element(const void *array, long long index)
{
    if (DTYPE == UCM_FLOAT32)
        return ((const float *)array)[index];
    half bits = ((const half *)array)[index];
    return DTYPE == UCM_FLOAT16 ? float_of_half(bits) : __uint_as_float((unsigned)bits << 16);
}

INLINE float warp_sum(float value)
{
    for (int span = WARP / 2; span > 0; span /= 2)
        value += __shfl_xor_sync(ALL_LANES, value, span);
    return value;
}

INLINE float warp_max(float value)
{
    for (int span = WARP / 2; span > 0; span /= 2)
        value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, span));
    return value;
}

struct Keys {
    const ucm_sparse_model &model;
    const char *page;
    int head_offset;

    INLINE float at(int token, int channel) const
    {
        return element(page,
                       head_offset + model.token_offsets[token] + model.channel_offsets[channel]);
    }
};

/* One layer of the row that this thread block works on. */
struct Request {
    const ucm_sparse_model &model;
    const ucm_sparse_row row;
    const ucm_sparse_input input;
    char *cache;
    const int *table;
    float *queries;
    int blocks, votes;

    INLINE Request(const ucm_sparse_model &model, const ucm_sparse_batch &batch, int layer)
        : model(model), row(batch.rows[blockIdx.z]), input(batch.inputs[row.input]),
          cache(model.caches[layer]),
          table(batch.table + (long long)input.table_row * batch.table_stride),
          queries(row.queries + (long long)layer * VOTES * QUERY_FLOATS),
          blocks((row.length + BLOCK_TOKENS - 1) / BLOCK_TOKENS), votes(min(row.step + 1, VOTES))
    {
    }

    INLINE bool is_candidate(int block) const
    {
        return block >= row.first && block < row.end;
    }

    INLINE Keys keys(int block, int head) const
    {
        return {model, cache + table[block] * model.page_stride, model.head_offsets[head]};
    }

    INLINE half *summary(int block, int head) const
    {
        int index = (block + 1) % PAGE_SUMMARIES * KV_HEADS + head;
        char *page = cache + row.pages[(block + 1) / PAGE_SUMMARIES] * model.page_stride;
        return (half *)(page + index * HEAD_BYTES);
    }
};

INLINE float *scratch_line(const struct call &call, int line)
{
    return call.scratch + ((long long)blockIdx.z * call.scratch_lines + line) * call.scratch_blocks;
}

/* A warp holds one vector: channel c is channels[c / WARP] of lane c % WARP. */
INLINE void hash(float (&channels)[HASH_WORDS], unsigned (&signs)[HASH_WORDS])
{
    for (int round = 0; round < UCM_SPARSE_HASH_ROUNDS; round++) {
#pragma unroll
        for (int word = 0; word < HASH_WORDS; word++) {
            int channel = word * WARP + LANE;
            unsigned mixed = (round * UCM_SPARSE_MAX_HEAD_SIZE + channel + 1) * 0x9e3779b1U;
            float own =
                (mixed ^ mixed >> 15) * 0x85ebca6bU >> 31 ? -channels[word] : channels[word];
            for (int span = 1; span < WARP; span *= 2)
                own = __shfl_xor_sync(ALL_LANES, own, span) + (LANE & span ? -own : own);
            channels[word] = own;
        }
#pragma unroll
        for (int span = 1; span < HASH_WORDS; span *= 2) {
#pragma unroll
            for (int word = 0; word < HASH_WORDS; word++) {
                if (word & span) {
                    float a = channels[word ^ span], b = channels[word];
                    channels[word ^ span] = a + b;
                    channels[word] = a - b;
                }
            }
        }
    }
#pragma unroll
    for (int word = 0; word < HASH_WORDS; word++)
        signs[word] = __ballot_sync(ALL_LANES, channels[word] > 0);
}

/* ---- Observing ---- */

/* x is the query head. */
KERNEL(note_queries, FEW_THREADS)
{
    Request request(model, batch, call.layer);
    float *noted = request.queries + request.row.step % VOTES * QUERY_FLOATS;
    long long start = request.input.token * call.token_stride + blockIdx.x * call.head_stride;
    for (int channel = threadIdx.x; channel < HEAD_SIZE; channel += FEW_THREADS)
        noted[blockIdx.x * HEAD_SIZE + channel] =
            model.scale * element(call.queries, start + channel);
}

/* x is the KV head. */
KERNEL(calibrate, MANY_THREADS)
{
    __shared__ float sums[MANY_THREADS / WARP][HEAD_SIZE], totals[HEAD_SIZE];
    Request request(model, batch, call.layer);
    if (request.row.summarised > 0)
        return;
    for (int channel = LANE; channel < HEAD_SIZE; channel += WARP) {
        float sum = 0;
        for (int block = WARP_INDEX; block < request.row.end; block += MANY_THREADS / WARP) {
            Keys keys = request.keys(block, blockIdx.x);
#pragma unroll 16
            for (int token = 0; token < BLOCK_TOKENS; token++)
                sum += SUMMARY == UCM_PRUNED ? fabsf(keys.at(token, channel))
                                             : keys.at(token, channel);
        }
        sums[WARP_INDEX][channel] = sum;
    }
    __syncthreads();
    int channel = threadIdx.x;
    if (channel < HEAD_SIZE) {
        float total = 0;
        for (int warp = 0; warp < MANY_THREADS / WARP; warp++)
            total += sums[warp][channel];
        totals[channel] = fmaxf(total, LOWEST); /* no NaN, so that each channel has its own rank */
    }
    __syncthreads();
    if (channel >= HEAD_SIZE)
        return;
    half *calibration = request.summary(CALIBRATION, blockIdx.x);
    float own = totals[channel];
    if (SUMMARY == UCM_HASH) {
        calibration[channel] = half_of_float(own / ((float)request.row.end * BLOCK_TOKENS));
        return;
    }
    int rank = 0;
    for (int other = 0; other < HEAD_SIZE; other++)
        rank += totals[other] > own || (totals[other] == own && other < channel);
    if (rank < CHANNELS)
        ((unsigned char *)calibration)[rank] = channel;
}

INLINE void sketch_group(const Keys &keys, int first, half *ranges)
{
    __shared__ unsigned char levels[GROUP_TOKENS][HEAD_SIZE + 4]; /* a token to a bank */
    constexpr float top = (1 << BITS) - 1;
    for (int channel = threadIdx.x; channel < HEAD_SIZE; channel += FEW_THREADS) {
        float group[GROUP_TOKENS], low = -LOWEST, high = LOWEST;
#pragma unroll
        for (int token = 0; token < GROUP_TOKENS; token++) {
            group[token] = keys.at(first + token, channel);
            low = fminf(low, group[token]);
            high = fmaxf(high, group[token]);
        }
        float step = float_of_half(ranges[HEAD_SIZE + channel] = half_of_float((high - low) / top));
        low = float_of_half(ranges[channel] = half_of_float(low));
#pragma unroll
        for (int token = 0; token < GROUP_TOKENS; token++) {
            float level = step > 0 ? (group[token] - low) / step + 0.5F : 0;
            levels[token][channel] = (unsigned char)fminf(fmaxf(level, 0), top);
        }
    }
    __syncthreads();
    for (int i = threadIdx.x; i < TOKEN_WORDS * GROUP_TOKENS; i += FEW_THREADS) {
        const unsigned char *level = &levels[i % GROUP_TOKENS][i / GROUP_TOKENS * WORD_CODES];
        unsigned word = 0;
        for (int code = 0; code < WORD_CODES; code++)
            word |= (unsigned)level[code] << (code % 4 * 8 + code / 4 * BITS);
        ((unsigned *)(ranges + 2 * HEAD_SIZE))[i] = word;
    }
    __syncthreads();
}

INLINE void hash_keys(const Keys &keys, const half *mean, unsigned *summary)
{
    for (int token = WARP_INDEX; token < BLOCK_TOKENS; token += FEW_THREADS / WARP) {
        float channels[HASH_WORDS];
        unsigned signs[HASH_WORDS];
#pragma unroll
        for (int word = 0, at = LANE; word < HASH_WORDS; word++, at += WARP)
            channels[word] = at < HEAD_SIZE ? keys.at(token, at) - float_of_half(mean[at]) : 0;
        hash(channels, signs);
#pragma unroll
        for (int word = 0; word < HASH_WORDS; word++)
            if (LANE == 0)
                summary[word * BLOCK_TOKENS + token] = signs[word];
    }
}

INLINE half mean_of(const Keys &keys, int channel, int first, int count)
{
    float sum = 0;
    for (int token = first; token < first + count && token < BLOCK_TOKENS; token++)
        sum += keys.at(token, channel);
    return half_of_float(sum / count);
}

/* x counts the blocks that have no summary yet, and y is the KV head. */
KERNEL(summarise, FEW_THREADS)
{
    Request request(model, batch, call.layer);
    int block = request.row.summarised + blockIdx.x;
    if (block >= request.row.end)
        return;
    Keys keys = request.keys(block, blockIdx.y);
    half *summary = request.summary(block, blockIdx.y);
    const half *calibration = request.summary(CALIBRATION, blockIdx.y);
    if (SUMMARY == UCM_SKETCH) {
        for (int token = 0; token < BLOCK_TOKENS; token += GROUP_TOKENS, summary += GROUP_HALVES)
            sketch_group(keys, token, summary);
    } else if (SUMMARY == UCM_HASH) {
        hash_keys(keys, calibration, (unsigned *)summary);
    } else if (SUMMARY == UCM_PRUNED) {
        for (int i = threadIdx.x; i < CHANNELS * UNIT_STRIDE; i += FEW_THREADS)
            summary[i % CHANNELS * UNIT_STRIDE + i / CHANNELS] =
                mean_of(keys, ((const unsigned char *)calibration)[i % CHANNELS],
                        i / CHANNELS * MERGE, MERGE);
    } else {
        for (int channel = threadIdx.x; channel < HEAD_SIZE; channel += FEW_THREADS)
            summary[channel] = mean_of(keys, channel, 0, BLOCK_TOKENS);
    }
}

/* ---- Scoring ---- */

/* A sum of exponentials, which is weight * exp(peak). */
struct Mass {
    float peak = LOWEST, weight = 0;

    INLINE void add(float logit)
    {
        float lesser = __expf(-fabsf(logit - peak));
        weight = logit > peak ? weight * lesser + 1 : weight + lesser;
        peak = fmaxf(peak, logit);
    }

    INLINE float log_over_warp() const
    {
        float highest = warp_max(peak);
        return highest + logf(warp_sum(weight * __expf(peak - highest)));
    }
};

/* Some query heads of one KV head, and a lane's part of their masses in one block. The last head
 * stands in for those that a pack lacks. */
struct Pack {
    const float *queries;
    int count;
    Mass masses[PACK];

    INLINE float query(int head, int channel) const
    {
        return queries[min(head, count - 1) * HEAD_SIZE + channel];
    }

    INLINE void add(const float (&logits)[PACK])
    {
        for (int head = 0; head < PACK; head++)
            masses[head].add(logits[head]);
    }
};

INLINE void weigh_keys(const Keys &keys, int tokens, Pack &pack)
{
    for (int token = LANE; token < tokens; token += WARP) {
        float logits[PACK] = {};
#pragma unroll 16
        for (int channel = 0; channel < HEAD_SIZE; channel++)
            for (int head = 0; head < PACK; head++)
                logits[head] += pack.query(head, channel) * keys.at(token, channel);
        pack.add(logits);
    }
}

INLINE void weigh_sketch_group(const half *ranges, Pack &pack)
{
    struct alignas(4 * PACK) Factors {
        int of[PACK]; /* a byte for each of four channels */
    };
    __shared__ Factors all_factors[FEW_THREADS / WARP][HEAD_SIZE / 4];
    Factors *factors = all_factors[WARP_INDEX];
    float logits[PACK], units[PACK];
#pragma unroll
    for (int head = 0; head < PACK; head++) {
        float own[LANE_CHANNELS] = {}, base = 0, largest = 1e-30F;
#pragma unroll
        for (int i = 0, channel = LANE; i < LANE_CHANNELS; i++, channel += WARP) {
            if (channel < HEAD_SIZE) {
                base += pack.query(head, channel) * float_of_half(ranges[channel]);
                own[i] = pack.query(head, channel) * float_of_half(ranges[HEAD_SIZE + channel]);
                largest = fmaxf(largest, fabsf(own[i]));
            }
        }
        logits[head] = warp_sum(base);
        largest = warp_max(largest);
        units[head] = largest * (1.0F / UCM_SPARSE_TOP_FACTOR);
#pragma unroll
        for (int i = 0, channel = LANE; i < LANE_CHANNELS; i++, channel += WARP)
            if (channel < HEAD_SIZE)
                ((char *)&factors[channel / 4].of[head])[channel % 4] =
                    __float2int_rn(own[i] * (UCM_SPARSE_TOP_FACTOR / largest));
    }
    __syncwarp();
    if (LANE < GROUP_TOKENS) {
        const unsigned *codes = (const unsigned *)(ranges + 2 * HEAD_SIZE) + LANE;
        int sums[PACK] = {};
#pragma unroll
        for (int four = 0; four < HEAD_SIZE / 4; four++) {
            unsigned word = codes[4 * four / WORD_CODES * GROUP_TOKENS];
            int bytes = word >> four * BITS % 8 & 0x01010101 * ((1 << BITS) - 1);
            Factors each = factors[four];
            for (int head = 0; head < PACK; head++)
                sums[head] = __dp4a(bytes, each.of[head], sums[head]);
        }
        for (int head = 0; head < PACK; head++)
            logits[head] += units[head] * sums[head];
        pack.add(logits);
    }
    __syncwarp();
}

INLINE void weigh_units(const half *summary, const unsigned char *channels, Pack &pack)
{
    for (int unit = LANE; unit < BLOCK_TOKENS / MERGE; unit += WARP) {
        float logits[PACK] = {};
#pragma unroll 8
        for (int i = 0; i < CHANNELS; i++)
            for (int head = 0; head < PACK; head++)
                logits[head] +=
                    pack.query(head, channels[i]) * float_of_half(summary[i * UNIT_STRIDE + unit]);
        pack.add(logits);
    }
}

INLINE void weigh_block(const Request &request, int block, int head, Pack &pack)
{
    if (!request.is_candidate(block)) {
        int tokens = min(request.row.length - block * BLOCK_TOKENS, BLOCK_TOKENS);
        if (SUMMARY == UCM_SKETCH)
            weigh_keys(request.keys(block, head), tokens, pack);
    } else if (SUMMARY == UCM_SKETCH) {
        for (int group = 0; group < BLOCK_TOKENS / GROUP_TOKENS; group++)
            weigh_sketch_group(request.summary(block, head) + group * GROUP_HALVES, pack);
    } else {
        weigh_units(request.summary(block, head),
                    (const unsigned char *)request.summary(CALIBRATION, head), pack);
    }
}

/* A warp takes one block, and y is the KV head. The scratch gets a line for each vote and query
 * head: the logarithms of the blocks' masses. */
KERNEL(weigh, FEW_THREADS)
{
    Request request(model, batch, call.layer);
    /* The last blocks take longest, so they start first. */
    int block = request.blocks - 1 - (blockIdx.x * (FEW_THREADS / WARP) + WARP_INDEX);
    if (block < 0)
        return;
    for (int vote = 0; vote < request.votes; vote++) {
        for (int first = 0; first < GROUP; first += PACK) {
            int voter = vote * QUERY_HEADS + blockIdx.y * GROUP + first;
            Pack pack = {request.queries + voter * HEAD_SIZE, min(GROUP - first, PACK)};
            weigh_block(request, block, blockIdx.y, pack);
#pragma unroll
            for (int head = 0; head < PACK; head++) {
                float mass = fmaxf(pack.masses[head].log_over_warp(), LOWEST);
                if (LANE == 0 && head < pack.count)
                    scratch_line(call, voter + head)[block] = mass;
            }
        }
    }
}

INLINE float score_mean(const half *mean, const float (&query)[HASH_WORDS])
{
    float sum = 0;
#pragma unroll
    for (int word = 0, channel = LANE; word < HASH_WORDS; word++, channel += WARP)
        sum += channel < HEAD_SIZE ? query[word] * float_of_half(mean[channel]) : 0;
    return warp_sum(sum);
}

INLINE float most_equal_bits(const unsigned *keys, const unsigned (&signs)[HASH_WORDS])
{
    int most = 0;
    for (int token = LANE; token < BLOCK_TOKENS; token += WARP) {
        int equal = HASH_BITS;
#pragma unroll
        for (int word = 0; word < HASH_WORDS; word++)
            equal -= __popc(keys[word * BLOCK_TOKENS + token] ^ signs[word]);
        most = max(most, equal);
    }
    return warp_max(most);
}

/* The warps take the candidates in turn. y is the KV head, which has a line of the scratch. */
KERNEL(score_by_mean_query, FEW_THREADS)
{
    Request request(model, batch, call.layer);
    float query[HASH_WORDS] = {};
    unsigned signs[HASH_WORDS];
    for (int i = 0; i < request.votes * GROUP; i++) {
        int voter = i / GROUP * QUERY_HEADS + blockIdx.y * GROUP + i % GROUP;
#pragma unroll
        for (int word = 0, at = LANE; word < HASH_WORDS; word++, at += WARP)
            if (at < HEAD_SIZE)
                query[word] += request.queries[voter * HEAD_SIZE + at] / (request.votes * GROUP);
    }
    if (SUMMARY == UCM_HASH)
        hash(query, signs);
    for (int block = request.row.first + blockIdx.x * (FEW_THREADS / WARP) + WARP_INDEX;
         block < request.row.end; block += gridDim.x * (FEW_THREADS / WARP)) {
        const half *summary = request.summary(block, blockIdx.y);
        float score = SUMMARY == UCM_HASH ? most_equal_bits((const unsigned *)summary, signs)
                                          : score_mean(summary, query);
        if (LANE == 0)
            scratch_line(call, blockIdx.y)[block] = score;
    }
}

/* ---- Choosing ---- */

/* Orders as the score does, and is above 0. */
INLINE unsigned rank_of(float score)
{
    unsigned bits = __float_as_uint(score);
    return bits >> 31 ? 0U - bits : bits | 1U << 31;
}

/* Each thread reads only the ranks of the blocks that are its own, here and below. */
INLINE int count_at_least(const unsigned *ranks, int end, unsigned least)
{
    int count = 0;
    for (int first = 0, block = threadIdx.x; first < end;
         first += MANY_THREADS, block += MANY_THREADS)
        count += __syncthreads_count(block < end && ranks[block] >= least);
    return count;
}

/* Among this and earlier calls: how many threads before this one have had it true. */
INLINE int count_before(bool is_true, int &so_far)
{
    __shared__ int counts[MANY_THREADS / WARP];
    unsigned lanes = __ballot_sync(ALL_LANES, is_true);
    if (LANE == 0)
        counts[WARP_INDEX] = __popc(lanes);
    __syncthreads();
    int before = so_far + __popc(lanes & ((1U << LANE) - 1));
    for (int warp = 0; warp < WARP_INDEX; warp++)
        before += counts[warp];
    so_far += __syncthreads_count(is_true);
    return before;
}

INLINE void pick(const ucm_sparse_row &row, const unsigned *ranks, int *chosen)
{
    unsigned least = 0;
    int count = 0;
    for (unsigned bit = 1U << 31; bit > 0 && count != row.keep; bit /= 2) {
        int above = count_at_least(ranks, row.end, least + bit);
        if (above >= row.keep) {
            least += bit;
            count = above;
        }
    }
    int equals = 0, kept = 0;
    for (int first = 0, block = threadIdx.x; first < row.end;
         first += MANY_THREADS, block += MANY_THREADS) {
        unsigned rank = block < row.end ? ranks[block] : 0;
        bool is_late = count_before(rank == least, equals) >= count - row.keep;
        bool is_kept = rank > least || (rank == least && is_late);
        int place = count_before(is_kept, kept);
        if (is_kept)
            chosen[place] = block;
    }
}

/* The scratch's last line gets the ranks. */
KERNEL(choose, MANY_THREADS)
{
    __shared__ float totals[TAKES_SOFTMAX ? VOTES * QUERY_HEADS : 1];
    Request request(model, batch, call.layer);
    const ucm_sparse_row &row = request.row;
    int lines = TAKES_SOFTMAX ? request.votes * QUERY_HEADS : KV_HEADS;
    for (int line = WARP_INDEX; TAKES_SOFTMAX && line < lines; line += MANY_THREADS / WARP) {
        Mass total;
#pragma unroll 8
        for (int block = LANE; block < request.blocks; block += WARP)
            total.add(scratch_line(call, line)[block]);
        float logarithm = total.log_over_warp();
        if (LANE == 0)
            totals[line] = logarithm;
    }
    __syncthreads();

    unsigned *ranks = (unsigned *)scratch_line(call, call.scratch_lines - 1);
    for (int block = threadIdx.x; block < row.end; block += MANY_THREADS) {
        float score = 0;
#pragma unroll 8
        for (int line = 0; line < (TAKES_SOFTMAX || block >= row.first ? lines : 0); line++) {
            float part = scratch_line(call, line)[block];
            if (TAKES_SOFTMAX)
                score += __expf(part - totals[line]);
            else
                score = SUMMARY == UCM_HASH ? fmaxf(score, part) : score + part;
        }
        row.scores[(long long)call.layer * row.end + block] = score;
        ranks[block] = block >= row.first ? rank_of(score) : 0;
    }
    if (row.picks && row.keep > 0)
        pick(row, ranks, row.chosen + (long long)call.layer * row.keep);
}

/* A thread writes one entry. */
KERNEL(write_table, FEW_THREADS)
{
    Request request(model, batch, call.layer);
    const ucm_sparse_row &row = request.row;
    int entry = blockIdx.x * FEW_THREADS + threadIdx.x, block = entry;
    if (entry >= row.first + row.keep)
        block += row.end - row.first - row.keep;
    else if (entry >= row.first)
        block = row.chosen[(long long)call.layer * row.keep + entry - row.first];
    if (block < request.blocks)
        call.table[(long long)request.input.table_row * call.table_stride + entry] =
            block < 0 ? ~block : request.table[block];
}
