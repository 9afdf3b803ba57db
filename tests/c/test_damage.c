/* Files that are not what was written. */
#include "support.h"

#include <fcntl.h>
#include <unistd.h>

static void flip(const char *path, off_t offset)
{
    int fd = open(path, O_RDWR);
    uint8_t byte = 0;
    assert_int_equal(pread(fd, &byte, 1, offset), 1);
    byte ^= 0x10;
    assert_int_equal(pwrite(fd, &byte, 1, offset), 1);
    close(fd);
}

static struct engine *saved_engine(size_t blocks, uint32_t record_blocks)
{
    struct engine *engine = make_engine(1, blocks, record_blocks);
    ucm_store *store = must_open("Posix", NULL);
    save_all(store, engine);
    ucm_store_close(store);
    return engine;
}

static void assert_caught_and_repaired(struct engine *engine, const char *pipeline, bool direct,
                                       unsigned damaged)
{
    ucm_store *store = must_open(pipeline, SETTINGS("io_direct", direct ? "on" : "off"));
    assert_int_equal(run(ucm_load, store, all_of(engine)), -EBADMSG);
    assert_int_equal(stats_of(store).damaged_records, damaged);
    assert_int_equal(prefix_hits(store, engine), 0);
    save_all(store, engine);
    ucm_store_close(store);

    store = must_open("Posix", NULL);
    assert_loads_from(store, engine, 0);
    ucm_store_close(store);
}

static void a_flipped_bit_anywhere_is_caught(void **state)
{
    (void)state;
    struct engine *engine = saved_engine(2, 2);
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
    struct engine *engine = saved_engine(2, 2);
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
    struct engine *engine = saved_engine(2, 1);
    const struct listing *files = list_files(disk_path);
    assert_int_equal(
        renameat2(AT_FDCWD, files->paths[0], AT_FDCWD, files->paths[1], RENAME_EXCHANGE), 0);
    assert_caught_and_repaired(engine, "Cache|Posix", false, 2);
    free_engine(engine);
}

static void a_damaged_shard_never_reaches_the_engine(void **state)
{
    (void)state;
    struct engine *engine = saved_engine(1, 1);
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

static void a_sound_copy_further_down_replaces_a_damaged_one(void **state)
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

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(a_flipped_bit_anywhere_is_caught),
        TEST(a_truncated_file_is_caught),
        TEST(swapped_files_are_caught),
        TEST(a_damaged_shard_never_reaches_the_engine),
        TEST(a_cancelled_load_leaves_no_damaged_bytes_either),
        TEST(a_sound_copy_further_down_replaces_a_damaged_one),
        TEST(a_record_of_another_shape_is_refused_and_kept),
        TEST(a_deleted_file_is_written_again_from_cache),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
