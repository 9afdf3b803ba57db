/* The CUDA device against the stand-in driver. tests/gpu has the tests for a real one. */
#include "faults.h"
#include "harness/stand_in_driver.h"

static const uint64_t small_pages[] = {16384, 16384, 4096, 0};
static const uint64_t usual_pages[] = {65536, 32768, 65536, 0};
static const uint64_t large_pages[] = {UCM_MIB, UCM_MIB, UCM_MIB, 0};

static int set_up(void **state)
{
    memset(&stand_in, 0, sizeof stand_in);
    return make_directories(state);
}

static int tear_down(void **state)
{
    remove_directories(state);
    assert_int_equal(stand_in.broken_rules, 0);
    assert_int_equal(stand_in.live_objects, 0);
    return 0;
}

static ucm_store *open_on_gpu(const char *pipeline)
{
    ucm_store *store =
        must_open(pipeline, SETTINGS("device", "cuda", "cache_buffer_capacity_gb", "48MiB"));
    EVENTUALLY(stats_of(store).cache_ready_bytes == stats_of(store).cache_capacity_bytes);
    return store;
}

static struct engine *on_gpu(struct engine *engine)
{
    engine->address_bias = STAND_IN_DEVICE_BIAS;
    return engine;
}

/* From Cache, and from disk with the checksums that the dump made. */
static void round_trip(struct engine *engine)
{
    ucm_store *store = open_on_gpu("Cache|Posix");
    save_all(store, on_gpu(engine));
    assert_loads_from(store, engine, 0);
    ucm_store_close(store);
    store = open_on_gpu("Cache|Posix");
    assert_loads_from(store, engine, 1);
    ucm_store_close(store);
    free_engine(engine);
}

static void large_pages_move_by_dma_from_pinned_memory(void **state)
{
    (void)state;
    round_trip(make_engine_with(1, 12, 1, large_pages)); /* which cross into a second segment */
    assert_int_equal(stand_in.launches, 0);
    assert_int_equal(stand_in.pageable_copies, 0);
}

static void usual_pages_move_in_batches_and_wait_for_no_kernel(void **state)
{
    (void)state;
    round_trip(make_engine_with(1, 64, 8, usual_pages));
    assert_int_equal(stand_in.launches, 0);
    assert_in_range(stand_in.batches, 8 + 2, 8 + 1 + 8);
    assert_int_equal(stand_in.pageable_copies, 0);
}

static void small_pages_are_saved_in_batches_and_loaded_by_one_kernel(void **state)
{
    (void)state;
    ucm_store *store = open_on_gpu("Cache");
    struct engine *engine = on_gpu(make_engine_with(1, 64, 8, small_pages));
    save_all(store, engine);
    assert_int_equal(stand_in.launches, 0);
    assert_int_equal(stand_in.batches, 8);
    stand_in.copies = 0;
    assert_loads_from(store, engine, 0);
    assert_int_equal(stand_in.launches, 1);
    assert_int_equal(stand_in.copies, 8);
    assert_true(stand_in.device_bytes <= 64 * UCM_MIB);
    free_engine(engine);
    ucm_store_close(store);
}

static int hide_last_symbol(const char *call)
{
#define ONE(name, parameters) 1,
    static const int symbols[] = {UCM_CUDA_CALLS(ONE) UCM_CUDA_OPTIONAL_CALLS(ONE)};
    static size_t asked;
    return strcmp(call, "dlsym") == 0 && ++asked % UCM_COUNT(symbols) == 0 ? ENOENT : 0;
}

static void a_driver_without_batches_stages_both_ways(void **state)
{
    (void)state;
    atomic_store(&ucm_sys_hook, hide_last_symbol);
    round_trip(make_engine_with(1, 256, 256, usual_pages)); /* twice the staging buffer */
    assert_int_equal(stand_in.batches, 0);
    assert_in_range(stand_in.launches, 3 * 3, 3 * 12);
    assert_in_range(stand_in.copies, stand_in.launches, stand_in.launches + 3);
}

