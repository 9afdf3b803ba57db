/* Files that are not what was written. */
#include "faults.h"

#include <fcntl.h>
#include <ftw.h>
#include <linux/capability.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static void assert_caught_and_repaired(struct engine *engine, const char *pipeline, bool direct,
                                       unsigned damaged)
{
    ucm_store *store = must_open(pipeline, SETTINGS("io_direct", direct ? "on" : "off"));
    watch_warnings();
    assert_int_equal(run(ucm_load, store, all_of(engine)), -EBADMSG);
    assert_int_equal(stats_of(store).damaged_records, damaged);
    assert_int_equal(prefix_hits(store, engine), 0);
    save_all(store, engine);
    ucm_store_close(store);
    assert_warned_once("is damaged");

    store = must_open("Posix", NULL);
    assert_loads_from(store, engine, 0);
    ucm_store_close(store);
}

static void a_flipped_bit_anywhere_is_caught(void **state)
{
    (void)state;
    struct engine *engine = saved_engine(1, 2, 2);
    for (off_t offset = 0; offset < 4096 + 200000; offset += offset < 104 ? 2 : 9973) {
        flip(list_files(disk_path)->paths[0], offset);
        assert_caught_and_repaired(engine, offset % 4 ? "Cache|Posix" : "Posix", offset % 3 == 0,
                                   1);
    }
    free_engine(engine);
}

static void a_truncated_file_is_caught(void **state)
{
    (void)state;
    struct engine *engine = saved_engine(1, 2, 2);
    const off_t lengths[] = {0, 100, 4096, 100001, 196608};
    for (size_t i = 0; i < 2 * UCM_COUNT(lengths); i++) {
        assert_int_equal(truncate(list_files(disk_path)->paths[0], lengths[i / 2]), 0);
        assert_caught_and_repaired(engine, "Cache|Posix", i % 2, 1);
    }
    free_engine(engine);
}

static void swapped_files_are_caught(void **state)
{
    (void)state;
    struct engine *engine = saved_engine(1, 2, 1);
    const struct listing *files = list_files(disk_path);
    assert_int_equal(
        renameat2(AT_FDCWD, files->paths[0], AT_FDCWD, files->paths[1], RENAME_EXCHANGE), 0);
    assert_caught_and_repaired(engine, "Cache|Posix", false, 2);
    free_engine(engine);
}

static void a_damaged_shard_never_reaches_the_engine(void **state)
{
    (void)state;
    struct engine *engine = saved_engine(1, 1, 1);
    flip(list_files(disk_path)->paths[0], 5000);
    ucm_store *store = must_open("Posix", NULL);
    assert_int_equal(run(ucm_load, store, shard_of(engine, 0, 1, 0)), -EBADMSG);
    assert_true(block_is_clear(engine, 0));
    free_engine(engine);
    ucm_store_close(store);
}

static void a_cancelled_load_leaves_no_damaged_bytes_either(void **state)
{
    (void)state;
    struct engine *engine = make_engine_with(1, 1, 1, (uint64_t[]){UCM_MIB, 0});
    ucm_store *store = must_open("Posix", NULL);
    for (int64_t delay = 0; delay < 600 * UCM_MICROSECOND; delay += 5 * UCM_MICROSECOND) {
        assert_int_equal(run(ucm_remove, store, all_of(engine)), 0);
        save_all(store, engine);
        flip(list_files(disk_path)->paths[0], 5000);
        ucm_task *load = start(ucm_load, store, all_of(engine));
        for (int64_t until = ucm_now() + delay; ucm_now() < until;)
            sched_yield();
        ucm_task_free(load);
        assert_true(block_is_clear(engine, 0));
        ucm_store_close(store); /* the reader may still be removing the file */
        store = must_open("Posix", NULL);
    }
    free_engine(engine);
    ucm_store_close(store);
}

static void an_intact_copy_further_down_replaces_a_damaged_one(void **state)
{
    (void)state;
    struct engine *engine = make_engine(1, 1, 1);
    ucm_store *store = must_open("Posix|NFS", NULL);
    save_all(store, engine);
    flip(list_files(disk_path)->paths[0], 5000);
    assert_loads_from(store, engine, 1);
    assert_loads_from(store, engine, 0);
    free_engine(engine);
    ucm_store_close(store);
}

