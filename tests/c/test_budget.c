#include "faults.h"
#include "tier/file/ledger.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#define BUDGET (8 * UCM_MIB) /* some 75 blocks */

static void save_chain(ucm_store *store, unsigned chain, size_t blocks)
{
    struct engine *engine = make_engine(chain, blocks, 1);
    save_all(store, engine);
    free_engine(engine);
}

static size_t hits_of_chain(ucm_store *store, unsigned chain, size_t blocks)
{
    struct engine *engine = make_engine(chain, blocks, 1);
    size_t hits = prefix_hits(store, engine);
    free_engine(engine);
    return hits;
}

static ucm_store *open_within_budget(const char *pipeline)
{
    return must_open(pipeline,
                     SETTINGS("cache_buffer_capacity_gb", "8MiB", "posix_capacity_gb", "8MiB"));
}

static void an_overflowing_chain_loses_its_tail(void **state)
{
    (void)state;
    const char *const tried[] = {"Cache", "Posix"};
    for (size_t i = 0; i < UCM_COUNT(tried); i++) {
        ucm_store *store = open_within_budget(tried[i]);
        struct engine *engine = make_engine(1, 100, 1);
        uint64_t used_at = (uint64_t)ucm_wall_time();
        for (size_t first = 0; first < 100; first += 10) {
            struct ucm_batch batch = blocks_of(engine, first, 10);
            batch.used_at_ns = used_at;
            assert_int_equal(run(ucm_dump, store, batch), 0);
        }
        EVENTUALLY(list_files(i ? disk_path : pool_path)->bytes <= BUDGET);
        assert_in_range(prefix_hits(store, engine), 55, 80);
        free_engine(engine);
        ucm_store_close(store);
    }
}

static void the_chain_that_was_looked_up_outlives_a_newer_one(void **state)
{
    (void)state;
    const char *const tried[] = {"Cache", "Posix"};
    for (size_t i = 0; i < UCM_COUNT(tried); i++) {
        ucm_store *store = open_within_budget(tried[i]);
        save_chain(store, 1, 30);
        save_chain(store, 2, 30);
        ucm_store *scheduler = open_within_budget(tried[i]);
        assert_int_equal(hits_of_chain(scheduler, 1, 30), 30);
        ucm_store_close(scheduler);
        save_chain(store, 3, 30);
        EVENTUALLY(list_files(disk_path)->bytes <= BUDGET);
        assert_in_range(hits_of_chain(store, 2, 30), 1, 29);
        assert_int_equal(hits_of_chain(store, 1, 30), 30);
        ucm_store_close(store);
    }
}

static void pinned_records_stay_and_take_half_of_cache_at_most(void **state)
{
    (void)state;
    ucm_store *store = open_within_budget("Cache");
    struct engine *engine = make_engine(1, 60, 1);
    save_all(store, engine);
    assert_int_equal(run(ucm_pin, store, all_of(engine)), -ENOSPC);
    ucm_task *pin = start(ucm_pin, store, blocks_of(engine, 0, 20));
    assert_int_equal(ucm_task_wait(pin, -1), 0);
    save_chain(store, 2, 100);
    assert_int_equal(prefix_hits(store, engine), 20);
    ucm_task_free(pin);
    save_chain(store, 3, 100);
    assert_int_equal(prefix_hits(store, engine), 0);
    free_engine(engine);
    ucm_store_close(store);
}

static void the_pins_of_all_handles_share_that_half_and_a_record_counts_once(void **state)
{
    (void)state;
    ucm_store *one = open_within_budget("Cache"), *other = open_within_budget("Cache");
    struct engine *first = make_engine(1, 30, 1), *second = make_engine(2, 30, 1);
    save_all(one, first);
    save_all(one, second);
    ucm_task *pin = start(ucm_pin, one, all_of(first));
    assert_int_equal(ucm_task_wait(pin, -1), 0);
    assert_int_equal(run(ucm_pin, other, all_of(second)), -ENOSPC);
    assert_int_equal(run(ucm_pin, other, all_of(first)), 0);
    assert_int_equal(run(ucm_pin, other, all_of(second)), -ENOSPC);
    ucm_task_free(pin);
    assert_int_equal(run(ucm_pin, other, all_of(second)), 0);
    free_engine(first);
    free_engine(second);
    ucm_store_close(one);
    ucm_store_close(other);
}

