/* What every task does when nothing goes wrong. */
#include "support.h"

#include <sys/stat.h>

static const char *const pipelines[] = {"Cache",     "Cache|Empty", "Posix",          "NFS",
                                        "Cache|NFS", "Posix|NFS",   "Cache|Posix|NFS"};

static void every_pipeline_gives_back_what_it_took(void **state)
{
    (void)state;
    for (unsigned i = 0; i < 2 * UCM_COUNT(pipelines); i++) {
        ucm_store *store = must_open(pipelines[i / 2], SETTINGS("io_direct", i % 2 ? "on" : "off"));
        struct engine *engine = make_engine(i, 11, 4);
        assert_int_equal(prefix_hits(store, engine), 0);
        assert_int_equal(run(ucm_load, store, all_of(engine)), -ENOENT);
        save_all(store, engine);
        assert_int_equal(prefix_hits(store, engine), 11);
        assert_loads_from(store, engine, 0);
        free_engine(engine);
        ucm_store_close(store);
    }
}

static void empty_keeps_nothing(void **state)
{
    (void)state;
    ucm_store *store = must_open("Empty", NULL);
    struct engine *engine = make_engine(1, 3, 1);
    save_all(store, engine);
    assert_int_equal(prefix_hits(store, engine), 0);
    assert_int_equal(run(ucm_load, store, all_of(engine)), -ENOENT);
    free_engine(engine);
    ucm_store_close(store);
}

static void a_load_from_below_fills_the_tiers_above(void **state)
{
    (void)state;
    const char *const above[] = {"Cache|Posix|NFS", "Posix|NFS"};
    for (unsigned i = 0; i < UCM_COUNT(above); i++) {
        struct engine *engine = make_engine(i, 6, 2);
        ucm_store *store = must_open("NFS", SETTINGS("nfs_storage_backends", second_disk_path));
        save_all(store, engine);
        ucm_store_close(store);

        store = must_open(above[i], NULL);
        assert_string_equal(ucm_store_tier_name(store, 2 - i), "NFS");
        assert_null(ucm_store_tier_name(store, 3 - i));
        assert_loads_from(store, engine, 2 - (int)i);
        assert_loads_from(store, engine, 0);
        ucm_store_close(store);

        store = must_open("Posix", NULL);
        assert_loads_from(store, engine, 0);
        ucm_store_close(store);
        free_engine(engine);
    }
}

static void shards_move_one_by_one_in_any_order(void **state)
{
    (void)state;
    const char *const tried[] = {"Cache|Posix", "Posix"};
    for (unsigned i = 0; i < 2 * UCM_COUNT(tried); i++) {
        const char *const *settings = SETTINGS("io_direct", i % 2 ? "on" : "off");
        ucm_store *store = must_open(tried[i / 2], settings);
        struct engine *engine = make_engine(i, 7, 3);
        compute_blocks(engine);
        const uint32_t order[] = {2, 0, 2, 1};
        for (size_t turn = 0; turn < UCM_COUNT(order); turn++) {
            assert_int_equal(prefix_hits(store, engine), 0);
            assert_int_equal(run(ucm_dump, store, shard_of(engine, 0, 7, order[turn])), 0);
        }
        assert_int_equal(prefix_hits(store, engine), 7);
        ucm_store_close(store);

        store = must_open(tried[i / 2], settings);
        clear_blocks(engine);
        assert_int_equal(run(ucm_load, store, shard_of(engine, 0, 7, 1)), 0);
        assert_false(block_is_right(engine, 0));
        ucm_task *last = start(ucm_load, store, shard_of(engine, 0, 7, 2));
        assert_int_equal(run(ucm_load, store, shard_of(engine, 0, 7, 0)), 0);
        assert_int_equal(finish(last, 7), 0);
        assert_blocks_right(engine, 0, 7);
        free_engine(engine);
        ucm_store_close(store);
    }
}

static void two_writers_shards_are_never_merged(void **state)
{
    (void)state;
    ucm_store *one = must_open("Cache|Posix", NULL), *other = must_open("Cache|Posix", NULL);
    struct engine *engine = make_engine(1, 2, 1);
    assert_int_equal(run(ucm_dump, other, shard_of(engine, 0, 2, 2)), 0);
    compute_blocks(engine);
    assert_int_equal(run(ucm_dump, one, shard_of(engine, 0, 2, 0)), 0);
    assert_int_equal(run(ucm_dump, one, shard_of(engine, 0, 2, 1)), 0);
    assert_int_equal(prefix_hits(one, engine), 0);
    assert_int_equal(run(ucm_dump, one, shard_of(engine, 0, 2, 2)), 0);
    assert_loads_from(other, engine, 0);
    free_engine(engine);
    ucm_store_close(one);
    ucm_store_close(other);
}