static void a_record_of_another_shape_is_refused_and_kept(void **state)
{
    (void)state;
    struct engine *engine = make_engine_with(1, 1, 1, (uint64_t[]){8192, 4096, 0});
    struct engine *other = make_engine_with(1, 1, 1, (uint64_t[]){4096, 8192, 0});
    for (int tier = 0; tier < 2; tier++) {
        ucm_store *store = must_open("Cache|Posix", NULL);
        if (tier == 0)
            save_all(store, engine);
        assert_int_equal(run(ucm_load, store, all_of(other)), -EMEDIUMTYPE);
        assert_true(block_is_clear(other, 0));
        assert_loads_from(store, engine, tier);
        ucm_store_close(store);
    }
    free_engine(engine);
    free_engine(other);
}

static void a_deleted_file_is_written_again_from_cache(void **state)
{
    (void)state;
    struct engine *engine = make_engine(1, 3, 1);
    ucm_store *store = must_open("Cache|Posix", NULL);
    save_all(store, engine);
    assert_int_equal(unlink(list_files(disk_path)->paths[1]), 0);
    assert_int_equal(prefix_hits(store, engine), 3);
    EVENTUALLY(list_files(disk_path)->count == 3);

    assert_int_equal(flush(store), 0);
    ucm_store_close(store);
    store = must_open("Cache|Posix", NULL);
    assert_loads_from(store, engine, 1);
    assert_int_equal(unlink(list_files(disk_path)->paths[1]), 0);
    save_all(store, engine);
    assert_int_equal(list_files(disk_path)->count, 3);
    free_engine(engine);
    ucm_store_close(store);
}

static char *join(char *path, const char *directory, const char *name)
{
    assert_true(snprintf(path, PATH_MAX, "%s/%s", directory, name) < PATH_MAX);
    return path;
}

enum obstacle {
    EMPTY_DIRECTORY,
    FULL_DIRECTORY,
    FIFO,
    LINK_TO_A_DEVICE,
    LINK_TO_A_FOREIGN_FILE,
    EMPTY_FILE,
    DANGLING_LINK,
    LINK_TO_ITSELF,
    OBSTACLES,
};

static void replace_with(const char *path, enum obstacle obstacle)
{
    char inner[PATH_MAX], foreign[PATH_MAX];
    close(creat(join(foreign, second_disk_path, "foreign"), 0600));
    remove_tree(path);
    const char *const targets[OBSTACLES] = {[LINK_TO_A_DEVICE] = "/dev/zero",
                                            [LINK_TO_A_FOREIGN_FILE] = foreign,
                                            [DANGLING_LINK] = join(inner, second_disk_path, "none"),
                                            [LINK_TO_ITSELF] = path};
    if (targets[obstacle])
        assert_int_equal(symlink(targets[obstacle], path), 0);
    else if (obstacle == FIFO || obstacle == EMPTY_FILE)
        assert_int_equal(mknod(path, (obstacle == FIFO ? S_IFIFO : S_IFREG) | 0600, 0), 0);
    else
        assert_int_equal(mkdir(path, 0700), 0);
    if (obstacle == FULL_DIRECTORY)
        close(creat(join(inner, path, "precious"), 0600));
}

static void assert_stored_again(struct engine *engine, ucm_store *store)
{
    assert_int_equal(prefix_hits(store, engine), 0);
    save_all(store, engine);
    ucm_store *reader = must_open("Posix", NULL);
    assert_loads_from(reader, engine, 0);
    ucm_store_close(reader);
    assert_int_equal(list_files(second_disk_path)->bytes, 0);
}

