/* Dumps that another host waits for. */
#include "faults.h"

static struct ucm_batch handed_off(struct engine *engine)
{
    compute_blocks(engine);
    struct ucm_batch batch = all_of(engine);
    batch.flags = UCM_HAND_OFF;
    return batch;
}

static void assert_another_host_loads(const char *directory, struct engine *engine)
{
    ucm_store *store = must_open("NFS", SETTINGS("storage_backends", directory));
    assert_loads_from(store, engine, 0);
    ucm_store_close(store);
}

static void it_ends_once_the_last_tier_has_it_and_the_others_follow(void **state)
{
    (void)state;
    const char *const pipelines[] = {"Posix|NFS", "Cache|Posix|NFS"};
    for (unsigned i = 0; i < UCM_COUNT(pipelines); i++) {
        struct engine *engine = make_engine(i, 7, 2);
        ucm_store *store = must_open(pipelines[i], NULL);
        assert_int_equal(run(ucm_dump, store, handed_off(engine)), 0);
        assert_int_equal(results[6], 1 + i);
        assert_int_equal(list_files(second_disk_path)->count, 4 * (i + 1));
        assert_another_host_loads(second_disk_path, engine);
        assert_loads_from(store, engine, 0);
        ucm_store_close(store);
        assert_another_host_loads(disk_path, engine);
        free_engine(engine);
    }
}

static void what_the_tiers_above_have_is_written_but_not_what_the_last_has(void **state)
{
    (void)state;
    struct engine *engine = make_engine(1, 4, 2);
    ucm_store *store = must_open("Cache|Posix|NFS", NULL);
    save_all(store, engine);
    inject_fault("pwritev", EACCES);
    assert_int_equal(run(ucm_dump, store, handed_off(engine)), 0);
    assert_int_equal(faults_injected, 0);
    clear_faults();
    remove_tree(list_files(second_disk_path)->paths[0]);
    assert_int_equal(run(ucm_dump, store, handed_off(engine)), 0);
    assert_another_host_loads(second_disk_path, engine);
    ucm_store_close(store);
    free_engine(engine);
}

static void many_writes_are_in_flight_and_hold_up_no_ordinary_dump(void **state)
{
    (void)state;
    struct engine *urgent = make_engine(1, 40, 1), *ordinary = make_engine(2, 4, 1);
    ucm_store *store = must_open("Cache|NFS", NULL);
    inject_fault("pwritev", HANG);
    ucm_task *task = start(ucm_dump, store, handed_off(urgent));
    EVENTUALLY(hanging == 32);
    compute_blocks(ordinary);
    assert_int_equal(run(ucm_dump, store, all_of(ordinary)), 0);
    assert_int_equal(ucm_task_poll(task), -EINPROGRESS);
    clear_faults();
    assert_int_equal(finish(task, 40), 0);
    assert_another_host_loads(disk_path, urgent);
    ucm_store_close(store);
    free_engine(urgent);
    free_engine(ordinary);
}

static void it_needs_no_room_in_cache(void **state)
{
    (void)state;
    struct engine *engine = make_engine(1, 200, 200); /* one record of 20 MB */
    ucm_store *store = must_open("Cache|NFS", NULL);
    assert_int_equal(run(ucm_dump, store, handed_off(engine)), 0);
    assert_loads_from(store, engine, 1);
    ucm_store_close(store);
    free_engine(engine);
}

static void a_failed_write_is_tried_again_while_loads_go_on(void **state)
{
    (void)state;
    const char *const pipelines[] = {"NFS", "Cache|NFS"};
    for (unsigned i = 0; i < UCM_COUNT(pipelines); i++) {
        struct engine *stored = saved_engine(2 * i, 2, 1), *engine = make_engine(2 * i + 1, 4, 1);
        ucm_store *store = must_open(pipelines[i], SETTINGS("posix_data_trans_concurrency", "2"));
        inject_fault("pwritev", EIO);
        ucm_task *task = start(ucm_dump, store, handed_off(engine));
        EVENTUALLY(faults_injected > 8);
        assert_loads_from(store, stored, (int)i);
        clear_faults();
        assert_int_equal(finish(task, 4), 0);
        assert_int_equal(stats_of(store).dropped_records, 0);
        assert_another_host_loads(disk_path, engine);
        ucm_store_close(store);
        free_engine(stored);
        free_engine(engine);
    }
}

static void it_fails_at_its_deadline_or_at_once_if_denied(void **state)
{
    (void)state;
    struct engine *engine = make_engine(1, 3, 1);
    const int causes[] = {EIO, EROFS}, outcomes[] = {-ETIMEDOUT, -EROFS};
    for (unsigned i = 0; i < UCM_COUNT(causes); i++) {
        ucm_store *store = must_open("Cache|NFS", SETTINGS("timeout_ms", i ? "30000" : "300"));
        inject_fault("pwritev", causes[i]);
        assert_int_equal(run(ucm_dump, store, handed_off(engine)), outcomes[i]);
        EVENTUALLY(stats_of(store).dropped_records == 3);
        assert_int_equal(stats_of(store).cache_pinned_records, 0);
        clear_faults();
        ucm_store_close(store);
    }
    free_engine(engine);
}

static void with_cache_alone_it_is_an_ordinary_dump(void **state)
{
    (void)state;
    struct engine *engine = make_engine(1, 3, 2);
    ucm_store *store = must_open("Cache", NULL);
    assert_int_equal(run(ucm_dump, store, handed_off(engine)), 0);
    assert_loads_from(store, engine, 0);
    ucm_store_close(store);
    free_engine(engine);
}

static void unknown_flags_and_single_shards_are_refused(void **state)
{
    (void)state;
    struct engine *engine = make_engine(1, 2, 2);
    ucm_store *store = must_open("Cache|NFS", NULL);
    ucm_task *task = NULL;
    struct ucm_batch batch = all_of(engine);
    batch.flags = UCM_HAND_OFF | 2;
    assert_int_equal(ucm_dump(store, &batch, &task), -EINVAL);
    assert_int_equal(ucm_lookup(store, &batch, &task), -EINVAL);
    assert_non_null(strstr(ucm_last_error(), "unknown bit"));
    batch = shard_of(engine, 0, 2, 0);
    batch.flags = UCM_HAND_OFF;
    assert_int_equal(ucm_dump(store, &batch, &task), -EINVAL);
    assert_non_null(strstr(ucm_last_error(), "all the shards"));
    ucm_store_close(store);
    free_engine(engine);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(it_ends_once_the_last_tier_has_it_and_the_others_follow),
        TEST(what_the_tiers_above_have_is_written_but_not_what_the_last_has),
        TEST(many_writes_are_in_flight_and_hold_up_no_ordinary_dump),
        TEST(it_needs_no_room_in_cache),
        TEST(a_failed_write_is_tried_again_while_loads_go_on),
        TEST(it_fails_at_its_deadline_or_at_once_if_denied),
        TEST(with_cache_alone_it_is_an_ordinary_dump),
        TEST(unknown_flags_and_single_shards_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
