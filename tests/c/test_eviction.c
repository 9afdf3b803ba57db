/* What a tier keeps when there is more than it can hold. Each holds about 60 of these records. */
#include "faults.h"
#include "tier/evict/history.h"

#include <stdlib.h>
#include <sys/stat.h>

#define BLOCKS 8
#define LEARNING 500 /* requests, which are some four rounds of tuning */
#define JUDGED 120

static int64_t clock_ns;

static ucm_store *open_small(const char *pipeline, const char *device)
{
    return must_open(pipeline, SETTINGS("cache_buffer_capacity_gb", "1MiB", "posix_capacity_gb",
                                        "1MiB", "device", device));
}

static struct engine *make_chain(unsigned chain)
{
    return make_engine_with(chain, BLOCKS, 1, (uint64_t[]){8000, 0});
}

/* Returns the leading hits among the chain's first blocks. */
static size_t look_up(ucm_store *scheduler, unsigned chain, size_t blocks)
{
    struct engine *engine = make_chain(chain);
    clock_ns = (clock_ns ? clock_ns : ucm_wall_time() - 86400 * UCM_SECOND) + UCM_SECOND;
    struct ucm_batch batch = blocks_of(engine, 0, blocks);
    batch.used_at_ns = (uint64_t)clock_ns;
    assert_int_equal(run(ucm_lookup_prefix, scheduler, batch), 0);
    size_t hits = 0;
    while (hits < blocks && results[hits] >= 0)
        hits++;
    free_engine(engine);
    return hits;
}

/* The same, and dumps the rest of those. */
static size_t request(ucm_store *scheduler, ucm_store *worker, unsigned chain, size_t blocks)
{
    size_t hits = look_up(scheduler, chain, blocks);
    struct engine *engine = make_chain(chain);
    struct ucm_batch batch = blocks_of(engine, hits, blocks - hits);
    batch.used_at_ns = (uint64_t)clock_ns;
    assert_int_equal(run(ucm_dump, worker, batch), 0);
    free_engine(engine);
    return hits;
}

/* Four chains take turns, each followed by four that never return: LRU would hit nothing. */
static unsigned chain_among_strangers(unsigned turn)
{
    return turn % 5 ? 100 + turn : turn / 5 % 4;
}

static void assert_keeps_the_regulars(ucm_store *scheduler, ucm_store *worker)
{
    size_t hits = 0;
    for (unsigned turn = 0; turn < LEARNING + JUDGED; turn++) {
        size_t found = request(scheduler, worker, chain_among_strangers(turn), BLOCKS);
        hits += turn >= LEARNING ? found : 0;
    }
    assert_in_range(hits, JUDGED / 5 * BLOCKS * 3 / 4, JUDGED / 5 * BLOCKS);
}

static void chains_that_keep_returning_outlive_newer_ones_though_they_were_evicted(void **state)
{
    (void)state;
    ucm_store *scheduler = open_small("Cache", "none"), *worker = open_small("Cache", "host");
    assert_keeps_the_regulars(scheduler, worker);
    ucm_store_close(scheduler);
    ucm_store_close(worker);

    worker = open_small("Posix", "host");
    assert_keeps_the_regulars(worker, worker);
    ucm_store_close(worker);
}

static size_t files_ranked_after(int64_t time)
{
    const struct listing *files = list_files(disk_path);
    size_t count = 0;
    for (size_t i = 0; i < files->count; i++) {
        struct stat file;
        count += stat(files->paths[i], &file) == 0 && ucm_nanoseconds(file.st_mtim) > time;
    }
    return count;
}

static void a_record_that_another_handle_stores_again_gets_its_bonus_on_disk(void **state)
{
    (void)state;
    const char *const pipelines[] = {"Posix", "Cache|Posix"};
    for (size_t i = 0; i < UCM_COUNT(pipelines); i++) {
        remove_tree(disk_path);
        ucm_store *scheduler = open_small(pipelines[i], "host");
        clock_ns = ucm_wall_time() - LEARNING * UCM_SECOND;
        request(scheduler, scheduler, 99, 1); /* which tells it the size of a record */
        assert_int_equal(flush(scheduler), 0);
        for (unsigned turn = 0; turn < LEARNING; turn++)
            look_up(scheduler, chain_among_strangers(turn), BLOCKS);
        ucm_store *worker = open_small(pipelines[i], "host");
        request(scheduler, worker, 0, BLOCKS);
        EVENTUALLY(files_ranked_after(clock_ns) == BLOCKS);
        ucm_store_close(scheduler);
        ucm_store_close(worker);
    }
    clock_ns = 0; /* it has caught up with the real one */
}

