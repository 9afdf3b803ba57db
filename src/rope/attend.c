/* Cuts a batch's attention into spans for the engine's threads, and joins their results. */
#define LANES 1
#include "base/error.h"
#include "base/sys.h"
#include "base/util.h"
#include "rope/span.h"
#include "rope/turn.h"
#include "sparse/lanes.h"
#include "sparse/openmp.h"

#include <stdatomic.h>
#include <stdlib.h>

#define RUN_ROWS 192    /* that share the loading of a tile */
#define ENOUGH_SPANS 64 /* with fewer runs and heads, their keys are divided too */
#define MAX_PARTS 8
#define LINE_FLOATS 16

/* Some adjacent tokens of one request. */
struct run {
    int request, first, count;
};

struct attention {
    const struct ucm_rope_model *model;
    const struct ucm_rope_batch *batch;
    const char *cache;
    const float *queries;
    float *output;
    void (*attend_span)(const struct ucm_rope_span *span);
    int group;
    struct run *runs;
    size_t run_count, most_rows, parts;
    float *partials; /* for each span, if there are several parts */
    atomic_bool lacked_memory;
};

static void choose_kernel(struct attention *attention)
{
    int lanes = attention->model->max_lanes;
#ifdef __x86_64__
    if (lanes >= 16 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")) {
        attention->attend_span = ucm_attend_span_wide;
        return;
    }
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma"))
        lanes = 1;
#endif
    attention->attend_span = lanes > 1 ? ucm_attend_span_simd : ucm_attend_span_plain;
}

static size_t partial_floats(const struct attention *attention)
{
    size_t floats_a_row = (size_t)attention->model->head_size + 2;
    return ucm_round_up(attention->most_rows * floats_a_row, LINE_FLOATS);
}

static struct ucm_partial_softmax partial_at(const struct attention *attention, float *room,
                                             size_t index)
{
    float *mixed = room + index * partial_floats(attention);
    float *peaks = mixed + attention->most_rows * (size_t)attention->model->head_size;
    return (struct ucm_partial_softmax){mixed, peaks, peaks + attention->most_rows};
}

/* In `queries` and in `output`. */
static ptrdiff_t place_of(const struct attention *attention, struct run run, int head, int row)
{
    ptrdiff_t token = run.first + row / attention->group;
    int query_head = head * attention->group + row % attention->group;
    return (token * attention->model->query_heads + query_head) * attention->model->head_size;
}

static void join(const struct attention *attention, struct run run, int head, float *partials)
{
    ptrdiff_t size = attention->model->head_size;
    for (int row = 0; row < run.count * attention->group; row++) {
        float *output = attention->output + place_of(attention, run, head, row);
        float peak = LOWEST, total = 0, factors[MAX_PARTS];
        for (size_t part = 0; part < attention->parts; part++)
            peak = larger(all(partial_at(attention, partials, part).peaks[row]), all(peak))[0];
        for (size_t part = 0; part < attention->parts; part++) {
            struct ucm_partial_softmax partial = partial_at(attention, partials, part);
            factors[part] = exponential(all(partial.peaks[row] - peak))[0];
            total += factors[part] * partial.weights[row];
        }
        memset(output, 0, (size_t)size * sizeof *output);
        for (size_t part = 0; part < attention->parts; part++) {
            const float *mixed = partial_at(attention, partials, part).mixed + row * size;
            float share = factors[part] / total;
            for (int channel = 0; channel < size; channel++)
                output[channel] += share * mixed[channel];
        }
    }
}

static void prepare_rows(const struct attention *attention, struct run run, int head,
                         int *positions, float *near, float *far)
{
    const struct ucm_rope_model *model = attention->model;
    int size = model->head_size;
    for (int row = 0; row < run.count * attention->group; row++, near += size, far += size) {
        int token = run.first + row / attention->group;
        const float *query = attention->queries + place_of(attention, run, head, row);
        float scale = attention->batch->scales[token], spare[UCM_SPARSE_MAX_HEAD_SIZE];
        positions[row] = attention->batch->positions[token];
        for (int i = 0; i < size; i++)
            far[i] = near[i] = scale * query[model->order[i]];
        if (positions[row] > model->window)
            ucm_turn_by(model, far, model->window - positions[row], spare);
    }
}

