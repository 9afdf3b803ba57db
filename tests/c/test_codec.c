/* The codecs' kernels, a tile at a time. */
#include "base/half.h"
#include "codec/codec.h"
#include "support.h"

#include <math.h>
#include <stdlib.h>

static uint16_t values[UCM_TILE_VALUES], decoded[UCM_TILE_VALUES];
static uint8_t table[UCM_TILE_VALUES], stored[UCM_MAX_STORED_TILE_BYTES];
static const struct ucm_shard_shape shapes[] = {
    {0, 1, 128, 64}, {0, 1, 16, 16}, {0, 1, 160, 80}, {0, 1, 576, 0}, {0, 1, 320, 192}};

static float float_of(uint16_t bits, uint16_t element)
{
    return element == UCM_ELEMENT_FP16 ? ucm_float_of_half(bits)
                                       : ucm_float_of_bits((uint32_t)bits << 16);
}

static void fill_like_kv(const struct ucm_tile *tile, float scale)
{
    for (size_t i = 0; i < ucm_tile_values(tile); i++) {
        float value = bell_shaped() * scale * (i % tile->shape.channels == 5 ? 30.0F : 1.0F);
        values[i] = tile->shape.element == UCM_ELEMENT_FP16
                        ? ucm_half_of_float(value)
                        : (uint16_t)(ucm_bits_of_float(value) >> 16);
    }
}

static bool make_table(const struct ucm_codec_kernels *kernels, const struct ucm_tile *tile,
                       uint8_t *out)
{
    static struct ucm_survey survey;
    survey = (struct ucm_survey){.stride = ucm_divide_up(tile->rows, 256)};
    kernels->survey(tile, (uint8_t *)values, &survey);
    return kernels->make_table(tile, &survey, out);
}

/* Through both sets of kernels, which must agree. Returns the stored length. */
static size_t round_trip(const struct ucm_tile *tile)
{
    static uint8_t twin[UCM_MAX_STORED_TILE_BYTES];
    const struct ucm_codec_kernels *fast = ucm_codec_kernels(), *plain = &ucm_codec_plain_kernels;
    assert_true(make_table(fast, tile, table) && make_table(plain, tile, twin));
    assert_memory_equal(table, twin, ucm_head_table_bytes(tile->codec, tile->shape));
    size_t bytes = fast->encode(tile, (uint8_t *)values, stored);
    assert_int_equal(plain->encode(tile, (uint8_t *)values, twin), bytes);
    assert_memory_equal(stored, twin, bytes);
    assert_int_equal(ucm_tile_stored_bytes(tile, stored), bytes);
    fast->decode(tile, stored, (uint8_t *)decoded);
    plain->decode(tile, stored, twin);
    assert_memory_equal(decoded, twin, 2 * ucm_tile_values(tile));
    return bytes;
}

static struct ucm_tile tile_of(enum ucm_codec codec, struct ucm_shard_shape shape, uint16_t element,
                               size_t rows)
{
    shape.element = element;
    return (struct ucm_tile){codec, shape, ucm_min(rows, (size_t)UCM_TILE_VALUES / shape.channels),
                             table};
}

static void every_bit_pattern_comes_back_exact(void **state)
{
    (void)state;
    struct ucm_tile tile = tile_of(UCM_CODEC_LOSSLESS, shapes[0], UCM_ELEMENT_BF16, 64);
    /* As a few among usual values, in order, and all mixed. */
    for (uint32_t first = 0; first < 1 << 16; first += 256) {
        fill_like_kv(&tile, 1);
        for (uint32_t i = 0; i < 256; i++)
            values[i / 4 * 128 + (i % 4 + first / 256) % 128] = (uint16_t)(first + i);
        assert_true(round_trip(&tile) < UCM_TILE_BYTES * 4 / 5);
        assert_memory_equal(decoded, values, UCM_TILE_BYTES);
        for (uint32_t i = 0; i < UCM_TILE_VALUES; i++)
            values[i] = (uint16_t)(first + (first & 256 ? i * 40503 : i % 256));
        round_trip(&tile);
        assert_memory_equal(decoded, values, UCM_TILE_BYTES);
    }
}

