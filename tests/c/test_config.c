#include "config/config.h"
#include "support.h"

static struct ucm_config parsed(const char *key, const char *value)
{
    struct ucm_config config;
    assert_int_equal(ucm_config_parse(&(struct ucm_setting){key, value}, 1, &config), 0);
    return config;
}

static void sizes_take_units_and_default_to_gib(void **state)
{
    (void)state;
    assert_int_equal(parsed("posix_capacity_gb", "32").disks[UCM_TIER_POSIX].capacity,
                     32 * UCM_GIB);
    assert_int_equal(parsed("posix_capacity_gb", "0.5").disks[UCM_TIER_POSIX].capacity,
                     512 * UCM_MIB);
    assert_int_equal(parsed("posix_capacity_gb", " 512 mib ").disks[UCM_TIER_POSIX].capacity,
                     512 * UCM_MIB);
    assert_int_equal(parsed("posix_capacity_gb", "2TB").disks[UCM_TIER_POSIX].capacity,
                     2000000000000);
    assert_int_equal(parsed("posix_capacity_gb", "0").disks[UCM_TIER_POSIX].capacity, 0);
    assert_int_equal(parsed("io_direct", "True").disks[UCM_TIER_POSIX].capacity, UCM_DERIVED);
    assert_int_equal(parsed("cache_buffer_capacity_gb", "0").cache_capacity, UCM_DERIVED);
}

static void pipelines_ignore_case_and_spaces(void **state)
{
    (void)state;
    struct ucm_pipeline pipeline = parsed("store_pipeline", " cache | nfs").pipeline;
    assert_int_equal(pipeline.count, 2);
    assert_int_equal(pipeline.stages[0].kind, UCM_TIER_CACHE);
    assert_int_equal(pipeline.stages[1].kind, UCM_TIER_NFS);
}

static void ds3fs_with_a_bucket_is_s3(void **state)
{
    (void)state;
    struct ucm_setting settings[] = {{"store_pipeline", "Cache|Ds3fs"},
                                     {"storage_backends", "s3://bucket/kv"}};
    struct ucm_config config;
    assert_int_equal(ucm_config_parse(settings, 2, &config), 0);
    assert_int_equal(config.pipeline.stages[1].kind, UCM_TIER_S3);
    assert_string_equal(config.s3.url, "s3://bucket/kv");

    settings[1].value = "/3fs/kv";
    assert_int_equal(ucm_config_parse(settings, 2, &config), 0);
    assert_int_equal(config.pipeline.stages[1].kind, UCM_TIER_DS3FS);
    assert_string_equal(config.disks[UCM_TIER_DS3FS].directories.paths[0], "/3fs/kv");
}

static void cores_take_lists_and_ranges(void **state)
{
    (void)state;
    cpu_set_t cores = parsed("cpu_affinity_cores", "0, 4-6").cores;
    assert_int_equal(CPU_COUNT(&cores), 4);
    assert_true(CPU_ISSET(6, &cores));
}

static void a_bad_setting_is_named_with_its_fix(void **state)
{
    (void)state;
    const char *const cases[][3] = {
        {"store_pipeline", "Cache|../Disk", "Cache, Posix, NFS,"},
        {"store_pipeline", "Cache|", "Cache, Posix, NFS,"},
        {"store_pipeline", "Cache|Posix|A|B|C", "four tiers"},
        {"store_pipeline", "Posix|Ds3fs", "ds3fs_storage_backends"},
        {"s3_addressing", "host", "path or virtual"},
        {"storage_backends", "s3://bucket", "give S3 a place"},
        {"ds3fs_storage_backends", "s3://bucket", "give S3 a place"},
        {"s3_url", "s3://bucket", "give S3 a place"},
        {"store_pipeline", "Posix|Cache", "Cache first"},
        {"store_pipeline", "Posix|Posix", "each tier once"},
        {"store_pipeline", "Empty|Posix", "Empty last"},
        {"store_pipeline", "Posix|NFS", "nfs_storage_backends"},
        {"posix_capacity_gb", "-1", "512MiB"},
        {"posix_capacity_gb", "1,5", "512MiB"},
        {"posix_capacity_gb", "12KiB", "from 1MiB"},
        {"posix_capacity_gb", "99999999999999999999", "1024PiB"},
        {"timeout_ms", "1.5", "milliseconds"},
        {"cache_stream_number", "0", "from 1"},
        {"io_direct", "maybe", "true or false"},
        {"cpu_affinity_cores", "3-1", "0,2,4-7"},
        {"storage_backends", "", "a directory"},
        {"io_direkt", "true", "unknown setting"},
    };
    for (size_t i = 0; i < UCM_COUNT(cases); i++) {
        struct ucm_config config;
        struct ucm_setting setting = {cases[i][0], cases[i][1]};
        assert_int_equal(ucm_config_parse(&setting, 1, &config), -EINVAL);
        if (!strstr(ucm_last_error(), cases[i][0]) || !strstr(ucm_last_error(), cases[i][2]))
            fail_msg("%s", ucm_last_error());
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sizes_take_units_and_default_to_gib),
        cmocka_unit_test(pipelines_ignore_case_and_spaces),
        cmocka_unit_test(ds3fs_with_a_bucket_is_s3),
        cmocka_unit_test(cores_take_lists_and_ranges),
        cmocka_unit_test(a_bad_setting_is_named_with_its_fix),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