static void whatever_takes_a_records_place_costs_one_load_and_makes_way(void **state)
{
    (void)state;
    struct engine *engine = saved_engine(1, 1, 1);
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s", list_files(disk_path)->paths[0]);
    for (enum obstacle obstacle = 0; obstacle < OBSTACLES; obstacle++) {
        replace_with(path, obstacle);
        if (obstacle < DANGLING_LINK) {
            assert_caught_and_repaired(engine, obstacle % 2 ? "Cache|Posix" : "Posix", true, 1);
            replace_with(path, obstacle);
        }
        ucm_store *store = must_open("Posix", NULL);
        assert_int_equal(prefix_hits(store, engine), obstacle < DANGLING_LINK);
        save_all(store, engine);
        assert_loads_from(store, engine, 0);
        ucm_store_close(store);
    }
    assert_int_equal(list_files(disk_path)->count, 3); /* the full directories' files are kept */
    assert_int_equal(chmod(path, 0), 0);
    assert_caught_and_repaired(engine, "Posix", false, 1);
    free_engine(engine);
}

static void a_file_that_is_deleted_after_its_lookup_is_reported_once_and_stored_again(void **state)
{
    (void)state;
    struct engine *engine = saved_engine(1, 3, 1);
    ucm_store *store = must_open("Cache|Posix", NULL);
    assert_int_equal(prefix_hits(store, engine), 3);
    watch_warnings();
    while (list_files(disk_path)->count > 0)
        assert_int_equal(unlink(list_files(disk_path)->paths[0]), 0);
    assert_int_equal(run(ucm_load, store, all_of(engine)), -ENOENT);
    assert_stored_again(engine, store);
    assert_warned_once("deleted");
    free_engine(engine);
    ucm_store_close(store);
}

static void whatever_takes_a_buckets_place_makes_way(void **state)
{
    (void)state;
    struct engine *engine = saved_engine(1, 1, 1);
    char bucket[PATH_MAX];
    snprintf(bucket, sizeof bucket, "%s", list_files(disk_path)->paths[0]);
    *strrchr(bucket, '/') = '\0';
    ucm_store *store = must_open("Posix", NULL);
    for (enum obstacle obstacle = FIFO; obstacle < OBSTACLES; obstacle++) {
        replace_with(bucket, obstacle);
        watch_warnings();
        assert_stored_again(engine, store);
        assert_warned_once("was not a directory");
    }
    free_engine(engine);
    ucm_store_close(store);
}

static void whatever_takes_the_ledgers_place_stops_neither_writes_nor_a_start(void **state)
{
    (void)state;
    char ledger[PATH_MAX];
    join(ledger, disk_path, "ucm-v1/ledger");
    for (enum obstacle obstacle = 0; obstacle < OBSTACLES; obstacle++) {
        struct engine *engine = make_engine(obstacle, 1, 1);
        ucm_store *store = must_open("Posix", SETTINGS("device", "none"));
        replace_with(ledger, obstacle);
        ucm_store_close(store);
        store = must_open("Posix", NULL);
        assert_stored_again(engine, store);
        free_engine(engine);
        ucm_store_close(store);
    }
}

static void a_directory_that_is_deleted_or_replaced_under_a_store_fills_again(void **state)
{
    (void)state;
    struct engine *engine = make_engine(1, 4, 1), *theirs = saved_engine(2, 4, 1);
    char aside[PATH_MAX];
    assert_int_equal(rename(disk_path, join(aside, second_disk_path, "aside")), 0);
    ucm_store *store = must_open("Posix", NULL);
    watch_warnings();
    save_all(store, engine);

    remove_tree(disk_path);
    assert_int_equal(prefix_hits(store, engine), 0);
    save_all(store, engine);
    assert_loads_from(store, engine, 0);

    assert_int_equal(renameat2(AT_FDCWD, aside, AT_FDCWD, disk_path, RENAME_EXCHANGE), 0);
    assert_int_equal(prefix_hits(store, engine), 0);
    assert_loads_from(store, theirs, 0);
    save_all(store, engine);
    assert_loads_from(store, engine, 0);
    assert_no_warning();
    free_engine(engine);
    free_engine(theirs);
    ucm_store_close(store);
}

static mode_t permitted;

static int permit(const char *path, const struct stat *file, int type, struct FTW *walk)
{
    (void)file, (void)walk;
    return chmod(path, permitted & (type == FTW_D ? 0700 : 0600));
}

static void set_writable(bool writable)
{
    permitted = writable ? 0700 : 0500;
    assert_int_equal(nftw(disk_path, permit, 16, FTW_PHYS), 0);
}

