/* System calls that fail or hang. */
#include "base/sys.h"
#include "support.h"

static _Atomic(const char *) victim;
static _Atomic int victim_errno; /* 0: the call hangs for as long as it is the victim */
static _Atomic unsigned hanging;

static int strike_victim(const char *call)
{
    const char *name = victim;
    if (!name || strcmp(name, call) != 0)
        return 0;
    if (victim_errno)
        return victim_errno;
    hanging++;
    while (victim)
        ucm_sleep(UCM_MILLISECOND);
    hanging--;
    return 0;
}

static void strike(const char *call, int code)
{
    victim_errno = code;
    victim = call;
    ucm_sys_hook = strike_victim;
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

    strike("preadv", 0);
    assert_int_equal(run(ucm_load, store, all_of(engine)), -ETIMEDOUT);
    EVENTUALLY(prefix_hits(store, engine) == 0);
    assert_int_equal(results[0], -ENOENT);
    assert_loads_from(store, in_cache, 0);

    victim = NULL;
    EVENTUALLY(prefix_hits(store, engine) == 4);
    assert_int_equal(run(ucm_prefetch, store, all_of(engine)), 0);
    for (size_t block = 0; block < 4; block++)
        assert_true(block_is_clear(engine, block));
    assert_loads_from(store, engine, 0);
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
    strike("preadv", 0);
    ucm_task *load = start(ucm_load, store, all_of(engine));
    EVENTUALLY(hanging == 2);
    assert_int_equal(ucm_task_wait(load, 1000), -EINPROGRESS);
    assert_int_equal(ucm_task_results(load, results, 2), -EINPROGRESS);
    ucm_task_cancel(load);
    assert_int_equal(ucm_task_poll(load), -ECANCELED);
    ucm_task_free(load);
    victim = NULL;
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
    strike("pwritev", 0);
    assert_int_equal(run(ucm_dump, writer, all_of(engine)), 0);
    EVENTUALLY(hanging == 1);
    assert_int_equal(prefix_hits(writer, engine), 1);
    assert_int_equal(prefix_hits(reader, engine), 0);
    victim = NULL;
    assert_int_equal(flush(writer), 0);
    assert_loads_from(reader, engine, 0);
    free_engine(engine);
    ucm_store_close(reader);
    ucm_store_close(writer);
}

static void a_full_disk_is_reported_by_flush_and_leaves_no_debris(void **state)
{
    (void)state;
    struct engine *engine = make_engine(1, 3, 1);
    ucm_store *store = must_open("Cache|Posix", NULL);
    compute_blocks(engine);
    strike("pwritev", ENOSPC);
    assert_int_equal(run(ucm_dump, store, all_of(engine)), 0);
    assert_int_equal(flush(store), -EIO);
    assert_int_equal(stats_of(store).dropped_records, 3);
    assert_int_equal(list_files(disk_path)->count, 0);
    assert_loads_from(store, engine, 0);
    assert_int_equal(flush(store), 0);
    free_engine(engine);
    ucm_store_close(store);
}

static void a_read_only_directory_serves_hits_but_an_empty_one_is_refused(void **state)
{
    (void)state;
    ucm_store *store = NULL;
    strike("pwrite", EROFS);
    assert_int_equal(try_open(&store, "Posix", NULL), -EROFS);
    assert_non_null(strstr(ucm_last_error(), "storage_backends"));

    victim = NULL;
    struct engine *engine = make_engine(1, 2, 1), *later = make_engine(2, 1, 1);
    store = must_open("Posix", NULL);
    save_all(store, engine);
    ucm_store_close(store);
    strike("pwrite", EROFS);
    store = must_open("Posix", NULL);
    assert_loads_from(store, engine, 0);
    assert_int_equal(run(ucm_dump, store, all_of(later)), -EROFS);
    free_engine(engine);
    free_engine(later);
    ucm_store_close(store);
}

static _Atomic unsigned countdown;

static int fail_when_counted_down(const char *call)
{
    (void)call;
    for (unsigned left = countdown; left > 0;)
        if (atomic_compare_exchange_weak(&countdown, &left, left - 1))
            return left == 1 ? EIO : 0;
    return 0;
}

static void save_restart_and_load(struct engine *engine)
{
    ucm_store *store = NULL;
    const char *const *settings = SETTINGS("cache_buffer_capacity_gb", "1MiB", "io_direct", "on");
    compute_blocks(engine);
    if (try_open(&store, "Cache|Posix", settings) == 0) {
        run(ucm_dump, store, all_of(engine));
        ucm_store_close(store);
    }
    clear_blocks(engine);
    if (try_open(&store, "Cache|Posix", settings) < 0)
        return;
    size_t hits = prefix_hits(store, engine);
    run(ucm_load, store, blocks_of(engine, 0, hits));
    for (size_t block = 0; block < hits; block++)
        assert_true(results[block] < 0 || block_is_right(engine, block));
    ucm_store_close(store);
}

static void each_system_call_may_fail_in_turn(void **state)
{
    (void)state;
    ucm_sys_hook = fail_when_counted_down;
    unsigned nth = 1;
    for (bool fired = true; fired; nth++) {
        struct engine *engine = make_engine(nth, 2, 1);
        countdown = nth;
        save_restart_and_load(engine);
        fired = atomic_exchange(&countdown, 0) == 0;

        ucm_store *store = must_open("Cache|Posix", NULL);
        save_all(store, engine);
        assert_loads_from(store, engine, 0);
        ucm_store_close(store);
        free_engine(engine);
    }
    assert_true(nth > 50);
    assert_int_equal(list_files(pool_path)->count, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(a_hung_read_times_out_trips_the_breaker_and_touches_nothing_later),
        TEST(a_cancelled_task_ends_while_its_reads_hang),
        TEST(a_record_is_invisible_on_disk_until_it_is_whole),
        TEST(a_full_disk_is_reported_by_flush_and_leaves_no_debris),
        TEST(a_read_only_directory_serves_hits_but_an_empty_one_is_refused),
        TEST(each_system_call_may_fail_in_turn),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