static void a_layer_of_many_records_is_one_copy(void **state)
{
    (void)state;
    ucm_store *store = open_on_gpu("Cache");
    struct engine *engine = on_gpu(make_engine_with(1, 256, 4, usual_pages));
    save_all(store, engine);
    stand_in.waits_for_copies = 0;
    for (uint32_t shard = 0; shard < 3; shard++)
        assert_int_equal(run(ucm_load, store, shard_of(engine, 0, 256, shard)), 0);
    assert_blocks_right(engine, 0, 256);
    assert_int_equal(stand_in.waits_for_copies, 3);
    free_engine(engine);
    ucm_store_close(store);
}

static void records_move_through_pinned_memory_without_cache(void **state)
{
    (void)state;
    ucm_store *store = open_on_gpu("Posix");
    struct engine *engine = on_gpu(make_engine_with(1, 30, 8, usual_pages));
    save_all(store, engine);
    assert_loads_from(store, engine, 0);
    assert_int_equal(stand_in.pageable_copies, 0);
    assert_int_equal(stand_in.registrations, 1);
    free_engine(engine);
    ucm_store_close(store);
}

static void pinning_that_failed_is_tried_again(void **state)
{
    (void)state;
    stand_in.no_pinning = true;
    ucm_store *store = open_on_gpu("Cache");
    int objects = stand_in.live_objects;
    stand_in.no_pinning = false;
    EVENTUALLY(stand_in.live_objects == objects + 2);
    struct engine *engine = on_gpu(make_engine_with(1, 12, 1, large_pages));
    save_all(store, engine);
    assert_int_equal(stand_in.pageable_copies, 0);
    free_engine(engine);
    ucm_store_close(store);
}

static void records_beyond_the_staging_buffer_and_odd_sizes_arrive(void **state)
{
    (void)state;
    round_trip(make_engine_with(1, 512, 256, (uint64_t[]){49168, 16, 32, 16384, 1024, 4096, 0}));
    round_trip(make_engine(2, 12, 4));
}

static void copies_work_without_a_compiler_device_memory_pinning_or_batches(void **state)
{
    (void)state;
    atomic_bool *lacks[] = {&stand_in.no_compiler, &stand_in.no_device_memory, &stand_in.no_pinning,
                            &stand_in.no_batches};
    for (unsigned i = 0; i < UCM_COUNT(lacks); i++) {
        *lacks[i] = true;
        round_trip(make_engine_with(i, 8, 4, small_pages));
        *lacks[i] = false;
        assert_int_equal(atomic_exchange(&stand_in.launches, 0) > 0, i >= 2);
    }
}

static void compute_late(void *engine)
{
    ucm_sleep(50 * UCM_MILLISECOND);
    compute_blocks(engine);
}

static void clear_late(void *engine)
{
    ucm_sleep(50 * UCM_MILLISECOND);
    clear_blocks(engine);
}

static void transfers_wait_for_the_engines_stream_or_event(void **state)
{
    (void)state;
    ucm_store *store = open_on_gpu("Cache");
    cu_stream compute = NULL;
    cu_event event = NULL;
    cuCtxPushCurrent_v2(NULL);
    cuStreamCreateWithPriority(&compute, UCM_CU_STREAM_NON_BLOCKING, 0);
    cuEventCreate(&event, 0);
    cuCtxPopCurrent_v2(NULL);

    for (unsigned by_event = 0; by_event < 2; by_event++) {
        struct engine *engine = on_gpu(make_engine_with(by_event, 16, 4, small_pages));
        struct ucm_batch batch = all_of(engine);
        *(by_event ? &batch.event : &batch.stream) =
            by_event ? (uintptr_t)event : (uintptr_t)compute;
        for (unsigned loading = 0; loading < 2; loading++) {
            stand_in_enqueue(compute, loading ? clear_late : compute_late, engine);
            cuEventRecord(event, compute);
            assert_int_equal(run(loading ? ucm_load : ucm_dump, store, batch), 0);
        }
        cuStreamSynchronize(compute);
        assert_blocks_right(engine, 0, 16);
        free_engine(engine);
    }
    cuEventDestroy_v2(event);
    cuStreamDestroy_v2(compute);
    ucm_store_close(store);
}

