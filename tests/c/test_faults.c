/* Disks that are full or fail, and hosts that lack something. */
#include "faults.h"
#include "python_abi.h"

#include <sys/stat.h>

static void
a_full_disk_is_reported_once_leaves_no_orphan_and_is_written_once_it_has_room(void **state)
{
    (void)state;
    const char *const refusing[] = {"pwritev", "ftruncate", "mkdir", "close", "rename"};
    for (unsigned i = 0; i < UCM_COUNT(refusing); i++) {
        remove_tree(disk_path);
        struct engine *engine = make_engine(i, 3, 1);
        ucm_store *store = must_open("Cache|Posix", NULL);
        compute_blocks(engine);
        watch_warnings();
        inject_fault(refusing[i], i % 2 ? EDQUOT : ENOSPC);
        assert_int_equal(run(ucm_dump, store, all_of(engine)), 0);
        assert_int_equal(flush(store), -EIO);
        assert_int_equal(stats_of(store).dropped_records, 3);
        assert_int_equal(list_files(disk_path)->count, 0);
        assert_loads_from(store, engine, 0);
        assert_int_equal(flush(store), 0);

        clear_faults();
        save_all(store, engine);
        assert_int_equal(list_files(disk_path)->count, 3);
        assert_warned_once("dump kv cache failed");
        free_engine(engine);
        ucm_store_close(store);
    }
}

static void a_store_starts_on_a_full_disk_serves_hits_and_later_keeps_its_budget(void **state)
{
    (void)state;
    struct engine *engine = saved_engine(1, 2, 1), *later = make_engine(2, 40, 1);
    watch_warnings();
    inject_fault("mkdir pwrite pwritev", ENOSPC);
    ucm_store *store = must_open("Posix", SETTINGS("posix_capacity_gb", "2MiB"));
    assert_loads_from(store, engine, 0);
    assert_warned_once("No space");
    assert_int_equal(run(ucm_dump, store, all_of(later)), -ENOSPC);
    clear_faults();
    save_all(store, later);
    assert_in_range(list_files(disk_path)->bytes, UCM_MIB, 2 * UCM_MIB * 115 / 100);
    free_engine(engine);
    free_engine(later);
    ucm_store_close(store);
}

static void a_directory_that_cannot_be_made_yet_is_used_once_it_can(void **state)
{
    (void)state;
    const int faults[] = {ENOSPC, EIO, ESTALE, ENOTCONN};
    struct engine *engine = make_engine(1, 2, 1);
    for (size_t i = 0; i < UCM_COUNT(faults); i++) {
        remove_tree(disk_path);
        watch_warnings();
        inject_fault("mkdir", faults[i]);
        ucm_store *store = must_open("Posix", NULL);
        compute_blocks(engine);
        assert_true(run(ucm_dump, store, all_of(engine)) < 0);
        assert_int_equal(prefix_hits(store, engine), 0);
        clear_faults();
        EVENTUALLY(run(ucm_dump, store, all_of(engine)) == 0);
        assert_loads_from(store, engine, 0);
        ucm_store_close(store);
        assert_warned_once("going without Posix");
    }
    free_engine(engine);
}

static void a_tier_whose_lookups_fail_at_once_is_unhealthy_until_one_succeeds(void **state)
{
    (void)state;
    struct engine *engine = make_engine(1, 2, 1);
    ucm_store *store = must_open("Posix", NULL);
    inject_fault("stat lstat fstatat open openat access", EIO);
    assert_int_equal(prefix_hits(store, engine), 0);
    assert_false(ucm_private_store_is_healthy(store));
    clear_faults();
    assert_int_equal(prefix_hits(store, engine), 0);
    assert_true(ucm_private_store_is_healthy(store));
    free_engine(engine);
    ucm_store_close(store);
}

