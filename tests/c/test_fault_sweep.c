/* Each system call and allocation of a store's life fails in turn. */
#include "faults.h"

#define SMALL_SETTINGS                                                                           \
    SETTINGS("cache_buffer_capacity_gb", "1MiB", "posix_capacity_gb", "1MiB", "io_direct", "on", \
             "posix_data_trans_concurrency", "1", "cache_stream_number", "1", "timeout_ms", "300")

static _Atomic unsigned calls, first_to_fail, last_to_fail;

static int fail_by_number(const char *call)
{
    (void)call;
    static const int codes[] = {EIO, ENOMEM, ENOSPC, EMFILE, EPERM};
    unsigned number = ++calls;
    bool fails = number >= first_to_fail && number <= last_to_fail;
    return fails ? codes[first_to_fail % UCM_COUNT(codes)] : 0;
}

/* A task that does not start has failed for every block. */
static void try_to(operation starter, ucm_store *store, struct ucm_batch batch)
{
    ucm_task *task = NULL;
    int rc = starter(store, &batch, &task);
    for (size_t block = 0; block < batch.count; block++)
        results[block] = rc;
    if (rc == 0)
        finish(task, batch.count);
}

static void try_to_load(ucm_store *store, struct engine *engine)
{
    clear_blocks(engine);
    try_to(ucm_load, store, all_of(engine));
    for (size_t block = 0; block < engine->blocks; block++)
        assert_true(results[block] < 0 || block_is_right(engine, block));
}

/* Finds the first record on disk and no ledger. Storing the second evicts the first. */
static void live(const char *pipeline, struct engine *engine)
{
    ucm_store *store = NULL;
    ucm_layout *layout = NULL;
    if (ucm_layout_create(&engine->spec, &layout) == 0)
        ucm_layout_free(layout);
    if (try_open(&store, pipeline, SMALL_SETTINGS) < 0)
        return;
    try_to(ucm_lookup_prefix, store, all_of(engine));
    try_to_load(store, engine);
    try_to(ucm_prefetch, store, blocks_of(engine, 0, 1));
    compute_blocks(engine);
    for (uint32_t shard = 0; shard < engine->spec.shard_count; shard++)
        try_to(ucm_dump, store, shard_of(engine, 1, 1, shard));
    try_to(ucm_remove, store, blocks_of(engine, 2, 1));
    ucm_store_close(store);
}

/* Leaves the directory as `live` expects it. */
static void assert_recovers(const char *pipeline, struct engine *engine, size_t descriptors)
{
    assert_int_equal(count_entries("/proc/self/fd"), descriptors);
    ucm_store *store = must_open(pipeline, few_threads);
    try_to_load(store, engine);
    assert_int_equal(run(ucm_remove, store, all_of(engine)), 0);
    compute_blocks(engine);
    assert_int_equal(run(ucm_dump, store, blocks_of(engine, 0, 1)), 0);
    assert_int_equal(flush(store), 0);
    EVENTUALLY(list_files(disk_path)->count == 1);
    assert_int_equal(stats_of(store).damaged_records, 0);
    ucm_store_close(store);
    assert_int_equal(list_files(pool_path)->count, 0);
    char ledger[PATH_MAX];
    snprintf(ledger, sizeof ledger, "%s/ucm-v1/ledger", disk_path);
    assert_int_equal(remove(ledger), 0);
}

static struct engine *make_evicting_engine(void)
{
    return make_engine_with(1, 3, 1, (uint64_t[]){560000, 100, 0});
}

static void fail_each_in_turn(const char *pipeline, bool for_good)
{
    struct engine *engine = make_evicting_engine();
    size_t descriptors = count_entries("/proc/self/fd");
    assert_recovers(pipeline, engine, descriptors);
    unsigned nth = 0;
    for (bool reached = true; reached;) {
        calls = 0;
        first_to_fail = ++nth;
        last_to_fail = for_good ? UINT_MAX : nth;
        ucm_sys_hook = fail_by_number;
        live(pipeline, engine);
        ucm_sys_hook = NULL;
        reached = calls >= nth;
        assert_recovers(pipeline, engine, descriptors);
    }
    assert_true(nth > 150);
    free_engine(engine);
}

static void each_call_may_fail_once(void **state)
{
    (void)state;
    fail_each_in_turn("Cache|Posix", false);
}

static void all_calls_may_fail_from_any_one_on(void **state)
{
    (void)state;
    fail_each_in_turn("Cache|Posix", true);
}

static pthread_mutex_t names_lock = PTHREAD_MUTEX_INITIALIZER;
static const char *names[128];
static size_t name_count;

static int note_name(const char *call)
{
    pthread_mutex_lock(&names_lock);
    size_t i = 0;
    while (i < name_count && strcmp(names[i], call) != 0)
        i++;
    if (i == name_count && name_count < UCM_COUNT(names))
        names[name_count++] = call;
    pthread_mutex_unlock(&names_lock);
    return 0;
}

static void each_kind_of_call_may_fail_for_good(void **state)
{
    (void)state;
    const char *const pipelines[] = {"Cache|Posix", "Posix"};
    const int codes[] = {EIO, ENOSYS, ENOENT};
    struct engine *engine = make_evicting_engine();
    size_t descriptors = count_entries("/proc/self/fd");
    for (size_t i = 0; i < UCM_COUNT(pipelines); i++) {
        assert_recovers(pipelines[i], engine, descriptors);
        name_count = 0;
        ucm_sys_hook = note_name;
        live(pipelines[i], engine);
        ucm_sys_hook = NULL;
        assert_true(name_count > 25);
        assert_recovers(pipelines[i], engine, descriptors);
        for (size_t turn = 0; turn < name_count * UCM_COUNT(codes); turn++) {
            inject_fault(names[turn / UCM_COUNT(codes)], codes[turn % UCM_COUNT(codes)]);
            live(pipelines[i], engine);
            clear_faults();
            assert_recovers(pipelines[i], engine, descriptors);
        }
    }
    free_engine(engine);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(each_call_may_fail_once),
        TEST(all_calls_may_fail_from_any_one_on),
        TEST(each_kind_of_call_may_fail_for_good),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
