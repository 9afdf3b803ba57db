#include "base/kernels.h"
#include "support.h"

static void checksums_match_the_published_check_value(void **state)
{
    (void)state;
    assert_int_equal(ucm_plain_kernels()->checksum(0, "123456789", 9), 0xE3069283);
    assert_int_equal(ucm_crc32c(ucm_crc32c(0, "1234", 4), "56789", 5), 0xE3069283);
}

static void this_cpu_gets_the_simd_kernels(void **state)
{
    (void)state;
#if defined(__x86_64__)
    assert_string_equal(ucm_kernels()->name, __builtin_cpu_supports("avx2") ? "avx2" : "plain");
#elif defined(__aarch64__)
    assert_string_equal(ucm_kernels()->name, "neon");
#else
    assert_string_equal(ucm_kernels()->name, "plain");
#endif
}

static void simd_kernels_equal_the_plain_ones_at_every_alignment(void **state)
{
    (void)state;
    enum { ROOM = 40000, GUARD = 0xA5 };
    static uint8_t from[ROOM], want[ROOM], got[ROOM];
    for (size_t i = 0; i < ROOM; i++)
        from[i] = (uint8_t)(i * 2654435761U >> 13);
    const struct ucm_kernels *tuned = ucm_kernels(), *plain = ucm_plain_kernels();
    const size_t lengths[] = {0, 1, 7, 63, 64, 65, 767, 768, 900, 12287, 12288, 13200, 38001};

    for (size_t i = 0; i < UCM_COUNT(lengths); i++) {
        for (size_t shift = 0; shift < 64; shift += 3) {
            size_t bytes = lengths[i];
            const uint8_t *source = from + shift * 5 % 64;
            memset(want, GUARD, ROOM);
            uint32_t checksum = plain->copy_and_checksum(77, want + shift, source, bytes);
            assert_int_equal(tuned->checksum(77, source, bytes), checksum);

            memset(got, GUARD, ROOM);
            assert_int_equal(tuned->copy_and_checksum(77, got + shift, source, bytes), checksum);
            tuned->fence();
            assert_true(memcmp(got, want, ROOM) == 0);

            memset(got, GUARD, ROOM);
            tuned->copy(got + shift, source, bytes);
            tuned->fence();
            assert_true(memcmp(got, want, ROOM) == 0);
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(checksums_match_the_published_check_value),
        cmocka_unit_test(this_cpu_gets_the_simd_kernels),
        cmocka_unit_test(simd_kernels_equal_the_plain_ones_at_every_alignment),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