static void a_read_only_directory_serves_hits_even_without_its_ledger(void **state)
{
    (void)state;
    struct engine *engine = saved_engine(1, 2, 1), *later = make_engine(2, 3, 1);
    char ledger[PATH_MAX];
    for (int round = 0; round < 2; round++) {
        set_writable(false);
        watch_warnings();
        ucm_store *store = must_open("Posix", NULL);
        assert_int_equal(prefix_hits(store, engine), 2);
        assert_loads_from(store, engine, 0);
        assert_int_equal(run(ucm_dump, store, all_of(later)), -EROFS);
        ucm_store_close(store);
        assert_warned_once("read-only");
        set_writable(true);
        unlink(join(ledger, disk_path, "ucm-v1/ledger"));
    }
    free_engine(engine);
    free_engine(later);
}

static void a_damaged_record_that_cannot_be_removed_fails_once_and_then_misses(void **state)
{
    (void)state;
    const char *const tried[] = {"Posix", "Cache|Posix"};
    for (unsigned i = 0; i < UCM_COUNT(tried); i++) {
        remove_tree(disk_path);
        struct engine *engine = saved_engine(i, 1, 1);
        flip(list_files(disk_path)->paths[0], 5000);
        ucm_store *worker = must_open(tried[i], NULL);
        ucm_store *scheduler = must_open(tried[i], SETTINGS("device", "none"));
        set_writable(false);
        watch_warnings();
        assert_int_equal(prefix_hits(scheduler, engine), 1);
        assert_int_equal(run(ucm_load, worker, all_of(engine)), -EBADMSG);
        assert_int_equal(prefix_hits(scheduler, engine), 0);
        assert_warned_once("is damaged");

        set_writable(true);
        assert_stored_again(engine, worker);
        assert_int_equal(prefix_hits(scheduler, engine), 1);
        free_engine(engine);
        ucm_store_close(scheduler);
        ucm_store_close(worker);
    }
}

static void fail_to_load_and_stay(void)
{
    struct engine *engine = make_engine(1, 1, 1);
    assert_int_equal(run(ucm_load, must_open("Cache|Posix", NULL), all_of(engine)), -EBADMSG);
    free_engine(engine);
}

static void damage_that_one_process_cannot_remove_is_hidden_from_the_others(void **state)
{
    (void)state;
    struct engine *engine = saved_engine(1, 1, 1);
    flip(list_files(disk_path)->paths[0], 5000);
    set_writable(false);
    pid_t worker = spawn(fail_to_load_and_stay);
    ucm_store *scheduler = must_open("Cache|Posix", SETTINGS("device", "none"));
    assert_int_equal(prefix_hits(scheduler, engine), 0);
    kill_child(worker);
    set_writable(true);
    free_engine(engine);
    ucm_store_close(scheduler);
}

/* So that the modes of files bind root too. */
static void give_up_capabilities(void)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct none[_LINUX_CAPABILITY_U32S_3] = {{0}};
    syscall(SYS_capset, &header, none);
}

int main(void)
{
    give_up_capabilities();
    const struct CMUnitTest tests[] = {
        TEST(a_flipped_bit_anywhere_is_caught),
        TEST(a_truncated_file_is_caught),
        TEST(swapped_files_are_caught),
        TEST(a_damaged_shard_never_reaches_the_engine),
        TEST(a_cancelled_load_leaves_no_damaged_bytes_either),
        TEST(an_intact_copy_further_down_replaces_a_damaged_one),
        TEST(a_record_of_another_shape_is_refused_and_kept),
        TEST(a_deleted_file_is_written_again_from_cache),
        TEST(whatever_takes_a_records_place_costs_one_load_and_makes_way),
        TEST(a_file_that_is_deleted_after_its_lookup_is_reported_once_and_stored_again),
        TEST(whatever_takes_a_buckets_place_makes_way),
        TEST(whatever_takes_the_ledgers_place_stops_neither_writes_nor_a_start),
        TEST(a_directory_that_is_deleted_or_replaced_under_a_store_fills_again),
        TEST(a_read_only_directory_serves_hits_even_without_its_ledger),
        TEST(a_damaged_record_that_cannot_be_removed_fails_once_and_then_misses),
        TEST(damage_that_one_process_cannot_remove_is_hidden_from_the_others),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