static void a_read_only_directory_serves_hits_but_an_empty_one_is_refused(void **state)
{
    (void)state;
    ucm_store *store = NULL;
    inject_fault("pwrite", EROFS);
    assert_int_equal(try_open(&store, "Posix", NULL), -EROFS);
    assert_non_null(strstr(ucm_last_error(), "storage_backends"));

    clear_faults();
    struct engine *engine = make_engine(1, 2, 1), *later = make_engine(2, 1, 1);
    store = must_open("Posix", NULL);
    save_all(store, engine);
    ucm_store_close(store);
    inject_fault("pwrite", EROFS);
    store = must_open("Posix", NULL);
    assert_loads_from(store, engine, 0);
    assert_int_equal(run(ucm_dump, store, all_of(later)), -EROFS);
    free_engine(engine);
    free_engine(later);
    ucm_store_close(store);
}

static void a_tier_whose_reads_fail_claims_no_hit_until_one_works(void **state)
{
    (void)state;
    struct engine *engine = saved_engine(1, 4, 1), *other = saved_engine(2, 4, 1);
    ucm_store *worker = must_open("Cache|Posix", NULL);
    ucm_store *scheduler = must_open("Cache|Posix", SETTINGS("device", "none"));
    watch_warnings();
    inject_fault("preadv", EIO);
    assert_int_equal(run(ucm_load, worker, all_of(engine)), -EIO);
    assert_int_equal(prefix_hits(scheduler, engine), 0);
    assert_int_equal(prefix_hits(scheduler, other), 0);
    clear_faults();
    EVENTUALLY(prefix_hits(scheduler, other) == 4);
    assert_loads_from(worker, engine, 1);
    assert_warned_once("load kv cache failed");
    free_engine(engine);
    free_engine(other);
    ucm_store_close(scheduler);
    ucm_store_close(worker);
}

static ino_t inode_of_the_record(void)
{
    struct stat file;
    assert_int_equal(stat(list_files(disk_path)->paths[0], &file), 0);
    return file.st_ino;
}

static void a_file_that_could_not_be_read_is_replaced_by_the_next_dump_alone(void **state)
{
    (void)state;
    struct engine *engine = saved_engine(1, 1, 1);
    ino_t on_a_bad_sector = inode_of_the_record();
    ucm_store *store = must_open("Posix", NULL);
    inject_fault("preadv", EIO);
    assert_int_equal(run(ucm_load, store, all_of(engine)), -EIO);
    save_all(store, engine);
    ino_t replacement = inode_of_the_record();
    assert_int_not_equal(replacement, on_a_bad_sector);
    save_all(store, engine);
    assert_int_equal(inode_of_the_record(), replacement);
    free_engine(engine);
    ucm_store_close(store);
}

static void without_shared_memory_the_disk_serves_alone_and_cache_alone_names_the_fix(void **state)
{
    (void)state;
    const char *const refusing[] = {"fallocate", "mmap"};
    for (unsigned i = 0; i < UCM_COUNT(refusing); i++) {
        inject_fault(refusing[i], i ? ENOMEM : ENOSPC);
        ucm_store *store = NULL;
        assert_true(try_open(&store, "Cache", NULL) < 0);
        assert_non_null(strstr(ucm_last_error(), i ? "cache_buffer_capacity_gb" : "--shm-size"));
        watch_warnings();
        store = must_open("Cache|Posix", NULL);
        clear_faults();
        assert_int_equal(list_files(pool_path)->count, 0);
        assert_string_equal(ucm_store_tier_name(store, 0), "Posix");
        struct engine *engine = make_engine(i, 3, 1);
        save_all(store, engine);
        assert_loads_from(store, engine, 0);
        assert_warned_once("going without Cache");
        free_engine(engine);
        ucm_store_close(store);
    }
}

static _Atomic unsigned segments_left;
static _Atomic bool has_fallocate;

/* Without fallocate, the pool learns of a full tmpfs from the madvise that follows. */
static int run_out_of_shared_memory(const char *call)
{
    static _Thread_local bool fell_back;
    bool backs =
        has_fallocate ? strcmp(call, "fallocate") == 0 : fell_back && strcmp(call, "madvise") == 0;
    fell_back = !has_fallocate && strcmp(call, "fallocate") == 0;
    if (fell_back)
        return EOPNOTSUPP;
    if (!backs)
        return 0;
    if (segments_left == 0)
        return has_fallocate ? ENOSPC : EFAULT;
    segments_left--;
    return 0;
}