static void small_pins_count_in_full_and_a_dump_that_cannot_fit_evicts_nothing(void **state)
{
    (void)state;
    ucm_store *store = open_within_budget("Cache");
    struct engine *small = make_engine_with(1, 400, 1, (uint64_t[]){100, 0});
    save_all(store, small);
    ucm_task *pin = start(ucm_pin, store, all_of(small));
    assert_int_equal(ucm_task_wait(pin, -1), -ENOSPC);
    struct engine *huge = make_engine(2, 60, 60);
    assert_int_equal(run(ucm_dump, store, all_of(huge)), -ENOSPC);
    assert_int_equal(prefix_hits(store, small), 400);
    ucm_task_free(pin);
    free_engine(small);
    free_engine(huge);
    ucm_store_close(store);
}

static void a_prefix_many_times_cache_streams_through_it(void **state)
{
    (void)state;
    const uint32_t record_blocks[] = {1, 32}; /* the second is larger than all of Cache */
    for (unsigned i = 0; i < UCM_COUNT(record_blocks); i++) {
        ucm_store *store = must_open("Cache|Posix", SETTINGS("cache_buffer_capacity_gb", "2MiB"));
        struct engine *engine = make_engine(i, 200, record_blocks[i]);
        save_all(store, engine);
        assert_int_equal(run(ucm_load, store, all_of(engine)), 0);
        assert_blocks_right(engine, 0, 200);
        assert_true(list_files(pool_path)->bytes <= 2 * UCM_MIB);
        free_engine(engine);
        ucm_store_close(store);
    }
}

static void writers_share_the_directorys_budget_and_old_files_count(void **state)
{
    (void)state;
    ucm_store *first = open_within_budget("Posix");
    save_chain(first, 0, 60);
    ucm_store_close(first);

    ucm_store *writers[] = {must_open("Posix", NULL), must_open("Posix", NULL)};
    struct engine *engines[] = {NULL, NULL};
    for (unsigned turn = 1; turn <= 10; turn++) {
        ucm_task *dumps[2];
        for (unsigned i = 0; i < 2; i++) {
            engines[i] = make_engine(2 * turn + i, 20, 1);
            dumps[i] = start(ucm_dump, writers[i], all_of(engines[i]));
        }
        for (unsigned i = 0; i < 2; i++) {
            assert_int_equal(finish(dumps[i], 20), 0);
            free_engine(engines[i]);
        }
        assert_true(list_files(disk_path)->bytes <= BUDGET * 115 / 100);
    }
    assert_int_equal(hits_of_chain(writers[0], 0, 60), 0);
    assert_int_equal(hits_of_chain(writers[0], 21, 20), 20);
    ucm_store_close(writers[0]);
    ucm_store_close(writers[1]);
}

static void files_that_are_deleted_behind_its_back_do_not_stop_writes(void **state)
{
    (void)state;
    ucm_store *store = open_within_budget("Posix");
    for (unsigned chain = 0; chain < 4; chain++) {
        save_chain(store, chain, 60);
        assert_int_equal(hits_of_chain(store, chain, 60), 60);
        const struct listing *files = list_files(disk_path);
        for (size_t i = 0; i < files->count; i++)
            assert_int_equal(unlink(files->paths[i]), 0);
    }
    ucm_store_close(store);
}

static void a_ledger_that_is_lost_under_a_store_comes_back_with_its_budget_and_total(void **state)
{
    (void)state;
    char ledger[PATH_MAX];
    snprintf(ledger, sizeof ledger, "%s/ucm-v1/ledger", disk_path);
    ucm_store *store = open_within_budget("Posix");
    save_chain(store, 0, 70);
    for (unsigned chain = 1; chain <= 2; chain++) {
        inject_fault("opendir", HANG); /* so that no scan puts the total right */
        assert_int_equal(chain == 1 ? unlink(ledger) : truncate(ledger, 20), 0);
        struct engine *engine = make_engine(chain, 30, 1);
        ucm_task *dump = start(ucm_dump, store, all_of(engine));
        EVENTUALLY(hanging > 0); /* the scan, and maybe the index */
        ucm_task_wait(dump, 200000);
        assert_true(list_files(disk_path)->bytes <= BUDGET * 115 / 100);
        clear_faults();
        ucm_task_free(dump);
        save_all(store, engine);
        assert_int_equal(prefix_hits(store, engine), 30);
        free_engine(engine);
    }
    ucm_store_close(store);
}

