/* No tier serves a record that is older than max_age. */
#include "faults.h"
#include "python_abi.h"

#define PAST_THE_LIMIT (1100 * UCM_MILLISECOND)

static void an_old_record_misses_in_every_tier_and_can_be_stored_again(void **state)
{
    (void)state;
    struct engine *engine = make_engine(1, 4, 2);
    ucm_store *lasting = must_open("Cache|Posix|NFS", SETTINGS("max_age", "1h"));
    ucm_store *brief = must_open("Cache|Posix|NFS", SETTINGS("max_age", "1"));
    save_all(lasting, engine);
    ucm_sleep(PAST_THE_LIMIT);
    assert_loads_from(lasting, engine, 0);
    clear_blocks(engine);
    assert_int_equal(run(ucm_load, brief, all_of(engine)), -ENOENT);
    assert_true(block_is_clear(engine, 0) && block_is_clear(engine, 3));
    assert_int_equal(prefix_hits(brief, engine), 0);
    assert_int_equal(list_files(disk_path)->count + list_files(second_disk_path)->count, 0);
    assert_int_equal(stats_of(brief).damaged_records, 0);
    save_all(brief, engine);
    assert_loads_from(lasting, engine, 0);
    ucm_store_close(brief);
    ucm_store_close(lasting);
    free_engine(engine);
}

static void a_copy_in_another_tier_keeps_its_age(void **state)
{
    (void)state;
    struct engine *engine = make_engine_with(1, 2, 2, (uint64_t[]){65536, 0});
    engine->bf16_segments = 1;
    ucm_store *store = must_open("NFS", SETTINGS("nfs_storage_backends", second_disk_path));
    save_all(store, engine);
    ucm_store_close(store);
    ucm_sleep(PAST_THE_LIMIT);
    store = must_open("Cache|Posix|NFS", NULL);
    assert_loads_from(store, engine, 2);
    assert_int_equal(flush(store), 0);
    assert_int_equal(list_files(disk_path)->count, 1);
    ucm_store *brief = must_open("Cache|Posix|NFS", SETTINGS("max_age", "1s"));
    assert_int_equal(run(ucm_load, brief, all_of(engine)), -ENOENT);
    ucm_store_close(brief);
    ucm_store_close(store);
    free_engine(engine);
}

static void a_running_requests_offloaded_blocks_do_not_expire(void **state)
{
    (void)state;
    struct engine *engine = make_engine(1, 2, 1);
    ucm_store *store = must_open("Cache", SETTINGS("max_age", "1s"));
    compute_blocks(engine);
    ucm_task *offload = start(ucm_private_offload, store, all_of(engine));
    assert_int_equal(ucm_task_wait(offload, -1), 0);
    ucm_sleep(PAST_THE_LIMIT);
    assert_loads_from(store, engine, 0);
    ucm_task_free(offload);
    ucm_store_close(store);
    free_engine(engine);
}

static void a_limit_that_is_no_time_is_refused(void **state)
{
    (void)state;
    const char *const bad[] = {"0", "-1", "30 years", "4000d", ""};
    for (size_t i = 0; i < UCM_COUNT(bad); i++) {
        ucm_store *store = NULL;
        assert_int_equal(try_open(&store, "Cache", SETTINGS("max_age", bad[i])), -EINVAL);
        assert_non_null(strstr(ucm_last_error(), "12h or 30d"));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(an_old_record_misses_in_every_tier_and_can_be_stored_again),
        TEST(a_copy_in_another_tier_keeps_its_age),
        TEST(a_running_requests_offloaded_blocks_do_not_expire),
        TEST(a_limit_that_is_no_time_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
