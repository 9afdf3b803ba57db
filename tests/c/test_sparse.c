/* Every array has its exact size, for the sanitizers. tests/gpu has the reference. */
#include "sparse/kernels.h"
#include "sparse/sparse.h"
#include "support.h"

#include <math.h>
#include <stdlib.h>

enum { HEADS = 2, BLOCKS = 21, FIRST = 1, END = BLOCKS - 2, KEEP = 5 };

struct outcome {
    char *cache;
    size_t cache_bytes;
    float scores[END];
    int table[FIRST + KEEP + BLOCKS - END];
};

static void halves_convert_exactly_and_round_to_even(void **state)
{
    (void)state;
    float expected = 0, step = 0x1p-24F;
    for (uint16_t half = 0; half < 0x7bff; half++) {
        if (half >= 0x800 && half % 0x400 == 0)
            step *= 2;
        uint32_t middle = ucm_bits_of_float(expected + step / 2);
        assert_true(ucm_float_of_half(half) == expected);
        assert_true(ucm_float_of_half(half | 0x8000) == -expected);
        assert_int_equal(ucm_half_of_float(expected), half);
        assert_int_equal(ucm_half_of_float(-expected), half | 0x8000);
        assert_int_equal(ucm_half_of_float(ucm_float_of_bits(middle - 1)), half);
        assert_int_equal(ucm_half_of_float(ucm_float_of_bits(middle)), half + half % 2);
        assert_int_equal(ucm_half_of_float(ucm_float_of_bits(middle + 1)), half + 1);
        expected += step;
    }
    assert_true(expected == UCM_HALF_MAX && ucm_float_of_half(0x7bff) == expected);
    assert_int_equal(ucm_half_of_float(65520), 0x7bff);
    assert_int_equal(ucm_half_of_float(-INFINITY), 0xfbff);
    assert_int_equal(ucm_half_of_float(NAN), 0x7bff);
}

/* On a grid, so that sums are exact in any order; or else any bits at all. */
static void *make_numbers(const struct ucm_sparse_model *model, size_t count, bool is_wild)
{
    void *numbers = malloc(count * ucm_element_bytes(model));
    uint64_t random = count;
    for (size_t i = 0; i < count; i++) {
        random = random * 6364136223846793005U + 1442695040888963407U;
        float value = (float)(random >> 56) / 64 - 2;
        uint32_t bits = is_wild ? (uint32_t)(random >> 32) : ucm_bits_of_float(value);
        if (model->dtype == UCM_FLOAT32)
            ((uint32_t *)numbers)[i] = bits;
        else if (model->dtype == UCM_BFLOAT16 || is_wild)
            ((uint16_t *)numbers)[i] = (uint16_t)(bits >> 16);
        else
            ((uint16_t *)numbers)[i] = ucm_half_of_float(value);
    }
    return numbers;
}

static int *make_multiples(int count, int step)
{
    int *multiples = malloc((size_t)count * sizeof *multiples);
    for (int i = 0; i < count; i++)
        multiples[i] = i * step;
    return multiples;
}

static struct outcome decode(struct ucm_sparse_model model, bool is_wild)
{
    assert_int_equal(ucm_private_sparse_measure(&model), 0);
    int tokens = model.block_tokens, size = model.head_size;
    int pages = END / model.page_summaries + 1, page_elements = HEADS * 2 * tokens * size;
    size_t elements = (size_t)(BLOCKS + pages) * (size_t)page_elements;
    struct outcome outcome = {.cache = make_numbers(&model, elements, is_wild),
                              .cache_bytes = elements * ucm_element_bytes(&model)};
    int *heads = make_multiples(HEADS, 2 * tokens * size);
    int *rows = make_multiples(tokens, model.tokens_adjoin ? 1 : 2 * size);
    int *channels = make_multiples(size, model.tokens_adjoin ? tokens : 1);
    int *blocks = make_multiples(BLOCKS + pages, 1), chosen[KEEP];
    char *cache = outcome.cache;
    model.caches = &cache;
    model.head_offsets = heads;
    model.token_offsets = rows;
    model.channel_offsets = channels;
    model.page_stride = page_elements * (long long)ucm_element_bytes(&model);