static void records_from_the_far_future_go_first(void **state)
{
    (void)state;
    ucm_store *store = open_within_budget("Posix");
    save_chain(store, 1, 60);
    const struct listing *files = list_files(disk_path);
    struct timespec times[] = {{.tv_nsec = UTIME_OMIT}, {.tv_sec = time(NULL) + 100000000}};
    for (size_t i = 0; i < files->count; i++)
        assert_int_equal(utimensat(AT_FDCWD, files->paths[i], times, 0), 0);
    save_chain(store, 2, 50);
    assert_int_equal(hits_of_chain(store, 2, 50), 50);
    ucm_store_close(store);
}

static void many_small_records_spread_over_bounded_directories_that_no_lookup_lists(void **state)
{
    (void)state;
    ucm_store *store = must_open("Posix", NULL);
    for (unsigned chain = 0; chain < 16; chain++) {
        struct engine *engine = make_engine_with(chain, MAX_BLOCKS, 1, (uint64_t[]){16, 0});
        save_all(store, engine);
        free_engine(engine);
    }
    ucm_store_close(store);
    assert_int_equal(list_files(disk_path)->count, 16 * MAX_BLOCKS);
    assert_in_range(list_files(disk_path)->directories, 3000, UCM_FAN_OUT);
    for (unsigned bucket = 0; bucket < UCM_FAN_OUT; bucket++) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/ucm-v1/%03x", disk_path, bucket);
        assert_true(count_entries(path) <= 16); /* two on average */
    }

    inject_fault("opendir", HANG); /* which holds up only the index */
    store = must_open("Posix", SETTINGS("device", "none"));
    assert_int_equal(hits_of_chain(store, 7, MAX_BLOCKS), MAX_BLOCKS);
    assert_int_equal(hits_of_chain(store, 16, MAX_BLOCKS), 0);
    assert_in_range(faults_injected, 0, 1);
    clear_faults();
    ucm_store_close(store);

    watch_warnings();
    store = must_open("Posix", SETTINGS("posix_capacity_gb", "1MiB"));
    EVENTUALLY(list_files(disk_path)->directories < UCM_MIB / 8192);
    assert_warned_once("a config has set its budget");
    ucm_store_close(store);
}

static void eviction_spares_files_that_are_not_ours(void **state)
{
    (void)state;
    ucm_store *store = open_within_budget("Posix");
    save_chain(store, 1, 1);
    char foreign[PATH_MAX];
    snprintf(foreign, sizeof foreign, "%s.bak", list_files(disk_path)->paths[0]);
    assert_int_equal(link(list_files(disk_path)->paths[0], foreign), 0);
    save_chain(store, 2, 150);
    assert_int_equal(hits_of_chain(store, 1, 1), 0);
    assert_int_equal(access(foreign, F_OK), 0);
    ucm_store_close(store);
}

static void open_directory(struct ucm_directory *directory)
{
    assert_int_equal(
        ucm_directory_init(directory, &(struct ucm_directories){{disk_path}, 1}, false), 0);
    assert_int_equal(ucm_directory_connect(directory), 0);
}

static void set_total(const struct ucm_directory *directory, uint64_t used)
{
    struct ucm_ledger ledger;
    assert_int_equal(ucm_ledger_begin(directory, &ledger), 0);
    ledger.entry.used = used;
    assert_int_equal(ucm_ledger_commit(&ledger), 0);
}

static void a_write_that_has_found_room_asks_for_no_more(void **state)
{
    (void)state;
    struct ucm_directory directory;
    struct ucm_ledger_lock scan_lock; /* the test plays another process that evicts */
    open_directory(&directory);
    assert_int_equal(ucm_ledger_lock_scan(&directory, &scan_lock), 0);
    ucm_store *store = open_within_budget("Posix");
    set_total(&directory, BUDGET);

    struct engine *large = make_engine_with(1, 1, 1, (uint64_t[]){BUDGET / 8 * 5, 0});
    inject_slow_fault("pwrite", 0, 1); /* to count its visits to the ledger */
    ucm_task *dump = start(ucm_dump, store, all_of(large));
    EVENTUALLY(faults_injected >= 2);
    clear_faults();
    set_total(&directory, 0);
    assert_int_equal(finish(dump, 1), 0);

    set_total(&directory, BUDGET); /* so that the next write starts a scan */
    ucm_ledger_unlock(&scan_lock);
    save_chain(store, 2, 1);
    struct ucm_ledger_entry entry;
    EVENTUALLY(ucm_ledger_peek(&directory, &entry, NULL) == 0 && entry.used < BUDGET);
    ucm_store_close(store);
    assert_int_equal(list_files(disk_path)->count, 2);
    free_engine(large);
    ucm_directory_close(&directory);
}