static void tiles_of_any_shape_come_back_exact(void **state)
{
    (void)state;
    for (size_t i = 0; i < UCM_COUNT(shapes); i++) {
        for (size_t rows = 1; rows < 600; rows = rows * 3 / 2 + 1) {
            struct ucm_tile tile = tile_of(UCM_CODEC_LOSSLESS, shapes[i], UCM_ELEMENT_BF16, rows);
            fill_like_kv(&tile, 0.01F);
            size_t bytes = round_trip(&tile), raw = 2 * ucm_tile_values(&tile);
            assert_memory_equal(decoded, values, raw);
            assert_true(raw < 8192 || (double)raw / (double)bytes > 1.33);
        }
    }
}

static void a_few_zeros_cost_only_their_patches(void **state)
{
    (void)state;
    struct ucm_tile tile = tile_of(UCM_CODEC_LOSSLESS, shapes[0], UCM_ELEMENT_BF16, 64);
    fill_like_kv(&tile, 1);
    size_t before = round_trip(&tile);
    memset(values, 0, 256);
    assert_true(round_trip(&tile) < before + 512);
}

static float range_of(size_t first, size_t count, size_t stride, uint16_t element, float *largest)
{
    float low = INFINITY, high = -INFINITY;
    for (size_t i = 0; i < count; i++) {
        float value = float_of(values[first + i * stride], element);
        low = value < low ? value : low;
        high = value > high ? value : high;
    }
    *largest = high > -low ? high : -low;
    return high - low;
}

static void assert_within_half_a_step(const struct ucm_tile *tile)
{
    size_t channels = tile->shape.channels, keys = tile->shape.key_channels;
    uint16_t element = tile->shape.element;
    for (size_t i = 0; i < ucm_tile_values(tile); i++) {
        bool is_key = i % channels < keys;
        float largest, steps = tile->codec == UCM_CODEC_INT8 ? 255.0F : is_key ? 63.0F : 15.0F;
        float range =
            is_key ? range_of(i % channels, tile->rows, channels, element, &largest)
                   : range_of(i - i % channels + keys, channels - keys, 1, element, &largest);
        float error = fabsf(float_of(decoded[i], element) - float_of(values[i], element));
        float rounding = largest / 200 + (element == UCM_ELEMENT_FP16 ? 0x1p-24F : 0x1p-100F);
        assert_true(error <= range / steps * 0.51F + rounding);
    }
}

static void a_lossy_value_errs_by_half_a_step_at_most(void **state)
{
    (void)state;
    const float scales[] = {1, 0, 1e-6F, 1e-36F, 3000};
    for (enum ucm_codec codec = UCM_CODEC_INT8; codec <= UCM_CODEC_K6V4; codec++) {
        for (size_t i = 0; i < 2 * UCM_COUNT(shapes) * UCM_COUNT(scales); i++) {
            struct ucm_tile tile =
                tile_of(codec, shapes[i / 2 % UCM_COUNT(shapes)],
                        i % 2 ? UCM_ELEMENT_FP16 : UCM_ELEMENT_BF16, 1 + i * 7 % 40);
            fill_like_kv(&tile, scales[i / 2 / UCM_COUNT(shapes)]);
            round_trip(&tile);
            assert_within_half_a_step(&tile);
        }
    }
}

static void a_lossy_codec_refuses_what_it_cannot_scale(void **state)
{
    (void)state;
    const uint16_t bad[][2] = {{UCM_ELEMENT_BF16, 0x7FC0}, {UCM_ELEMENT_BF16, 0xFF80},
                               {UCM_ELEMENT_BF16, 0x7F7F}, {UCM_ELEMENT_FP16, 0x7C00},
                               {UCM_ELEMENT_FP16, 0xFC00}, {UCM_ELEMENT_FP16, 0xFE01}};
    for (size_t i = 0; i < 2 * UCM_COUNT(bad); i++) {
        struct ucm_tile tile = tile_of(UCM_CODEC_INT8, shapes[0], bad[i / 2][0], 16);
        fill_like_kv(&tile, 1);
        values[128 + 100 * (i % 2)] = bad[i / 2][1];
        assert_false(make_table(ucm_codec_kernels(), &tile, table));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_bit_pattern_comes_back_exact),
        cmocka_unit_test(tiles_of_any_shape_come_back_exact),
        cmocka_unit_test(a_few_zeros_cost_only_their_patches),
        cmocka_unit_test(a_lossy_value_errs_by_half_a_step_at_most),
        cmocka_unit_test(a_lossy_codec_refuses_what_it_cannot_scale),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
