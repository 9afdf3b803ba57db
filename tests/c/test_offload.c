#include "python_abi.h"
#include "support.h"

#define CAPACITY (8 * UCM_MIB) /* some 75 blocks */

static ucm_store *open_small(const char *pipeline)
{
    return must_open(pipeline, SETTINGS("cache_buffer_capacity_gb", "8MiB"));
}

static ucm_task *offload_all(ucm_store *store, struct engine *engine, int outcome)
{
    compute_blocks(engine);
    ucm_task *task = start(ucm_private_offload, store, all_of(engine));
    assert_int_equal(ucm_task_wait(task, -1), outcome);
    clear_blocks(engine);
    return task;
}

static void fill_cache(ucm_store *store, unsigned chain)
{
    struct engine *engine = make_engine(chain, 100, 1);
    save_all(store, engine);
    free_engine(engine);
}

static void offloaded_blocks_stay_until_freed_and_never_reach_the_disk(void **state)
{
    (void)state;
    ucm_store *store = open_small("Cache|Posix");
    struct engine *engine = make_engine(1, 20, 1);
    ucm_task *offloaded = offload_all(store, engine, 0);
    assert_int_equal(flush(store), 0);
    assert_int_equal(list_files(disk_path)->count, 0);
    assert_int_equal(stats_of(store).cache_pinned_records, 20);
    assert_int_equal(stats_of(store).cache_pinned_bytes, stats_of(store).cache_used_bytes);

    fill_cache(store, 2);
    assert_loads_from(store, engine, 0);
    ucm_task_free(offloaded);
    EVENTUALLY(stats_of(store).cache_pinned_bytes == 0);
    for (unsigned chain = 3; chain < 6; chain++)
        fill_cache(store, chain);
    assert_int_equal(prefix_hits(store, engine), 0);
    free_engine(engine);
    ucm_store_close(store);
}

static void offloaded_blocks_take_half_of_cache_at_most(void **state)
{
    (void)state;
    ucm_store *store = open_small("Cache");
    struct engine *large = make_engine(1, 60, 1), *small = make_engine(2, 20, 1);
    ucm_task *refused = offload_all(store, large, -ENOSPC);
    EVENTUALLY(stats_of(store).cache_pinned_bytes <= CAPACITY / 2);
    ucm_task_free(refused);
    EVENTUALLY(stats_of(store).cache_pinned_bytes == 0);
    ucm_task_free(offload_all(store, small, 0));
    free_engine(large);
    free_engine(small);
    ucm_store_close(store);
}

static void one_shard_of_an_offloaded_block_loads_alone(void **state)
{
    (void)state;
    ucm_store *store = open_small("Cache");
    struct engine *engine = make_engine(1, 4, 1);
    ucm_task *offloaded = offload_all(store, engine, 0);
    for (uint32_t shard = 0; shard < engine->spec.shard_count; shard++) {
        assert_false(block_is_right(engine, 2));
        assert_int_equal(run(ucm_load, store, shard_of(engine, 2, 1, shard)), 0);
    }
    assert_true(block_is_right(engine, 2));
    assert_true(block_is_clear(engine, 1) && block_is_clear(engine, 3));
    ucm_task_free(offloaded);
    free_engine(engine);
    ucm_store_close(store);
}

static void offloading_needs_cache_all_shards_and_new_ids(void **state)
{
    (void)state;
    struct engine *engine = make_engine(1, 2, 1);
    ucm_store *store = must_open("Posix", NULL);
    ucm_task_free(offload_all(store, engine, -EINVAL));
    ucm_store_close(store);
    store = open_small("Cache");
    assert_int_equal(run(ucm_private_offload, store, shard_of(engine, 0, 2, 1)), -EINVAL);
    save_all(store, engine);
    ucm_task_free(offload_all(store, engine, -EEXIST));
    free_engine(engine);
    ucm_store_close(store);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(offloaded_blocks_stay_until_freed_and_never_reach_the_disk),
        TEST(offloaded_blocks_take_half_of_cache_at_most),
        TEST(one_shard_of_an_offloaded_block_loads_alone),
        TEST(offloading_needs_cache_all_shards_and_new_ids),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