static uint64_t recorded_budget(const char *const *settings)
{
    ucm_store_close(must_open("Posix", settings));
    struct ucm_directory directory;
    struct ucm_ledger_entry entry;
    open_directory(&directory);
    assert_int_equal(ucm_ledger_peek(&directory, &entry, NULL), 0);
    ucm_directory_close(&directory);
    return entry.budget;
}

static void both_budgets_hold_with_no_setting(void **state)
{
    (void)state;
    assert_in_range(recorded_budget(NULL), UCM_MIB, UINT64_C(1) << 50);
    assert_int_equal(recorded_budget(SETTINGS("posix_capacity_gb", "3")), 3 * UCM_GIB);
    assert_int_equal(recorded_budget(NULL), 3 * UCM_GIB);

    struct ucm_setting settings[] = {{"store_pipeline", "Cache"},
                                     {"cache_directory", pool_path},
                                     {"device", "none"},
                                     {"cache_buffer_capacity_gb", "500TB"}};
    uint64_t memory = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    for (size_t count = 3; count <= 4; count++) {
        ucm_store *store = NULL;
        assert_int_equal(ucm_store_open(settings, count, &store), 0);
        assert_in_range(stats_of(store).cache_capacity_bytes, 1, count == 3 ? memory / 4 : memory);
        ucm_store_close(store);
    }
}

static void a_setting_only_raises_a_budget_that_an_operator_set(void **state)
{
    (void)state;
    const struct {
        const char *first, *second;
        uint64_t gib;
        bool warns;
    } cases[] = {{"3", "4", 4, false}, {"3", "3", 3, false}, {"3", "2", 3, true},
                 {"3", "0", 3, true},  {"0", "3", 0, true},  {"0", "0", 0, false}};
    for (size_t i = 0; i < UCM_COUNT(cases); i++) {
        remove_tree(disk_path);
        recorded_budget(NULL);
        watch_warnings();
        recorded_budget(SETTINGS("posix_capacity_gb", cases[i].first));
        assert_int_equal(recorded_budget(SETTINGS("posix_capacity_gb", cases[i].second)),
                         cases[i].gib * UCM_GIB);
        if (cases[i].warns)
            assert_warned_once("ucm resize");
        else
            assert_no_warning();
    }
}

static void a_replica_with_a_smaller_budget_keeps_to_the_recorded_one(void **state)
{
    (void)state;
    ucm_store *store = open_within_budget("Posix");
    save_chain(store, 1, 30);
    ucm_store *replica = must_open("Posix", SETTINGS("posix_capacity_gb", "1MiB"));
    save_chain(replica, 2, 30);
    ucm_store_close(replica);
    assert_int_equal(hits_of_chain(store, 1, 30) + hits_of_chain(store, 2, 30), 60);
    ucm_store_close(store);
}

static void a_set_budget_comes_back_after_a_lost_ledger_was_given_the_default(void **state)
{
    (void)state;
    char ledger[PATH_MAX];
    snprintf(ledger, sizeof ledger, "%s/ucm-v1/ledger", disk_path);
    ucm_store *store = open_within_budget("Posix");
    assert_int_equal(unlink(ledger), 0);
    recorded_budget(NULL);
    save_chain(store, 1, 1);
    ucm_store_close(store);
    assert_int_equal(recorded_budget(NULL), BUDGET);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(an_overflowing_chain_loses_its_tail),
        TEST(the_chain_that_was_looked_up_outlives_a_newer_one),
        TEST(pinned_records_stay_and_take_half_of_cache_at_most),
        TEST(the_pins_of_all_handles_share_that_half_and_a_record_counts_once),
        TEST(small_pins_count_in_full_and_a_dump_that_cannot_fit_evicts_nothing),
        TEST(a_prefix_many_times_cache_streams_through_it),
        TEST(writers_share_the_directorys_budget_and_old_files_count),
        TEST(files_that_are_deleted_behind_its_back_do_not_stop_writes),
        TEST(a_ledger_that_is_lost_under_a_store_comes_back_with_its_budget_and_total),
        TEST(records_from_the_far_future_go_first),
        TEST(many_small_records_spread_over_bounded_directories_that_no_lookup_lists),
        TEST(eviction_spares_files_that_are_not_ours),
        TEST(a_write_that_has_found_room_asks_for_no_more),
        TEST(both_budgets_hold_with_no_setting),
        TEST(a_setting_only_raises_a_budget_that_an_operator_set),
        TEST(a_replica_with_a_smaller_budget_keeps_to_the_recorded_one),
        TEST(a_set_budget_comes_back_after_a_lost_ledger_was_given_the_default),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