static void there_is_no_bonus_where_chains_that_were_used_twice_never_return(void **state)
{
    (void)state;
    ucm_store *store = open_small("Cache", "host");
    size_t hits = 0;
    for (unsigned turn = 0; turn < LEARNING + JUDGED; turn++) {
        size_t found = request(store, store, turn % 2 ? turn - 5 : turn, BLOCKS);
        hits += turn >= LEARNING ? found : 0;
    }
    assert_int_equal(hits, JUDGED / 2 * BLOCKS);
    ucm_store_close(store);
}

/* Fails if a block is stored behind a missing one. */
static bool has_lost_only_its_tail(ucm_store *store, unsigned chain)
{
    struct engine *engine = make_chain(chain);
    struct ucm_batch batch = all_of(engine);
    batch.used_at_ns = UCM_SECOND; /* so long ago that it is no use */
    assert_int_equal(run(ucm_lookup, store, batch), 0);
    for (size_t block = 1; block < BLOCKS; block++)
        assert_true(results[block] < 0 || results[block - 1] >= 0);
    free_engine(engine);
    return results[0] >= 0 && results[BLOCKS - 1] < 0;
}

static void no_record_outlives_the_one_before_it(void **state)
{
    (void)state;
    ucm_store *store = must_open("Cache", few_threads);
    unsigned seed = 1, partly_kept = 0;
    for (unsigned turn = 0; turn < 2 * LEARNING; turn++) {
        unsigned range = 1 + (unsigned)rand_r(&seed) % 200;
        unsigned chain = (unsigned)rand_r(&seed) % range % (1 + range / 4);
        partly_kept += has_lost_only_its_tail(store, chain);
        request(store, store, chain, 1 + (unsigned)rand_r(&seed) % BLOCKS);
        /* The latest dump is taken in whatever its rank, and so is only the next to go. */
        request(store, store, 1000 + turn, 1);
    }
    assert_true(partly_kept > 50);
    ucm_store_close(store);
}

/* As upstream's V1 interface is called: with no times or positions, and a few blocks at a time. */
static void a_chain_that_arrives_in_several_calls_is_evicted_tail_first(void **state)
{
    (void)state;
    for (size_t looked_up = 2; looked_up <= BLOCKS; looked_up += BLOCKS - 2) {
        ucm_store *scheduler = open_small("Cache", "none"), *worker = open_small("Cache", "host");
        unsigned partly_kept = 0;
        for (unsigned chain = 0; chain < 40; chain++) {
            struct engine *engine = make_chain(100 * (unsigned)looked_up + chain);
            assert_int_equal(run(ucm_lookup_prefix, scheduler, blocks_of(engine, 0, looked_up)), 0);
            for (size_t first = 0; first < BLOCKS; first += 2) {
                struct ucm_batch batch = blocks_of(engine, first, 2);
                batch.position = 0;
                assert_int_equal(run(ucm_dump, worker, batch), 0);
            }
            free_engine(engine);
            for (unsigned earlier = 0; earlier < chain; earlier++)
                partly_kept +=
                    has_lost_only_its_tail(scheduler, 100 * (unsigned)looked_up + earlier);
        }
        assert_true(partly_kept > 10);
        ucm_store_close(scheduler);
        ucm_store_close(worker);
    }
}

static struct ucm_history make_history(uint32_t sets, int filling)
{
    struct ucm_history history = {aligned_alloc(64, ucm_history_bytes(sets)), sets};
    assert_non_null(history.memory);
    memset(history.memory, filling, ucm_history_bytes(sets));
    return history;
}

