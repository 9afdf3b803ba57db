/* Every array has its exact size, for the sanitizers. tests/gpu has the reference. */
#include "rope/rope.h"
#include "sparse/element.h"
#include "support.h"

#include <stdlib.h>

enum { HEADS = 2, GROUP = 3, SIZE = 80, BLOCK = 48, BLOCKS = 3, LENGTH = BLOCK * BLOCKS };
enum { HEAD_ELEMENTS = 2 * BLOCK * SIZE, TURNS = UCM_ROPE_TILE + LENGTH / UCM_ROPE_TILE + 1 };

struct rig {
    struct ucm_rope_model model;
    char *cache;
    void *arrays[12];
    size_t array_count;
};

static void *allocate(struct rig *rig, size_t count, size_t size)
{
    return rig->arrays[rig->array_count++] = calloc(count, size);
}

static int *multiples(struct rig *rig, int count, int first, int step)
{
    int *numbers = allocate(rig, (size_t)count, sizeof *numbers);
    for (int i = 0; i < count; i++)
        numbers[i] = first + i * step;
    return numbers;
}

static float number_at(size_t index)
{
    return (float)(index * 2654435761U >> 8 & 0xff) / 128 - 1;
}

/* Each position is a quarter turn. */
static void fill_turns(struct rig *rig)
{
    float *turns = allocate(rig, (size_t)TURNS * SIZE, sizeof *turns);
    float *columns = allocate(rig, (size_t)UCM_ROPE_TILE * SIZE, sizeof *columns);
    const float cosines[] = {1, 0, -1, 0, 1, 0, -1};
    for (int row = 0; row < TURNS; row++) {
        for (int i = 0; i < SIZE; i++) {
            float value = cosines[(row < UCM_ROPE_TILE ? row % 4 : 0) + 3 * (i >= SIZE / 2)];
            turns[row * SIZE + i] = value;
            if (row < UCM_ROPE_TILE)
                columns[i * UCM_ROPE_TILE + row] = value;
        }
    }
    rig->model.turns = turns;
    rig->model.tile_columns = columns;
}

static void open_rig(struct rig *rig, int dtype)
{
    size_t bytes = dtype == UCM_FLOAT32 ? 4 : 2, count = (size_t)BLOCKS * HEADS * HEAD_ELEMENTS;
    *rig = (struct rig){.model = {.caches = &rig->cache,
                                  .page_stride = (int64_t)(count / BLOCKS * bytes),
                                  .dtype = dtype,
                                  .block_tokens = BLOCK,
                                  .head_size = SIZE,
                                  .kv_heads = HEADS,
                                  .query_heads = HEADS * GROUP,
                                  .key_tokens_adjoin = true,
                                  .value_channels_adjoin = true,
                                  .window = 50}};
    void *cache = rig->cache = allocate(rig, count, bytes);
    for (size_t i = 0; i < count; i++) {
        if (dtype == UCM_FLOAT32)
            ((float *)cache)[i] = number_at(i);
        else if (dtype == UCM_FLOAT16)
            ((uint16_t *)cache)[i] = ucm_half_of_float(number_at(i));
        else
            ((uint16_t *)cache)[i] = (uint16_t)(ucm_bits_of_float(number_at(i)) >> 16);
    }
    rig->model.order = rig->model.values.channels = multiples(rig, SIZE, 0, 1);
    rig->model.values.tokens = multiples(rig, BLOCK, 0, SIZE);
    rig->model.values.heads = multiples(rig, HEADS, BLOCK * SIZE, HEAD_ELEMENTS);
    rig->model.keys.channels = multiples(rig, SIZE, 0, BLOCK);
    rig->model.keys.tokens = multiples(rig, BLOCK, 0, 1);
    rig->model.keys.heads = multiples(rig, HEADS, 0, HEAD_ELEMENTS);
    fill_turns(rig);
}

static void close_rig(struct rig *rig)
{
    while (rig->array_count > 0)
        free(rig->arrays[--rig->array_count]);
}

/* For a request's last `tokens`. */
static float *attend(struct rig *rig, int tokens, int lanes)
{
    size_t count = (size_t)tokens * HEADS * GROUP * SIZE;
    float *queries = malloc(count * sizeof(float)), *output = malloc(count * sizeof(float));
    float scales[LENGTH];
    int positions[LENGTH];
    for (size_t i = 0; i < count; i++)
        queries[i] = number_at(7 * i);
    for (int i = 0; i < tokens; i++) {
        scales[i] = 0.25F;
        positions[i] = LENGTH - tokens + i;
    }
    struct ucm_rope_batch batch = {(int[]){0, tokens}, positions, scales, (int[]){1, 0, 2}, 0, 1};
    rig->model.max_lanes = lanes;
    assert_int_equal(ucm_private_rope_attend(&rig->model, &batch, 0, queries, output), 0);
    free(queries);
    return output;
}

static void simd_kernels_equal_the_plain_ones(void **state)
{
    (void)state;
    for (int dtype = UCM_FLOAT32; dtype <= UCM_BFLOAT16; dtype++) {
        struct rig rig;
        open_rig(&rig, dtype);
        for (int tokens = 1; tokens <= LENGTH; tokens += LENGTH - 1) {
            float *plain = attend(&rig, tokens, 1);
            for (int lanes = 8; lanes <= 16; lanes *= 2) {
                float *simd = attend(&rig, tokens, lanes);
                for (int i = 0; i < tokens * HEADS * GROUP * SIZE; i++)
                    assert_true(simd[i] - plain[i] < 1e-4F && plain[i] - simd[i] < 1e-4F);
                free(simd);
            }
            free(plain);
        }
        close_rig(&rig);
    }
}

static void a_key_that_is_moved_half_a_turn_is_negated(void **state)
{
    (void)state;
    struct rig rig;
    open_rig(&rig, UCM_BFLOAT16);
    float keys[2][HEADS * SIZE], values[2][HEADS * SIZE];
    ucm_private_rope_read(&rig.model, 0, (int64_t[]){LENGTH - 1, LENGTH - 1},
                          (int[]){0, LENGTH - 2}, 2, keys[0], values[0]);
    for (int i = 0; i < HEADS * SIZE; i++)
        assert_true(keys[0][i] == -keys[1][i] && values[0][i] == values[1][i]);
    assert_true(values[0][HEADS * SIZE - 1] == number_at(BLOCKS * HEADS * HEAD_ELEMENTS - 1));
    close_rig(&rig);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(simd_kernels_equal_the_plain_ones),
        cmocka_unit_test(a_key_that_is_moved_half_a_turn_is_negated),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