static void a_task_that_is_cancelled_or_fails_ends_only_after_its_dma(void **state)
{
    (void)state;
    ucm_store *store = open_on_gpu("Cache");
    struct engine *engine = on_gpu(make_engine_with(1, 12, 4, large_pages));
    save_all(store, engine);
    int copies = stand_in.copies;
    ucm_task *load = start(ucm_load, store, all_of(engine));
    EVENTUALLY(stand_in.copies > copies);
    ucm_task_cancel(load);
    finish(load, 12);
    assert_int_equal(stand_in.queued, 0);

    stand_in.copies_until_failure = 5;
    assert_int_equal(run(ucm_load, store, blocks_of(engine, 0, 4)), -EIO);
    assert_int_equal(stand_in.queued, 0);
    assert_loads_from(store, engine, 0);
    free_engine(engine);

    engine = on_gpu(make_engine_with(2, 4, 4, large_pages));
    stand_in.copies_until_failure = 5;
    assert_int_equal(run(ucm_dump, store, all_of(engine)), -EIO);
    assert_int_equal(prefix_hits(store, engine), 0);
    free_engine(engine);
    ucm_store_close(store);
}

static void hang_until_set(void *flag)
{
    while (!atomic_load((atomic_bool *)flag))
        ucm_sleep(UCM_MILLISECOND);
}

static void a_task_times_out_behind_an_engine_that_is_stuck(void **state)
{
    (void)state;
    ucm_store *store = must_open("Cache", SETTINGS("device", "cuda", "timeout_ms", "200"));
    struct engine *engine = on_gpu(make_engine_with(1, 4, 1, large_pages));
    atomic_bool unstuck = false;
    cu_stream compute = NULL;
    cuStreamCreateWithPriority(&compute, UCM_CU_STREAM_NON_BLOCKING, 0);
    stand_in_enqueue(compute, hang_until_set, &unstuck);
    struct ucm_batch batch = all_of(engine);
    batch.stream = (uintptr_t)compute;
    ucm_task *dump = start(ucm_dump, store, batch);
    int outcome = ucm_task_wait(dump, 20000000);
    unstuck = true;
    assert_int_equal(outcome, -ETIMEDOUT);
    ucm_task_free(dump);
    ucm_store_close(store);
    cuStreamDestroy_v2(compute);
    assert_int_equal(stand_in.copies, 0);
    free_engine(engine);
}

/* An engine's step that lasts until it is told to end. */
struct step {
    cu_stream stream;
    atomic_bool may_end;
};

static struct ucm_batch during(struct step *step, struct ucm_batch batch)
{
    if (!step->stream) {
        cuStreamCreateWithPriority(&step->stream, UCM_CU_STREAM_NON_BLOCKING, 0);
        stand_in_enqueue(step->stream, hang_until_set, &step->may_end);
    }
    batch.stream = (uintptr_t)step->stream;
    return batch;
}

static int end_step(struct step *step, ucm_task *task, size_t blocks)
{
    step->may_end = true;
    int rc = finish(task, blocks);
    cuStreamDestroy_v2(step->stream);
    return rc;
}

static void a_save_that_waits_calls_no_driver_and_holds_no_reader(void **state)
{
    (void)state;
    ucm_store *store =
        must_open("Posix", SETTINGS("device", "cuda", "posix_data_trans_concurrency", "2"));
    struct engine *engine = on_gpu(make_engine_with(1, 32, 4, usual_pages));
    struct step step = {0};
    struct ucm_batch batch = during(&step, all_of(engine));
    batch.flags = UCM_HAND_OFF;
    int calls = stand_in.calls;
    ucm_task *dump = start(ucm_dump, store, batch);
    assert_int_equal(run(ucm_lookup, store, all_of(engine)), 0);
    assert_int_equal(ucm_task_wait(dump, 50000), -EINPROGRESS);
    assert_in_range(stand_in.calls, calls + 1, calls + 2); /* to record the event, and to sleep */
    compute_blocks(engine);
    assert_int_equal(end_step(&step, dump, 32), 0);
    assert_loads_from(store, engine, 0);
    free_engine(engine);
    ucm_store_close(store);
}

static size_t count_in_cache(ucm_store *store, struct engine *engine)
{
    size_t count = 0;
    run(ucm_lookup, store, all_of(engine));
    for (size_t block = 0; block < engine->blocks; block++)
        count += results[block] == 0;
    return count;
}

