/* Mounts that hang or crawl. */
#include "faults.h"
#include "store/metrics.h"

#include <malloc.h>

static double open_breakers(void)
{
    struct ucm_reading reading;
    ucm_private_metric_read(ucm_private_metric(UCM_GAUGE, "breaker_open", "Posix"), false,
                            &reading);
    return reading.value;
}

static void a_hung_read_times_out_trips_the_breaker_and_touches_nothing_later(void **state)
{
    (void)state;
    struct engine *engine = make_engine(1, 4, 1), *in_cache = make_engine(2, 4, 1);
    ucm_store *store = must_open("Posix", NULL);
    save_all(store, engine);
    ucm_store_close(store);
    store = must_open("Cache|Posix", SETTINGS("timeout_ms", "1000"));
    save_all(store, in_cache);

    watch_warnings();
    inject_fault("preadv", HANG);
    assert_int_equal(run(ucm_load, store, all_of(engine)), -ETIMEDOUT);
    EVENTUALLY(prefix_hits(store, engine) == 0);
    assert_int_equal(results[0], -ENOENT);
    assert_loads_from(store, in_cache, 0);
    EVENTUALLY(open_breakers() == 1 && !ucm_private_store_is_healthy(store));

    clear_faults();
    EVENTUALLY(prefix_hits(store, engine) == 4);
    EVENTUALLY(open_breakers() == 0 && ucm_private_store_is_healthy(store));
    assert_int_equal(run(ucm_prefetch, store, all_of(engine)), 0);
    for (size_t block = 0; block < 4; block++)
        assert_true(block_is_clear(engine, block));
    assert_loads_from(store, engine, 0);
    assert_warned_once("has not answered");
    free_engine(engine);
    free_engine(in_cache);
    ucm_store_close(store);
}

static void a_cancelled_task_ends_while_its_reads_hang(void **state)
{
    (void)state;
    struct engine *engine = make_engine(1, 2, 1);
    ucm_store *store = must_open("Posix", NULL);
    save_all(store, engine);
    inject_fault("preadv", HANG);
    ucm_task *load = start(ucm_load, store, all_of(engine));
    EVENTUALLY(hanging == 2);
    assert_int_equal(ucm_task_wait(load, 1000), -EINPROGRESS);
    assert_int_equal(ucm_task_results(load, results, 2), -EINPROGRESS);
    ucm_task_cancel(load);
    assert_int_equal(ucm_task_poll(load), -ECANCELED);
    ucm_task_free(load);
    clear_faults();
    ucm_store_close(store);
    assert_true(block_is_clear(engine, 0) && block_is_clear(engine, 1));
    free_engine(engine);
}

static void a_record_is_invisible_on_disk_until_it_is_whole(void **state)
{
    (void)state;
    struct engine *engine = make_engine(1, 1, 1);
    ucm_store *writer = must_open("Cache|Posix", NULL), *reader = must_open("Posix", NULL);
    compute_blocks(engine);
    inject_fault("pwritev", HANG);
    assert_int_equal(run(ucm_dump, writer, all_of(engine)), 0);
    EVENTUALLY(hanging == 1);
    assert_int_equal(prefix_hits(writer, engine), 1);
    assert_int_equal(prefix_hits(reader, engine), 0);
    clear_faults();
    assert_int_equal(flush(writer), 0);
    assert_loads_from(reader, engine, 0);
    free_engine(engine);
    ucm_store_close(reader);
    ucm_store_close(writer);
}

#define ANY_DISK_CALL "mkdir realpath access stat lstat open preadv pwritev utimensat rename"
#define PATIENT_FOR_A_SECOND "timeout_ms", "1000"

static void a_mount_that_hangs_at_start_is_left_out_until_it_answers(void **state)
{
    (void)state;
    struct engine *engine = saved_engine(1, 2, 1), *later = make_engine(2, 2, 1);
    watch_warnings();
    inject_fault("mkdir", HANG);
    ucm_store *store = must_open("Cache|Posix", SETTINGS(PATIENT_FOR_A_SECOND));
    EVENTUALLY(hanging == 1);
    assert_int_equal(prefix_hits(store, engine), 0);
    compute_blocks(later);
    assert_int_equal(run(ucm_dump, store, all_of(later)), 0);
    assert_loads_from(store, later, 0);

    clear_faults();
    EVENTUALLY(prefix_hits(store, engine) == 2);
    assert_loads_from(store, engine, 1);
    EVENTUALLY(prefix_hits(store, later) == 2 && list_files(disk_path)->count == 4);
    ucm_store_close(store);
    assert_warned_once("has not answered");
    free_engine(engine);
    free_engine(later);
}

