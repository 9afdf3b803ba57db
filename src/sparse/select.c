#include "base/error.h"
#include "base/sys.h"
#include "base/util.h"
#include "sparse/openmp.h"
#include "sparse/request.h"
#include "sparse/sparse.h"

#include <stdlib.h>

/* Blocks that a thread takes at a time: their numbers fill a cache line. */
#define RUN_BLOCKS 16
#define SIGN_WORDS (UCM_SPARSE_MAX_HEAD_SIZE / 32)

struct scoring {
    struct ucm_sparse_request request;
    int votes;
    size_t padded_blocks;
    float *scores;
    struct ucm_masses masses; /* for each vote, for each query head */
    float *mean_queries;      /* for each KV head, as are the next */
    uint32_t *signs;
};

static bool takes_softmax(const struct ucm_sparse_model *model)
{
    return model->summary == UCM_SKETCH || model->summary == UCM_PRUNED;
}

static struct ucm_masses masses_at(const struct scoring *scoring, size_t head, int block)
{
    size_t at = head * scoring->padded_blocks + (size_t)block;
    return (struct ucm_masses){scoring->masses.peaks + at, scoring->masses.weights + at,
                               scoring->padded_blocks};
}

/* A sketch's softmax also takes in the blocks that are always attended to, by their true keys, so
 * that a head that looks mostly there has little say. */
static void weigh_block(const struct scoring *scoring, int block)
{
    const struct ucm_sparse_request *request = &scoring->request;
    const struct ucm_sparse_model *model = request->model;
    bool is_candidate = block >= request->row->first && block < request->row->end;
    if (!is_candidate && model->summary != UCM_SKETCH)
        return;
    int group = model->query_heads / model->kv_heads;
    int left = request->row->length - block * model->block_tokens;
    int tokens = left < model->block_tokens ? left : model->block_tokens;
    const char *summary = is_candidate ? ucm_summary_of(request, block, 0) : NULL;
    const char *calibration = ucm_summary_of(request, UCM_CALIBRATION, 0);
    for (int head = 0; head < model->kv_heads; head++) {
        ptrdiff_t offset = (ptrdiff_t)head * model->head_bytes;
        for (int vote = 0; vote < scoring->votes; vote++) {
            size_t voter = (size_t)vote * (size_t)model->query_heads + (size_t)head * (size_t)group;
            const float *queries = request->queries + voter * (size_t)model->head_size;
            struct ucm_masses masses = masses_at(scoring, voter, block);
            if (is_candidate)
                request->kernels->weigh_summary(model, summary + offset, calibration + offset,
                                                queries, group, masses);
            else
                request->kernels->weigh_keys(model, ucm_keys_of(request, block, head), tokens,
                                             queries, group, masses);
        }
    }
}

static float score_by_mean_query(const struct scoring *scoring, int block)
{
    const struct ucm_sparse_request *request = &scoring->request;
    const struct ucm_sparse_model *model = request->model;
    float sum = 0;
    int nearest = model->hash_bits;
    for (size_t head = 0; head < (size_t)model->kv_heads; head++) {
        const void *summary = ucm_summary_of(request, block, (int)head);
        if (model->summary == UCM_MEAN) {
            sum += request->kernels->score_mean(
                model, summary, &scoring->mean_queries[head * (size_t)model->head_size]);
        } else {
            int bits =
                request->kernels->distance(model, summary, &scoring->signs[head * SIGN_WORDS]);
            nearest = bits < nearest ? bits : nearest;
        }
    }
    return model->summary == UCM_MEAN ? sum : (float)(model->hash_bits - nearest);
}

static void score_run(void *state, size_t item)
{
    const struct scoring *scoring = state;
    const struct ucm_sparse_row *row = scoring->request.row;
    int first = (int)item * RUN_BLOCKS, blocks = ucm_blocks_of(&scoring->request);
    for (int block = first; block < first + RUN_BLOCKS && block < blocks; block++) {
        if (takes_softmax(scoring->request.model))
            weigh_block(scoring, block);
        else if (block >= row->first && block < row->end)
            scoring->scores[block] = score_by_mean_query(scoring, block);
    }
}