static void a_partial_record_expires(void **state)
{
    (void)state;
    ucm_store *store = must_open("Cache", SETTINGS("timeout_ms", "1000"));
    struct engine *engine = make_engine(1, 1, 1);
    assert_int_equal(run(ucm_dump, store, shard_of(engine, 0, 1, 0)), 0);
    assert_true(stats_of(store).cache_used_bytes > 0);
    EVENTUALLY(stats_of(store).cache_used_bytes == 0);
    free_engine(engine);
    ucm_store_close(store);
}

static void stats_count_every_members_pins_and_fit_an_older_caller(void **state)
{
    (void)state;
    ucm_store *store = must_open("Cache", NULL), *other = must_open("Cache", NULL);
    struct engine *engine = make_engine(1, 4, 1);
    assert_int_equal(run(ucm_dump, store, blocks_of(engine, 0, 3)), 0);
    assert_int_equal(run(ucm_dump, store, shard_of(engine, 3, 1, 0)), 0);
    ucm_task *pin = start(ucm_pin, store, blocks_of(engine, 0, 2));
    assert_int_equal(ucm_task_wait(pin, -1), 0);
    assert_int_equal(stats_of(other).cache_pinned_records, 3);

    struct ucm_stats older = {.size = offsetof(struct ucm_stats, cache_pinned_records),
                              .cache_pinned_records = 77};
    assert_int_equal(ucm_store_stats(store, &older), 0);
    assert_true(older.cache_used_bytes > 0);
    assert_int_equal(older.cache_pinned_records, 77);

    ucm_task_free(pin);
    assert_int_equal(run(ucm_remove, store, blocks_of(engine, 3, 1)), 0);
    assert_int_equal(stats_of(other).cache_pinned_records, 0);
    free_engine(engine);
    ucm_store_close(other);
    ucm_store_close(store);
}

static void a_lookup_finds_the_longest_short_record(void **state)
{
    (void)state;
    const char *const tried[] = {"Cache", "Posix"};
    for (unsigned i = 0; i < UCM_COUNT(tried); i++) {
        ucm_store *store = must_open(tried[i], NULL);
        struct engine *engine = make_engine(i, 12, 4);
        compute_blocks(engine);
        assert_int_equal(run(ucm_dump, store, blocks_of(engine, 0, 5)), 0);
        assert_int_equal(prefix_hits(store, engine), 5);
        assert_int_equal(run(ucm_dump, store, blocks_of(engine, 4, 3)), 0);
        assert_int_equal(run(ucm_dump, store, blocks_of(engine, 8, 4)), 0);
        assert_int_equal(prefix_hits(store, engine), 7);

        assert_int_equal(run(ucm_lookup, store, all_of(engine)), 0);
        for (size_t block = 0; block < 12; block++)
            assert_int_equal(results[block], block == 7 ? -ENOENT : 0);
        free_engine(engine);
        ucm_store_close(store);
    }
}

static void a_load_from_inside_a_record_leaves_earlier_blocks_alone(void **state)
{
    (void)state;
    struct engine *engine = make_engine(1, 10, 4);
    ucm_store *store = must_open("Posix", NULL);
    save_all(store, engine);
    ucm_store_close(store);

    store = must_open("Cache|Posix", NULL);
    for (int tier = 1; tier >= 0; tier--) {
        clear_blocks(engine);
        assert_int_equal(run(ucm_load, store, blocks_of(engine, 3, 7)), 0);
        assert_int_equal(results[0], tier);
        assert_blocks_right(engine, 3, 7);
        for (size_t block = 0; block < 3; block++)
            assert_true(block_is_clear(engine, block));
    }
    free_engine(engine);
    ucm_store_close(store);
}

static void a_hit_needs_every_ranks_part(void **state)
{
    (void)state;
    ucm_store *worker = must_open("Cache|Posix", NULL);
    ucm_store *scheduler = must_open("Cache|Posix", SETTINGS("device", "none"));
    struct engine *engine = make_engine(1, 6, 2);
    const struct ucm_part parts[] = {{.heads = 1}, {.first_head = 1, .heads = 1}};
    for (size_t rank = 0; rank < 2; rank++) {
        ucm_layout_free(engine->layout);
        engine->part = parts[rank];
        assert_int_equal(ucm_layout_create(&engine->spec, &engine->layout), 0);
        assert_int_equal(run(ucm_dump, worker, blocks_of(engine, 0, rank ? 4 : 6)), 0);
    }
    ucm_layout_free(engine->layout);
    struct ucm_layout_spec both = {
        .size = sizeof both, .parts = parts, .part_count = 2, .record_blocks = 2};
    assert_int_equal(ucm_layout_create(&both, &engine->layout), 0);
    assert_int_equal(prefix_hits(scheduler, engine), 4);
    free_engine(engine);
    ucm_store_close(scheduler);
    ucm_store_close(worker);
}

