/* Attention over a span, a tile of keys at a time, at the width of lanes.h.
 *
 * A far key must count as if it were at position 0, and its query at `window`. Each key of a tile
 * is turned back only to the tile's start, and the queries are turned forward by as much, so that
 * the table which is read for each key stays in the first cache. */
#ifndef UCM_ROPE_ATTEND_LANES_H
#define UCM_ROPE_ATTEND_LANES_H

#include "rope/span.h"
#include "rope/turn.h"
#include "sparse/lanes.h"

#include <stdbool.h>

#define TILE UCM_ROPE_TILE
#define TILE_STRIPS (TILE / STRIP)
/* The sums of so many rows and vectors fill three quarters of the registers. */
#define ROWS 6
#define VECTORS (LANES == 16 ? 4 : STRIP_VECTORS)

struct tile {
    int first, count;
    float *near_keys, *far_keys; /* [channel][TILE] */
    float *values;               /* [TILE][channel] */
};

/* product = left * right. With `factors`, the old product is added, each row times its factor. */
struct matrices {
    float *product;
    const float *left, *right, *factors;
    ptrdiff_t width, left_stride, depth;
};

INLINE void multiply_columns(struct matrices m, ptrdiff_t column, const int rows, const int vectors)
{
    floats sums[ROWS][VECTORS];
    for (int row = 0; row < rows; row++)
        for (ptrdiff_t i = 0; i < vectors; i++)
            sums[row][i] =
                m.factors ? m.factors[row] * load(&m.product[row * m.width + column + i * LANES])
                          : all(0);
    for (ptrdiff_t step = 0; step < m.depth; step++) {
        floats right[VECTORS];
        for (ptrdiff_t i = 0; i < vectors; i++)
            right[i] = load(&m.right[step * m.width + column + i * LANES]);
#pragma GCC unroll 6
        for (int row = 0; row < rows; row++)
            for (int i = 0; i < vectors; i++)
                sums[row][i] += m.left[row * m.left_stride + step] * right[i];
    }
    for (int row = 0; row < rows; row++)
        for (ptrdiff_t i = 0; i < vectors; i++)
            store(&m.product[row * m.width + column + i * LANES], sums[row][i]);
}

INLINE void multiply_rows(struct matrices m, const int rows)
{
    const ptrdiff_t most_columns = (ptrdiff_t)VECTORS * LANES;
    ptrdiff_t column = 0;
    for (; column + most_columns <= m.width; column += most_columns)
        multiply_columns(m, column, rows, VECTORS);
    for (; column < m.width; column += STRIP)
        multiply_columns(m, column, rows, STRIP_VECTORS);
}

/* The count of rows is a constant in each case, so that the sums stay in registers. */
static void multiply(struct matrices m, int rows)
{
    switch (rows) {
    case 1:
        multiply_rows(m, 1);
        break;
    case 2:
        multiply_rows(m, 2);
        break;
    case 3:
        multiply_rows(m, 3);
        break;
    case 4:
        multiply_rows(m, 4);
        break;
    case 5:
        multiply_rows(m, 5);
        break;
    default:
        multiply_rows(m, ROWS);
    }
}

/* Elements at `base` plus each of `offsets`. */
INLINE floats gather(int dtype, const char *page, int base, const int *offsets, bool they_adjoin)
{
    if (they_adjoin)
        return load_elements(dtype, page, base + offsets[0]);
    float gathered[LANES];
    for (int i = 0; i < LANES; i++)
        gathered[i] = ucm_element(dtype, page, base + offsets[i]);
    return load(gathered);
}

INLINE const char *page_of(const struct ucm_rope_span *span, int key)
{
    return span->cache + span->table[key / span->model->block_tokens] * span->model->page_stride;
}

/* A strip past the tile's end may have no block, so the first stands in for it. */
INLINE void load_keys(const struct ucm_rope_span *span, const struct tile *tile, bool near,
                      bool far, const int dtype)
{
    const struct ucm_rope_model *model = span->model;
    const char *pages[TILE_STRIPS];
    const int *tokens[TILE_STRIPS];
    for (int strip = 0; strip < TILE_STRIPS; strip++) {
        int key = tile->first + (strip * STRIP < tile->count ? strip * STRIP : 0);
        pages[strip] = page_of(span, key);
        tokens[strip] = &model->keys.tokens[key % model->block_tokens];
    }
    int pairs = model->head_size / 2, head = model->keys.heads[span->head];
    bool adjoin = model->key_tokens_adjoin;
    const float *columns = model->tile_columns;
    float *near_keys = tile->near_keys, *far_keys = tile->far_keys;
    for (int pair = 0; pair < pairs; pair++) {
        int x_base = head + model->keys.channels[model->order[pair]];
        int y_base = head + model->keys.channels[model->order[pairs + pair]];
        for (int key = 0; key < TILE; key += LANES) {
            const int *offsets = tokens[key / STRIP] + key % STRIP;
            floats x = gather(dtype, pages[key / STRIP], x_base, offsets, adjoin);
            floats y = gather(dtype, pages[key / STRIP], y_base, offsets, adjoin);
            int x_at = pair * TILE + key, y_at = x_at + pairs * TILE;
            if (near) {
                store(&near_keys[x_at], x);
                store(&near_keys[y_at], y);
            }
            if (far) {
                floats cosine = load(&columns[x_at]), sine = load(&columns[y_at]);
                store(&far_keys[x_at], x * cosine + y * sine);
                store(&far_keys[y_at], y * cosine - x * sine);
            }
        }
    }
}