static void a_load_reads_the_disk_during_the_step_and_copies_after_it(void **state)
{
    (void)state;
    /* The second does not fit in Cache. */
    for (size_t blocks = 256; blocks <= 512; blocks *= 2) {
        ucm_store *store = open_on_gpu("Posix");
        struct engine *engine = on_gpu(make_engine_with((unsigned)blocks, blocks, 4, usual_pages));
        save_all(store, engine);
        ucm_store_close(store);
        store = open_on_gpu("Cache|Posix");
        struct step step = {0};
        ucm_task *load = start(ucm_load, store, during(&step, all_of(engine)));
        EVENTUALLY(count_in_cache(store, engine) >= 256);
        for (size_t block = 0; block < blocks; block++)
            assert_true(block_is_clear(engine, block));
        assert_int_equal(end_step(&step, load, blocks), 0);
        for (size_t block = 0; block < blocks; block++)
            assert_int_equal(results[block], 1);
        assert_blocks_right(engine, 0, blocks);
        free_engine(engine);
        ucm_store_close(store);
    }
}

static void a_load_that_is_cancelled_during_the_step_ends_at_once_and_copies_nothing(void **state)
{
    (void)state;
    ucm_store *store = open_on_gpu("Cache");
    struct engine *engine = on_gpu(make_engine_with(1, 16, 4, usual_pages));
    save_all(store, engine);
    int copies = stand_in.copies;
    struct step step = {0};
    ucm_task *load = start(ucm_load, store, during(&step, all_of(engine)));
    assert_int_equal(ucm_task_wait(load, 50000), -EINPROGRESS);
    ucm_task_cancel(load);
    assert_int_equal(ucm_task_wait(load, -1), -ECANCELED);
    end_step(&step, load, 16);
    ucm_store_close(store);
    assert_int_equal(stand_in.copies, copies);
    free_engine(engine);
}

static void nothing_is_copied_if_the_wait_for_the_engine_fails(void **state)
{
    (void)state;
    ucm_store *store = open_on_gpu("Cache");
    struct engine *engine = on_gpu(make_engine_with(1, 16, 4, usual_pages));
    stand_in.fails_waits = true;
    assert_int_equal(run(ucm_dump, store, all_of(engine)), -EIO);
    assert_int_equal(stand_in.copies, 0);
    free_engine(engine);
    ucm_store_close(store);
}

static void a_missing_gpu_is_an_error(void **state)
{
    (void)state;
    ucm_store *store = NULL;
    assert_int_equal(try_open(&store, "Cache", SETTINGS("device", "cuda", "device_id", "3")),
                     -ENODEV);
    assert_non_null(strstr(ucm_last_error(), "device 3"));
}

#define GPU_TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        GPU_TEST(large_pages_move_by_dma_from_pinned_memory),
        GPU_TEST(usual_pages_move_in_batches_and_wait_for_no_kernel),
        GPU_TEST(small_pages_are_saved_in_batches_and_loaded_by_one_kernel),
        GPU_TEST(a_driver_without_batches_stages_both_ways),
        GPU_TEST(a_layer_of_many_records_is_one_copy),
        GPU_TEST(records_move_through_pinned_memory_without_cache),
        GPU_TEST(pinning_that_failed_is_tried_again),
        GPU_TEST(records_beyond_the_staging_buffer_and_odd_sizes_arrive),
        GPU_TEST(copies_work_without_a_compiler_device_memory_pinning_or_batches),
        GPU_TEST(transfers_wait_for_the_engines_stream_or_event),
        GPU_TEST(a_task_that_is_cancelled_or_fails_ends_only_after_its_dma),
        GPU_TEST(a_task_times_out_behind_an_engine_that_is_stuck),
        GPU_TEST(a_save_that_waits_calls_no_driver_and_holds_no_reader),
        GPU_TEST(a_load_reads_the_disk_during_the_step_and_copies_after_it),
        GPU_TEST(a_load_that_is_cancelled_during_the_step_ends_at_once_and_copies_nothing),
        GPU_TEST(nothing_is_copied_if_the_wait_for_the_engine_fails),
        GPU_TEST(a_missing_gpu_is_an_error),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