static void attend_item(void *state, size_t item)
{
    struct attention *attention = state;
    const struct ucm_rope_model *model = attention->model;
    const struct ucm_rope_batch *batch = attention->batch;
    size_t size = (size_t)model->head_size, heads = (size_t)model->kv_heads;
    size_t tile_floats = size * UCM_ROPE_TILE * 3, query_floats = size * attention->most_rows;
    size_t floats_needed = tile_floats + 2 * query_floats + partial_floats(attention) +
                           ucm_round_up(attention->most_rows, LINE_FLOATS);
    float *room =
        UCM_SYS_POINTER(aligned_alloc, LINE_FLOATS * sizeof(float), floats_needed * sizeof(float));
    if (!room) {
        attention->lacked_memory = true;
        return;
    }
    float *near = room + tile_floats, *far = near + query_floats, *own = far + query_floats;
    int *positions = (int *)(own + partial_floats(attention));

    struct run run = attention->runs[item / attention->parts / heads];
    int head = (int)(item / attention->parts % heads);
    prepare_rows(attention, run, head, positions, near, far);
    int keys = batch->positions[run.first + run.count - 1] + 1;
    int part_keys = (int)ucm_round_up(ucm_divide_up((size_t)keys, attention->parts), UCM_ROPE_TILE);
    int first_key = (int)(item % attention->parts) * part_keys;
    attention->attend_span(&(struct ucm_rope_span){
        .model = model,
        .cache = attention->cache,
        .table = batch->table + (ptrdiff_t)run.request * batch->table_stride,
        .head = head,
        .rows = run.count * attention->group,
        .first_key = first_key,
        .end_key = first_key + part_keys < keys ? first_key + part_keys : keys,
        .positions = positions,
        .near = near,
        .far = far,
        .tiles = room,
        .result = attention->partials ? partial_at(attention, attention->partials, item)
                                      : partial_at(attention, own, 0)});
    if (!attention->partials)
        join(attention, run, head, own);
    free(room);
}

/* A request's last run takes longest, so it comes first. */
static int make_runs(struct attention *attention)
{
    const int *starts = attention->batch->starts;
    int requests = attention->batch->requests;
    int most_tokens = attention->group < RUN_ROWS ? RUN_ROWS / attention->group : 1;
    int most_runs = requests + starts[requests] / most_tokens;
    if (!(attention->runs = UCM_SYS_POINTER(calloc, (size_t)most_runs + 1, sizeof(struct run))))
        return UCM_OUT_OF_MEMORY();
    for (int request = 0; request < requests; request++) {
        for (int end = starts[request + 1]; end > starts[request]; end -= most_tokens) {
            int count = end - starts[request] < most_tokens ? end - starts[request] : most_tokens;
            size_t rows = (size_t)count * (size_t)attention->group;
            attention->runs[attention->run_count++] = (struct run){request, end - count, count};
            attention->most_rows = rows > attention->most_rows ? rows : attention->most_rows;
        }
    }
    return 0;
}

static int attend_runs(struct attention *attention)
{
    size_t heads = (size_t)attention->model->kv_heads, wholes = attention->run_count * heads;
    if (wholes == 0)
        return 0;
    size_t parts = wholes < ENOUGH_SPANS ? ENOUGH_SPANS / wholes : 1;
    attention->parts = parts = parts < MAX_PARTS ? parts : MAX_PARTS;
    size_t whole_floats = parts * partial_floats(attention);
    if (parts > 1 &&
        !(attention->partials = UCM_SYS_POINTER(aligned_alloc, LINE_FLOATS * sizeof(float),
                                                wholes * whole_floats * sizeof(float))))
        return UCM_OUT_OF_MEMORY();
    ucm_parallel_for(wholes * parts, true, attend_item, attention);
    if (attention->lacked_memory)
        return UCM_OUT_OF_MEMORY();
    for (size_t whole = 0; whole < wholes && attention->partials; whole++)
        join(attention, attention->runs[whole / heads], (int)(whole % heads),
             attention->partials + whole * whole_floats);
    return 0;
}

int ucm_private_rope_attend(const struct ucm_rope_model *model, const struct ucm_rope_batch *batch,
                            int layer, const float *queries, float *output)
{
    struct attention attention = {.model = model,
                                  .batch = batch,
                                  .cache = model->caches[layer],
                                  .queries = queries,
                                  .group = model->query_heads / model->kv_heads};
    attention.output = output;
    choose_kernel(&attention);
    int rc = make_runs(&attention);
    if (rc == 0)
        rc = attend_runs(&attention);
    free(attention.partials);
    free(attention.runs);
    return rc;
}