INLINE void load_values(const struct ucm_rope_span *span, const struct tile *tile, const int dtype)
{
    const struct ucm_rope_model *model = span->model;
    const int *channels = model->values.channels;
    int size = model->head_size, head = model->values.heads[span->head];
    bool adjoin = model->value_channels_adjoin;
    float *to = tile->values;
    for (int first = 0; first < tile->count; first += STRIP) {
        const char *page = page_of(span, tile->first + first);
        const int *tokens = &model->values.tokens[(tile->first + first) % model->block_tokens];
        for (int key = 0; key < STRIP; key++)
            for (int channel = 0; channel < size; channel += LANES, to += LANES)
                store(to, gather(dtype, page, head + tokens[key], &channels[channel], adjoin));
    }
}

INLINE void load_tile_of(const struct ucm_rope_span *span, const struct tile *tile, const int dtype)
{
    int window = span->model->window;
    bool near = tile->first + TILE - 1 > span->positions[0] - window;
    bool far = tile->first <= span->positions[span->rows - 1] - window;
    load_keys(span, tile, near, far, dtype);
    load_values(span, tile, dtype);
}

static void load_tile(const struct ucm_rope_span *span, const struct tile *tile)
{
    if (span->model->dtype == UCM_FLOAT32)
        load_tile_of(span, tile, UCM_FLOAT32);
    else if (span->model->dtype == UCM_FLOAT16)
        load_tile_of(span, tile, UCM_FLOAT16);
    else
        load_tile_of(span, tile, UCM_BFLOAT16);
}

static void score_far(const struct ucm_rope_span *span, const struct tile *tile,
                      ptrdiff_t first_row, int rows, float logits[ROWS][TILE])
{
    ptrdiff_t size = span->model->head_size;
    const float *turn = ucm_turn_to_tile(span->model, tile->first / TILE);
    float queries[ROWS * UCM_SPARSE_MAX_HEAD_SIZE];
    for (int row = 0; row < rows; row++)
        ucm_turn(&queries[row * size], &span->far[(first_row + row) * size], turn, 1,
                 (size_t)size / 2);
    multiply((struct matrices){logits[0], queries, tile->far_keys, NULL, TILE, size, size}, rows);
}

/* Only a tile on the window's edge needs both products. */
static void score(const struct ucm_rope_span *span, const struct tile *tile, ptrdiff_t first_row,
                  int rows, float logits[ROWS][TILE])
{
    const int *positions = &span->positions[first_row];
    int window = span->model->window;
    ptrdiff_t size = span->model->head_size;
    if (tile->first + TILE - 1 <= positions[0] - window) {
        score_far(span, tile, first_row, rows, logits);
        return;
    }
    const float *queries = &span->near[first_row * size];
    multiply((struct matrices){logits[0], queries, tile->near_keys, NULL, TILE, size, size}, rows);
    if (tile->first <= positions[rows - 1] - window) {
        float far_logits[ROWS][TILE];
        score_far(span, tile, first_row, rows, far_logits);
        for (int row = 0; row < rows; row++)
            for (int key = 0; key < TILE && tile->first + key <= positions[row] - window; key++)
                logits[row][key] = far_logits[row][key];
    }
    for (int row = 0; row < rows; row++)
        for (int key = TILE - 1; key >= 0 && tile->first + key > positions[row]; key--)
            logits[row][key] = LOWEST;
}

/* Turns a row's logits into weights, and gives the factor for what it has mixed so far. */
INLINE float weigh(float *logits, float *peak, float *weight)
{
    floats high = all(*peak), sum = all(0);
    for (int key = 0; key < TILE; key += LANES)
        high = larger(load(&logits[key]), high);
    float new_peak = largest_of(high);
    for (int key = 0; key < TILE; key += LANES) {
        floats share = exponential(load(&logits[key]) - new_peak);
        store(&logits[key], share);
        sum += share;
    }
    float factor = new_peak == *peak ? 1 : exponential(all(*peak - new_peak))[0];
    *peak = new_peak;
    *weight = *weight * factor + sum_of(sum);
    return factor;
}

static void attend_span(const struct ucm_rope_span *span)
{
    ptrdiff_t size = span->model->head_size;
    struct ucm_partial_softmax result = span->result;
    struct tile tile = {span->first_key, 0, span->tiles, span->tiles + TILE * size,
                        span->tiles + TILE * size * 2};
    memset(result.mixed, 0, (size_t)(span->rows * size) * sizeof(float));
    for (int row = 0; row < span->rows; row++) {
        result.peaks[row] = LOWEST;
        result.weights[row] = 0;
    }
    for (; tile.first < span->end_key; tile.first += TILE) {
        tile.count = span->end_key - tile.first < TILE ? span->end_key - tile.first : TILE;
        load_tile(span, &tile);
        for (int first = 0; first < span->rows; first += ROWS) {
            int rows = span->rows - first < ROWS ? span->rows - first : ROWS;
            int seen = span->positions[first + rows - 1] + 1 - tile.first;
            if (seen <= 0)
                continue;
            _Alignas(64) float logits[ROWS][TILE];
            float factors[ROWS];
            score(span, &tile, first, rows, logits);
            for (int row = 0; row < rows; row++)
                factors[row] =
                    weigh(logits[row], &result.peaks[first + row], &result.weights[first + row]);
            multiply((struct matrices){&result.mixed[first * size], logits[0], tile.values, factors,
                                       size, TILE, seen < TILE ? seen : TILE},
                     rows);
        }
    }
}

#endif