static void average_queries(const struct scoring *scoring)
{
    const struct ucm_sparse_model *model = scoring->request.model;
    size_t size = (size_t)model->head_size;
    int group = model->query_heads / model->kv_heads;
    memset(scoring->mean_queries, 0, (size_t)model->kv_heads * size * sizeof(float));
    const float *query = scoring->request.queries;
    for (int voter = 0; voter < scoring->votes * model->query_heads; voter++) {
        float *mean = &scoring->mean_queries[(size_t)(voter % model->query_heads / group) * size];
        for (size_t channel = 0; channel < size; channel++)
            mean[channel] += *query++ / (float)(scoring->votes * group);
    }
    for (size_t head = 0; head < (size_t)model->kv_heads && model->summary == UCM_HASH; head++)
        scoring->request.kernels->hash_query(model, &scoring->mean_queries[head * size],
                                             &scoring->signs[head * SIGN_WORDS]);
}

static void score(struct scoring *scoring, size_t voters, bool use_openmp)
{
    memset(scoring->scores, 0, scoring->padded_blocks * sizeof(float));
    for (size_t i = 0; i < voters * scoring->padded_blocks; i++) {
        scoring->masses.peaks[i] = -3e38F;
        scoring->masses.weights[i] = 0;
    }
    if (voters == 0)
        average_queries(scoring);
    ucm_parallel_for(ucm_divide_up(scoring->padded_blocks, RUN_BLOCKS), use_openmp, score_run,
                     scoring);
    for (size_t voter = 0; voter < voters; voter++)
        scoring->request.kernels->add_shares(masses_at(scoring, voter, 0), scoring->padded_blocks,
                                             scoring->scores);
}

/* Finds the rank of the last one to keep bit by bit, which takes the same time for any scores. */
static void pick(const struct scoring *scoring, int32_t *ranks, int *chosen)
{
    const struct ucm_sparse_row *row = scoring->request.row;
    const struct ucm_sparse_kernels *kernels = scoring->request.kernels;
    for (int block = 0; block < (int)scoring->padded_blocks; block++)
        ranks[block] = block >= row->first && block < row->end
                           ? ucm_sort_key_of(scoring->scores[block])
                           : INT32_MIN;
    int64_t least = INT32_MIN;
    for (int64_t bit = INT64_C(1) << 31; bit > 0; bit /= 2)
        if (kernels->count_at_least(ranks, scoring->padded_blocks, (int32_t)(least + bit)) >=
            row->keep)
            least += bit;
    int surplus =
        kernels->count_at_least(ranks, scoring->padded_blocks, (int32_t)least) - row->keep;
    for (int block = row->first; block < row->end; block++)
        if (ranks[block] > least || (ranks[block] == least && surplus-- <= 0))
            *chosen++ = block;
}

static int select_row(struct ucm_sparse_request request, int layer, bool use_openmp)
{
    const struct ucm_sparse_model *model = request.model;
    const struct ucm_sparse_row *row = request.row;
    struct scoring scoring = {
        .request = request,
        .votes = row->step < model->votes ? row->step + 1 : model->votes,
        .padded_blocks = ucm_round_up((uint64_t)ucm_blocks_of(&request), UCM_SPARSE_PADDING)};
    size_t voters = takes_softmax(model) ? (size_t)scoring.votes * (size_t)model->query_heads : 0;
    size_t blocks = scoring.padded_blocks, heads = (size_t)model->kv_heads;
    size_t count = (2 + 2 * voters) * blocks + heads * ((size_t)model->head_size + SIGN_WORDS);
    if (!(scoring.scores = UCM_SYS_POINTER(malloc, count * sizeof(float))))
        return UCM_OUT_OF_MEMORY();
    float *ranks = scoring.scores + blocks;
    scoring.masses.peaks = ranks + blocks;
    scoring.masses.weights = scoring.masses.peaks + voters * blocks;
    scoring.mean_queries = scoring.masses.weights + voters * blocks;
    scoring.signs = (uint32_t *)(scoring.mean_queries + heads * (size_t)model->head_size);

    score(&scoring, voters, use_openmp);
    memcpy(row->scores + (ptrdiff_t)layer * row->end, scoring.scores,
           (size_t)row->end * sizeof(float));
    if (row->picks)
        pick(&scoring, (int32_t *)ranks, row->chosen + (ptrdiff_t)layer * row->keep);
    free(scoring.scores);
    return 0;
}

int ucm_private_sparse_select(const struct ucm_sparse_model *model,
                              const struct ucm_sparse_batch *batch, int layer, bool use_openmp)
{
    int rc = 0;
    for (int index = 0; index < batch->count && rc == 0; index++)
        rc = select_row(ucm_request_of(model, batch, index, layer), layer, use_openmp);
    return rc;
}