static void one_ranks_lost_file_is_a_miss_until_that_rank_stores_it_again(void **state)
{
    (void)state;
    ucm_store *store = must_open("Posix", NULL);
    const struct ucm_part parts[] = {{.heads = 1}, {.first_head = 1, .heads = 1}};
    struct engine *ranks[] = {make_engine(1, 1, 1), make_engine(1, 1, 1)};
    struct engine *both = make_engine(1, 1, 1);
    ucm_layout_free(both->layout);
    both->spec.parts = parts;
    both->spec.part_count = 2;
    assert_int_equal(ucm_layout_create(&both->spec, &both->layout), 0);
    for (size_t rank = 0; rank < 2; rank++) {
        ucm_layout_free(ranks[rank]->layout);
        ranks[rank]->part = parts[rank];
        assert_int_equal(ucm_layout_create(&ranks[rank]->spec, &ranks[rank]->layout), 0);
        save_all(store, ranks[rank]);
    }
    for (size_t file = 0; file < 2; file++) {
        assert_int_equal(prefix_hits(store, both), 1);
        assert_int_equal(run(ucm_remove, store, all_of(ranks[file])), 0);
        assert_int_equal(list_files(disk_path)->count, 1);
        assert_int_equal(prefix_hits(store, both), 0);
        save_all(store, ranks[file]);
        free_engine(ranks[file]);
    }
    assert_int_equal(prefix_hits(store, both), 1);
    free_engine(both);
    ucm_store_close(store);
}

static void a_removal_reaches_every_tier_and_partial_records(void **state)
{
    (void)state;
    ucm_store *store = must_open("Cache|Posix|NFS", NULL);
    struct engine *engine = make_engine(1, 4, 1);
    assert_int_equal(run(ucm_dump, store, blocks_of(engine, 0, 3)), 0);
    assert_int_equal(run(ucm_dump, store, shard_of(engine, 3, 1, 0)), 0);
    assert_int_equal(run(ucm_remove, store, blocks_of(engine, 1, 3)), 0);
    assert_int_equal(run(ucm_dump, store, shard_of(engine, 3, 1, 1)), 0);
    assert_int_equal(run(ucm_dump, store, shard_of(engine, 3, 1, 2)), 0);
    assert_int_equal(flush(store), 0);

    assert_int_equal(run(ucm_lookup, store, all_of(engine)), 0);
    assert_memory_equal(results, ((int32_t[]){0, -ENOENT, -ENOENT, -ENOENT}), 4 * sizeof *results);
    assert_int_equal(list_files(disk_path)->count, 1);
    assert_int_equal(list_files(second_disk_path)->count, 1);
    free_engine(engine);
    ucm_store_close(store);
}

static void a_prefetch_brings_records_into_cache(void **state)
{
    (void)state;
    struct engine *engine = make_engine(1, 8, 2);
    ucm_store *store = must_open("Posix", NULL);
    save_all(store, engine);
    ucm_store_close(store);

    store = must_open("Cache|Posix", SETTINGS("device", "none"));
    struct ucm_batch head = blocks_of(engine, 0, 4);
    assert_int_equal(ucm_prefetch(store, &head, NULL), 0);
    assert_int_equal(run(ucm_prefetch, store, blocks_of(engine, 4, 4)), 0);
    EVENTUALLY(prefix_hits(store, engine) == 8 && results[0] == 0 && results[2] == 0);
    ucm_store *worker = must_open("Cache|Posix", NULL);
    assert_loads_from(worker, engine, 0);
    free_engine(engine);
    ucm_store_close(worker);
    ucm_store_close(store);
}

static void a_flush_covers_dumps_that_are_still_running(void **state)
{
    (void)state;
    ucm_store *store = must_open("Cache|Posix", NULL);
    struct engine *engine = make_engine(1, 100, 1);
    ucm_task *dump = start(ucm_dump, store, all_of(engine));
    assert_int_equal(flush(store), 0);
    assert_int_equal(list_files(disk_path)->count, 100);
    assert_int_equal(ucm_task_poll(dump), 0);
    ucm_store_close(store);
    ucm_task_free(dump);
    free_engine(engine);
}