static unsigned level_after(const struct ucm_history *history, uint8_t name, int64_t used_at_ns,
                            enum ucm_counting counting)
{
    struct ucm_record_ref ref = {.rank = used_at_ns};
    memset(&ref.key, name, sizeof ref.key);
    ucm_history_use(history, &(struct ucm_chain){&ref, 1, 1, used_at_ns}, counting, 1);
    return ref.level;
}

static void a_request_is_one_use_however_often_it_asks(void **state)
{
    (void)state;
    struct ucm_history history = make_history(1, 0);
    assert_int_equal(level_after(&history, 1, 10, UCM_COUNT_NEW), 0);
    assert_int_equal(level_after(&history, 1, 10, UCM_COUNT_ALL), 0);
    assert_int_equal(level_after(&history, 1, 20, UCM_COUNT_ALL), 1);
    assert_int_equal(level_after(&history, 1, 10, UCM_COUNT_ALL), 1);
    assert_int_equal(level_after(&history, 1, 20, UCM_COUNT_ALL), 1);
    assert_int_equal(level_after(&history, 1, 21, UCM_COUNT_NONE), 1);
    assert_int_equal(level_after(&history, 1, 22, UCM_COUNT_NEW), 1);
    assert_int_equal(level_after(&history, 1, 23, UCM_COUNT_ALL), 2);
    free(history.memory);
}

static void uses_count_again_after_the_clock_has_stepped_back(void **state)
{
    (void)state;
    struct ucm_history history = make_history(1, 0);
    int64_t now = ucm_wall_time();
    assert_int_equal(level_after(&history, 1, now + 3600 * UCM_SECOND, UCM_COUNT_ALL), 0);
    assert_int_equal(level_after(&history, 1, now, UCM_COUNT_ALL), 1);
    free(history.memory);
}

static void a_full_history_forgets_the_key_that_was_unused_for_longest(void **state)
{
    (void)state;
    struct ucm_history history = make_history(1, 0);
    const uint8_t names[] = {1, 2, 3, 4, 2, 1, 3, 4, 5};
    for (size_t i = 0; i < sizeof names; i++)
        level_after(&history, names[i], (int64_t)i + 1, UCM_COUNT_ALL);
    for (uint8_t name = 1; name <= 4; name++)
        assert_int_equal(level_after(&history, name, 0, UCM_COUNT_NONE), name != 2);
    free(history.memory);
}

static void any_bytes_in_the_history_give_a_bonus_and_lease_of_less_than_a_day(void **state)
{
    (void)state;
    for (int filling = 1; filling < 256; filling++) {
        struct ucm_history history = make_history(4, filling);
        struct ucm_bonus *bonus = history.memory->bonuses;
        for (uint32_t round = 1; round <= 2; round++) {
            unsigned level = level_after(&history, (uint8_t)filling, INT64_MAX, UCM_COUNT_ALL);
            assert_true(level < UCM_LEVELS);
            assert_in_range(ucm_bonus_add(bonus, 0, level), 0, 86400 * UCM_SECOND);
            assert_int_equal(ucm_bonus_add(bonus, INT64_MAX, level), INT64_MAX);
            assert_in_range(ucm_lease_ns(history.memory->leases, false), 0, 86400 * UCM_SECOND);
            ucm_history_tune(&history, 0, round, INT64_MAX, UINT64_C(1) << filling % 64);
        }
        free(history.memory);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(chains_that_keep_returning_outlive_newer_ones_though_they_were_evicted),
        TEST(a_record_that_another_handle_stores_again_gets_its_bonus_on_disk),
        TEST(there_is_no_bonus_where_chains_that_were_used_twice_never_return),
        TEST(no_record_outlives_the_one_before_it),
        TEST(a_chain_that_arrives_in_several_calls_is_evicted_tail_first),
        TEST(a_request_is_one_use_however_often_it_asks),
        TEST(uses_count_again_after_the_clock_has_stepped_back),
        TEST(a_full_history_forgets_the_key_that_was_unused_for_longest),
        TEST(any_bytes_in_the_history_give_a_bonus_and_lease_of_less_than_a_day),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