    size_t query_floats = (size_t)model.query_heads * (size_t)size;
    void *query = make_numbers(&model, query_floats, is_wild);
    float scores[END], *noted = malloc((size_t)model.votes * query_floats * sizeof *noted);
    struct ucm_sparse_row row = {blocks + BLOCKS, noted, scores, chosen, 0, BLOCKS * tokens - 3,
                                 FIRST,           END,   KEEP,   0,      0, 1};
    struct ucm_sparse_batch batch = {&row, &(struct ucm_sparse_input){0, 0}, blocks, BLOCKS, 1};
    for (; row.step < 3; row.step++, row.summarised = END) {
        ucm_private_sparse_observe(&model, &batch, 0, query, 0, size);
        assert_int_equal(ucm_private_sparse_select(&model, &batch, 0, true), 0);
    }
    ucm_private_sparse_write_table(&model, &batch, 0, outcome.table, 0);
    memcpy(outcome.scores, scores, sizeof scores);
    void *arrays[] = {heads, rows, channels, blocks, query, noted};
    for (size_t i = 0; i < UCM_COUNT(arrays); i++)
        free(arrays[i]);
    return outcome;
}

static void compare_twins(bool is_wild)
{
    const int shapes[][5] = {{16, 16, 1, 16, 1},   {32, 128, 4, 2, 32}, {48, 80, 3, 3, 7},
                             {64, 256, 6, 1, 256}, {1024, 16, 5, 1, 3}, {32, 64, 3, 32, 9}};
    for (int n = 0; n < 4 * (int)UCM_COUNT(shapes); n++) {
        const int *shape = shapes[n / 4];
        struct ucm_sparse_model model = {.dtype = n % 3,
                                         .block_tokens = shape[0],
                                         .head_size = shape[1],
                                         .kv_heads = HEADS,
                                         .query_heads = HEADS * shape[2],
                                         .tokens_adjoin = n % 5 != 0,
                                         .scale = 0.11F,
                                         .summary = n % 4,
                                         .bits = n / 4 % 2 ? 2 : 4,
                                         .channels = shape[4],
                                         .merge = shape[3],
                                         .votes = 1 + n / 8};
        struct outcome simd = decode(model, is_wild);
        model.is_plain = true;
        struct outcome plain = decode(model, is_wild);
        for (size_t i = 1; i < UCM_COUNT(simd.table); i++) {
            assert_in_range(simd.table[i], simd.table[i - 1] + 1, BLOCKS - 1);
            assert_in_range(plain.table[i], plain.table[i - 1] + 1, BLOCKS - 1);
        }
        if (!is_wild) {
            assert_true(memcmp(simd.cache, plain.cache, plain.cache_bytes) == 0);
            assert_memory_equal(simd.table, plain.table, sizeof plain.table);
            for (int block = FIRST; block < END; block++)
                assert_true(fabsf(simd.scores[block] - plain.scores[block]) < 2e-5F);
        }
        free(simd.cache);
        free(plain.cache);
    }
}

static void simd_kernels_equal_the_plain_ones(void **state)
{
    (void)state;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2"))
#endif
        assert_ptr_equal(ucm_sparse_kernels(&(struct ucm_sparse_model){0}),
                         &ucm_sparse_simd_kernels);
    compare_twins(false);
}

static void any_bits_give_a_table_of_the_requests_own_blocks(void **state)
{
    (void)state;
    compare_twins(true);
}

static void a_block_that_stays_chosen_keeps_its_slot(void **state)
{
    (void)state;
    int holders[3] = {-1, -1, -1}, loads[2];
    bool live[3] = {false};
    struct ucm_sparse_slots slots = {holders, live, 3};
    assert_int_equal(ucm_private_sparse_assign((float[]){9, 1, 3, 2, 0}, 1, 5, 2, &slots, loads),
                     2);
    assert_int_equal(ucm_private_sparse_assign((float[]){9, 4, 3, 2, 5}, 1, 5, 2, &slots, loads),
                     1);
    assert_int_equal(loads[0], 2);
    assert_memory_equal(holders, ((int[]){2, 3, 4}), sizeof holders);
    assert_memory_equal(live, ((bool[]){true, false, true}), sizeof live);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(halves_convert_exactly_and_round_to_even),
        cmocka_unit_test(simd_kernels_equal_the_plain_ones),
        cmocka_unit_test(any_bits_give_a_table_of_the_requests_own_blocks),
        cmocka_unit_test(a_block_that_stays_chosen_keeps_its_slot),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