static void closing_finishes_the_dumps_in_flight(void **state)
{
    (void)state;
    ucm_store *store = must_open("Cache|Posix", NULL);
    struct engine *engine = make_engine(1, 100, 1);
    ucm_task *dump = start(ucm_dump, store, all_of(engine));
    ucm_store_close(store);
    assert_int_equal(finish(dump, 100), 0);
    assert_int_equal(list_files(disk_path)->count, 100);
    free_engine(engine);
}

static void several_directories_share_the_records(void **state)
{
    (void)state;
    ucm_store *store = must_open("Posix", SETTINGS("storage_backends", second_disk_path));
    struct engine *engine = make_engine(1, 40, 1);
    save_all(store, engine);
    size_t in_first = list_files(disk_path)->count;
    assert_in_range(in_first, 1, 39);
    assert_int_equal(list_files(second_disk_path)->count, 40 - in_first);
    assert_loads_from(store, engine, 0);
    free_engine(engine);
    ucm_store_close(store);
}

static mode_t mode_of(const char *path)
{
    struct stat file;
    assert_int_equal(stat(path, &file), 0);
    return file.st_mode & 0777;
}

static void files_are_private_unless_opened_to_the_group(void **state)
{
    (void)state;
    for (unsigned shared = 0; shared < 2; shared++) {
        const char *directory = shared ? second_disk_path : disk_path;
        ucm_store *store = must_open("Cache|NFS", SETTINGS("nfs_storage_backends", directory,
                                                           "share_with_group", shared ? "1" : "0"));
        struct engine *engine = make_engine(1, 1, 1);
        save_all(store, engine);
        char root[PATH_MAX];
        snprintf(root, sizeof root, "%s/ucm-v1", directory);
        assert_int_equal(mode_of(root), shared ? 0770 : 0700);
        assert_int_equal(mode_of(list_files(directory)->paths[0]), shared ? 0660 : 0600);
        assert_int_equal(mode_of(list_files(pool_path)->paths[0]), shared ? 0660 : 0600);
        free_engine(engine);
        ucm_store_close(store);
    }
}

/* Returns the store if all went right: only the main thread may assert. */
static void *use_store(void *store)
{
    static _Atomic unsigned users;
    unsigned user = users++;
    bool right = true;
    for (unsigned turn = 0; turn < 24; turn++) {
        struct engine *engine = make_engine((user + turn) % 5, 12, 3);
        compute_blocks(engine);
        right &= run(turn % 6 == 5 ? ucm_remove : ucm_dump, store, all_of(engine)) == 0;
        clear_blocks(engine);
        run(ucm_load, store, blocks_of(engine, 0, prefix_hits(store, engine)));
        for (size_t block = 0; block < 12; block++)
            right &= block_is_right(engine, block) ||
                     (results[block] == -ENOENT && block_is_clear(engine, block));
        ucm_task_free(start(ucm_load, store, all_of(engine)));
        free_engine(engine);
    }
    return right ? store : NULL;
}

static void threads_and_handles_share_a_small_cache(void **state)
{
    (void)state;
    const char *const *settings = SETTINGS("cache_buffer_capacity_gb", "3MiB");
    ucm_store *stores[] = {must_open("Cache|Posix", settings), must_open("Cache|Posix", settings)};
    pthread_t threads[4];
    for (size_t i = 0; i < UCM_COUNT(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, use_store, stores[i % 2]), 0);
    for (size_t i = 0; i < UCM_COUNT(threads); i++) {
        void *right = NULL;
        pthread_join(threads[i], &right);
        assert_non_null(right);
    }
    assert_int_equal(stats_of(stores[0]).damaged_records + stats_of(stores[1]).damaged_records, 0);
    ucm_store_close(stores[0]);
    ucm_store_close(stores[1]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(every_pipeline_gives_back_what_it_took),
        TEST(empty_keeps_nothing),
        TEST(a_load_from_below_fills_the_tiers_above),
        TEST(shards_move_one_by_one_in_any_order),
        TEST(two_writers_shards_are_never_merged),
        TEST(a_partial_record_expires),
        TEST(stats_count_every_members_pins_and_fit_an_older_caller),
        TEST(a_lookup_finds_the_longest_short_record),
        TEST(a_load_from_inside_a_record_leaves_earlier_blocks_alone),
        TEST(a_hit_needs_every_ranks_part),
        TEST(one_ranks_lost_file_is_a_miss_until_that_rank_stores_it_again),
        TEST(a_removal_reaches_every_tier_and_partial_records),
        TEST(a_prefetch_brings_records_into_cache),
        TEST(a_flush_covers_dumps_that_are_still_running),
        TEST(closing_finishes_the_dumps_in_flight),
        TEST(several_directories_share_the_records),
        TEST(files_are_private_unless_opened_to_the_group),
        TEST(threads_and_handles_share_a_small_cache),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
