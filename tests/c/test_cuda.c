/* The CUDA device against the stand-in driver. tests/gpu has the tests for a real one. */
#include "stand_in_driver.h"
#include "support.h"

static const uint64_t small_pages[] = {16384, 16384, 4096, 0};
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

static void small_pages_share_a_dma_and_a_kernel(void **state)
{
    (void)state;
    round_trip(make_engine_with(1, 64, 8, small_pages));
    assert_int_equal(stand_in.launches, 3 * 8);
    assert_int_equal(stand_in.copies, stand_in.launches);
    assert_true(stand_in.device_bytes / 2 <= 64 * UCM_MIB);
}

static void records_beyond_the_staging_buffer_and_odd_sizes_arrive(void **state)
{
    (void)state;
    round_trip(make_engine_with(1, 512, 256, (uint64_t[]){49168, 16, 32, 16384, 1024, 4096, 0}));
    round_trip(make_engine(2, 12, 4));
}

static void copies_work_without_a_compiler_device_memory_or_pinning(void **state)
{
    (void)state;
    atomic_bool *lacks[] = {&stand_in.no_compiler, &stand_in.no_device_memory,
                            &stand_in.no_pinning};
    for (unsigned i = 0; i < UCM_COUNT(lacks); i++) {
        *lacks[i] = true;
        round_trip(make_engine_with(i, 8, 4, small_pages));
        *lacks[i] = false;
        assert_int_equal(stand_in.launches > 0, lacks[i] == &stand_in.no_pinning);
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
        GPU_TEST(small_pages_share_a_dma_and_a_kernel),
        GPU_TEST(records_beyond_the_staging_buffer_and_odd_sizes_arrive),
        GPU_TEST(copies_work_without_a_compiler_device_memory_or_pinning),
        GPU_TEST(transfers_wait_for_the_engines_stream_or_event),
        GPU_TEST(a_task_that_is_cancelled_or_fails_ends_only_after_its_dma),
        GPU_TEST(a_task_times_out_behind_an_engine_that_is_stuck),
        GPU_TEST(a_missing_gpu_is_an_error),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