static void a_hung_tier_holds_up_neither_the_queue_nor_the_tier_below(void **state)
{
    (void)state;
    struct engine *engine = saved_engine(1, 4, 1), *below = make_engine(2, 2, 1);
    ucm_store *store = must_open("NFS", SETTINGS("nfs_storage_backends", second_disk_path));
    save_all(store, below);
    ucm_store_close(store);
    store =
        must_open("Posix|NFS", SETTINGS(PATIENT_FOR_A_SECOND, "posix_data_trans_concurrency", "2"));
    inject_fault("posix_fadvise", HANG);
    assert_int_equal(run(ucm_load, store, all_of(engine)), -ETIMEDOUT);
    EVENTUALLY(hanging == 2);
    EVENTUALLY(prefix_hits(store, below) == 2);
    assert_int_equal(results[0], 1);
    clear_faults();
    EVENTUALLY(prefix_hits(store, engine) == 4);
    free_engine(engine);
    free_engine(below);
    ucm_store_close(store);
}

static void a_tier_that_keeps_failing_slowly_cools_down_and_is_tried_again(void **state)
{
    (void)state;
    struct engine *engine = saved_engine(1, 40, 1);
    ucm_store *store = must_open("Posix", SETTINGS("posix_data_trans_concurrency", "1"));
    watch_warnings();
    inject_slow_fault("preadv", EIO, 300 * UCM_MILLISECOND);
    assert_int_equal(run(ucm_load, store, all_of(engine)), -EIO);
    assert_in_range(faults_injected, 3, 20);
    clear_faults();
    EVENTUALLY(prefix_hits(store, engine) == 40);
    assert_loads_from(store, engine, 0);
    assert_warned_once("load kv cache failed");
    free_engine(engine);
    ucm_store_close(store);
}

static void close_while_everything_hangs(void)
{
    struct engine *engine = saved_engine(1, 2, 1), *later = make_engine(2, 2, 1);
    ucm_store *store = must_open("Cache|Posix", SETTINGS(PATIENT_FOR_A_SECOND));
    inject_fault(ANY_DISK_CALL, HANG);
    compute_blocks(later);
    ucm_task *load = start(ucm_load, store, all_of(engine));
    assert_int_equal(run(ucm_dump, store, all_of(later)), 0);
    EVENTUALLY(hanging >= 4);
    ucm_store_close(store);
    assert_true(finish(load, 2) < 0);
    assert_true(hanging >= 4);

    ucm_store_close(must_open("Posix", SETTINGS(PATIENT_FOR_A_SECOND)));
    clear_faults();
    EVENTUALLY(hanging == 0 && list_files(disk_path)->count == 4 &&
               !list_files(disk_path)->temporary);
    assert_true(block_is_clear(engine, 0) && block_is_clear(engine, 1));
}

/* In a child, because what a hung thread may need is never freed. */
static void closing_returns_while_the_mount_hangs_and_late_calls_do_no_harm(void **state)
{
    (void)state;
    kill_child(spawn(close_while_everything_hangs));
    struct engine *later = make_engine(2, 2, 1);
    ucm_store *store = must_open("Posix", NULL);
    assert_loads_from(store, later, 0);
    free_engine(later);
    ucm_store_close(store);
}