static void shared_memory_that_runs_out_later_only_stops_cache_growing(void **state)
{
    (void)state;
    for (unsigned i = 0; i < 4; i++) {
        has_fallocate = i < 2;
        segments_left = 1 + i % 2; /* the first is the index */
        ucm_sys_hook = run_out_of_shared_memory;
        watch_warnings();
        ucm_store *store = must_open("Cache|Posix", SETTINGS("cache_buffer_capacity_gb", "40MiB"));
        EVENTUALLY(stats_of(store).cache_capacity_bytes == 32 * UCM_MIB * (i % 2));
        struct engine *engine = make_engine(i, 8, 1);
        save_all(store, engine);
        assert_loads_from(store, engine, i % 2 ? 0 : 1);
        free_engine(engine);
        ucm_store_close(store);
        assert_warned_once("Cache stops growing");
    }
}

static void a_host_without_fallocate_has_its_cache_all_the_same(void **state)
{
    (void)state;
    const int refusals[] = {EOPNOTSUPP, ENOSYS, EPERM, EINVAL};
    for (unsigned i = 0; i < UCM_COUNT(refusals); i++) {
        inject_fault(refusals[i] == EINVAL ? "fallocate madvise" : "fallocate", refusals[i]);
        watch_warnings();
        ucm_store *store = must_open("Cache", NULL);
        struct engine *engine = make_engine(i, 8, 1);
        save_all(store, engine);
        assert_loads_from(store, engine, 0);
        assert_no_warning();
        free_engine(engine);
        ucm_store_close(store);
    }
}

static _Atomic(const char *) refuses_once;

/* Only the fcntl that follows posix_fadvise asks for direct I/O: the others are locks. */
static int refuse_direct_io(const char *call)
{
    static _Thread_local bool follows_advice;
    const char *name = refuses_once;
    bool matches =
        name && strcmp(name, call) == 0 && (follows_advice || strcmp(call, "fcntl") != 0);
    follows_advice = strcmp(call, "posix_fadvise") == 0;
    return matches && atomic_exchange(&refuses_once, NULL) ? EINVAL : 0;
}

static void a_refusal_of_direct_io_at_any_step_costs_one_line_and_no_record(void **state)
{
    (void)state;
    const char *const steps[] = {"pwritev", "preadv", "fcntl"};
    ucm_sys_hook = refuse_direct_io;
    for (unsigned i = 0; i < UCM_COUNT(steps); i++) {
        struct engine *engine = i == 0 ? make_engine(i, 4, 1) : saved_engine(i, 4, 1);
        ucm_store *store = must_open("Posix", SETTINGS("io_direct", "true"));
        watch_warnings();
        refuses_once = steps[i];
        if (i == 0)
            save_all(store, engine);
        assert_loads_from(store, engine, 0);
        assert_warned_once("refuses direct I/O");
        free_engine(engine);
        ucm_store_close(store);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(a_full_disk_is_reported_once_leaves_no_orphan_and_is_written_once_it_has_room),
        TEST(a_store_starts_on_a_full_disk_serves_hits_and_later_keeps_its_budget),
        TEST(a_directory_that_cannot_be_made_yet_is_used_once_it_can),
        TEST(a_tier_whose_lookups_fail_at_once_is_unhealthy_until_one_succeeds),
        TEST(a_read_only_directory_serves_hits_but_an_empty_one_is_refused),
        TEST(a_tier_whose_reads_fail_claims_no_hit_until_one_works),
        TEST(a_file_that_could_not_be_read_is_replaced_by_the_next_dump_alone),
        TEST(without_shared_memory_the_disk_serves_alone_and_cache_alone_names_the_fix),
        TEST(shared_memory_that_runs_out_later_only_stops_cache_growing),
        TEST(a_host_without_fallocate_has_its_cache_all_the_same),
        TEST(a_refusal_of_direct_io_at_any_step_costs_one_line_and_no_record),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