static void lookups_return_and_cache_answers_while_metadata_and_writes_are_stuck(void **state)
{
    (void)state;
    struct engine *on_disk = saved_engine(1, 8, 1), *in_cache = make_engine(2, 100, 1);
    static ucm_id ids[4000];
    for (uint32_t i = 0; i < UCM_COUNT(ids); i++)
        memcpy(&ids[i], (uint32_t[]){1, i}, 2 * sizeof(uint32_t));
    struct ucm_batch many = all_of(on_disk);
    many.ids = ids;
    many.count = UCM_COUNT(ids);

    ucm_store *store = must_open("Cache|Posix", NULL);
    inject_fault(ANY_DISK_CALL, HANG);
    assert_int_equal(run(ucm_dump, store, all_of(in_cache)), 0);
    ucm_task *slow[20];
    for (size_t i = 0; i < UCM_COUNT(slow); i++) {
        slow[i] = start(i % 2 ? ucm_lookup_prefix : ucm_lookup, store, many);
        assert_int_equal(ucm_task_poll(slow[i]), -EINPROGRESS);
    }
    ucm_task *quick = start(ucm_lookup_prefix, store, all_of(in_cache));
    assert_int_equal(ucm_task_poll(quick), 0);
    assert_int_equal(finish(quick, 100), 0);
    assert_int_equal(results[99], 0);
    for (size_t i = 1; i < UCM_COUNT(slow); i++)
        ucm_task_free(slow[i]);

    clear_faults();
    static int32_t found[UCM_COUNT(ids)];
    assert_int_equal(ucm_task_wait(slow[0], -1), 0);
    assert_int_equal(ucm_task_results(slow[0], found, UCM_COUNT(found)), 0);
    for (size_t i = 0; i < UCM_COUNT(found); i++)
        assert_int_equal(found[i], i < 8 ? 1 : -ENOENT);
    ucm_task_free(slow[0]);
    free_engine(on_disk);
    free_engine(in_cache);
    ucm_store_close(store);
}

static void look_up_and_cancel(ucm_store *store, struct engine *engine, size_t turns)
{
    const operation others[] = {ucm_lookup, ucm_load, ucm_pin, ucm_prefetch, ucm_dump};
    for (size_t turn = 0; turn < turns; turn++) {
        struct ucm_batch batch = blocks_of(engine, turn * 7 % (engine->blocks - 4), 4);
        assert_int_equal(run(ucm_lookup_prefix, store, batch), 0);
        assert_true(results[3] >= 0);
        ucm_task *task = start(others[turn % UCM_COUNT(others)], store, batch);
        if (turn % 3 == 0)
            ucm_task_wait(task, (int64_t)(turn % 100));
        ucm_task_free(task);
    }
}

/* The sanitizers' allocators report nothing here; LeakSanitizer judges those builds instead. */
static size_t heap_in_use(void)
{
    return mallinfo2().uordblks;
}

static void ten_thousand_lookups_among_cancelled_tasks_leave_nothing_behind(void **state)
{
    (void)state;
    struct engine *engine = make_engine_with(1, 200, 1, (uint64_t[]){5000, 0});
    ucm_store *store = must_open("Cache|Posix", SETTINGS("cache_buffer_capacity_gb", "1MiB"));
    save_all(store, engine);
    look_up_and_cancel(store, engine, 1000);
    size_t descriptors = count_entries("/proc/self/fd"), heap = heap_in_use();
    look_up_and_cancel(store, engine, 10000);
    EVENTUALLY(stats_of(store).cache_pinned_records == 0);
    EVENTUALLY(count_entries("/proc/self/fd") <= descriptors);
    EVENTUALLY(heap_in_use() <= heap + 128 * UCM_KIB); /* the threads' caches of freed blocks */
    assert_int_equal(run(ucm_load, store, all_of(engine)), 0);
    assert_blocks_right(engine, 0, 200);
    free_engine(engine);
    ucm_store_close(store);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(a_hung_read_times_out_trips_the_breaker_and_touches_nothing_later),
        TEST(a_cancelled_task_ends_while_its_reads_hang),
        TEST(a_record_is_invisible_on_disk_until_it_is_whole),
        TEST(a_mount_that_hangs_at_start_is_left_out_until_it_answers),
        TEST(a_hung_tier_holds_up_neither_the_queue_nor_the_tier_below),
        TEST(a_tier_that_keeps_failing_slowly_cools_down_and_is_tried_again),
        TEST(closing_returns_while_the_mount_hangs_and_late_calls_do_no_harm),
        TEST(lookups_return_and_cache_answers_while_metadata_and_writes_are_stuck),
        TEST(ten_thousand_lookups_among_cancelled_tasks_leave_nothing_behind),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
