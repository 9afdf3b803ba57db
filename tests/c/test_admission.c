/* What a tier declines: new records while it is full of leased ones, and writes past its budget.
 * A small tier holds about 60 of these records, and the requests come a second apart. */
#include "faults.h"
#include "python_abi.h"
#include "tier/evict/history.h"
#include "tier/file/write_budget.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#define BLOCKS 8
#define SESSIONS 16   /* that take turns, so that LRU would hit nothing */
#define LEARNING 40   /* rounds */
#define LEAST_HITS 40 /* in a round */
#define MOST_HITS 70
#define FILE_BYTES 12288
#define HOUR (3600 * UCM_SECOND)

static int64_t clock_ns;

static ucm_store *open_small(const char *pipeline, const char *disk, const char *device)
{
    clock_ns = ucm_wall_time() - 12 * HOUR;
    return must_open(pipeline, SETTINGS("cache_buffer_capacity_gb", "1MiB", "posix_capacity_gb",
                                        disk, "device", device));
}

static struct engine *make_chain(unsigned chain)
{
    struct engine *engine = make_engine_with(chain, BLOCKS, 1, (uint64_t[]){4000, 4000, 0});
    compute_blocks(engine);
    return engine;
}

static struct ucm_batch timed(struct ucm_batch batch)
{
    batch.used_at_ns = (uint64_t)clock_ns;
    return batch;
}

/* Looks a chain up, loads the hit and dumps the rest. Returns the hits in the first tier. */
static size_t request(ucm_store *scheduler, ucm_store *worker, unsigned chain)
{
    struct engine *engine = make_chain(chain);
    clock_ns += UCM_SECOND;
    assert_int_equal(run(ucm_lookup_prefix, scheduler, timed(all_of(engine))), 0);
    size_t hits = 0, in_first = 0;
    for (; hits < BLOCKS && results[hits] >= 0; hits++)
        in_first += results[hits] == 0;
    assert_int_equal(flush(scheduler), 0); /* or its touches would be many requests late */
    run(ucm_load, worker, timed(blocks_of(engine, 0, hits))); /* a scan may be evicting them */
    compute_blocks(engine);
    assert_int_equal(run(ucm_dump, worker, timed(blocks_of(engine, hits, BLOCKS - hits))), 0);
    if (ucm_store_tier_name(worker, 1))
        assert_int_equal(flush(worker), 0);
    free_engine(engine);
    return in_first;
}

/* Returns the hits of the last round. */
static size_t take_turns(ucm_store *scheduler, ucm_store *worker, unsigned first, unsigned rounds)
{
    size_t hits = 0;
    for (unsigned turn = 0; turn < rounds * SESSIONS; turn++)
        hits = (turn % SESSIONS ? hits : 0) + request(scheduler, worker, first + turn % SESSIONS);
    return hits;
}

static ucm_store *open_full_of_leases(const char *pipeline, const char *disk)
{
    ucm_store *store = open_small(pipeline, disk, "host");
    assert_in_range(take_turns(store, store, 0, LEARNING), LEAST_HITS, MOST_HITS);
    return store;
}

static size_t stored(ucm_store *store, struct engine *engine)
{
    assert_int_equal(run(ucm_lookup, store, timed(all_of(engine))), 0);
    size_t count = 0;
    for (size_t block = 0; block < BLOCKS; block++)
        count += results[block] >= 0;
    return count;
}

static void dump_strangers(ucm_store *store, unsigned first, unsigned chains, uint64_t flags)
{
    for (unsigned chain = first; chain < first + chains; chain++) {
        struct engine *engine = make_chain(chain);
        struct ucm_batch batch = timed(all_of(engine));
        batch.flags = flags;
        assert_int_equal(run(ucm_dump, store, batch), 0);
        assert_int_equal(flush(store), 0);
        free_engine(engine);
    }
}

static void a_full_tier_keeps_some_of_the_sessions_that_take_turns_until_others_come(void **state)
{
    (void)state;
    const char *const cases[][2] = {{"Cache", "0"}, {"Posix", "1MiB"}};
    for (size_t i = 0; i < UCM_COUNT(cases); i++) {
        remove_tree(disk_path);
        ucm_store *store = open_full_of_leases(cases[i][0], cases[i][1]);
        watch_warnings();
        assert_in_range(take_turns(store, store, 0, 2), LEAST_HITS, MOST_HITS);
        assert_no_warning();
        assert_int_equal(stats_of(store).dropped_records, 0);
        assert_true(ucm_private_store_is_healthy(store));
        assert_in_range(take_turns(store, store, 100, 3), LEAST_HITS, MOST_HITS);
        ucm_store_close(store);
    }
}

static void a_worker_without_cache_learns_the_lease_from_its_loads_and_dumps(void **state)
{
    (void)state;
    ucm_store *scheduler = open_small("Posix", "1MiB", "none");
    ucm_store *worker = open_small("Posix", "1MiB", "host");
    assert_in_range(take_turns(scheduler, worker, 0, LEARNING), LEAST_HITS, MOST_HITS);
    ucm_store_close(scheduler);
    ucm_store_close(worker);
}

static void what_cache_declines_still_reaches_the_tier_below_and_loads_from_it(void **state)
{
    (void)state;
    ucm_store *store = open_full_of_leases("Cache|Posix", "0");
    for (unsigned chain = 100; chain < 100 + SESSIONS; chain++) {
        struct engine *engine = make_chain(chain);
        for (size_t block = 0; block < BLOCKS; block++) {
            assert_int_equal(run(ucm_dump, store, timed(blocks_of(engine, block, 1))), 0);
            assert_int_equal(flush(store), 0);
        }
        free_engine(engine);
    }
    for (unsigned chain = 100; chain < 100 + SESSIONS; chain++) {
        struct engine *engine = make_chain(chain);
        clear_blocks(engine);
        assert_int_equal(run(ucm_load, store, timed(all_of(engine))), 0);
        assert_int_equal(results[0], 1);
        assert_blocks_right(engine, 0, BLOCKS);
        free_engine(engine);
    }
    assert_int_equal(stats_of(store).dropped_records, 0);
    assert_in_range(take_turns(store, store, 0, 1), LEAST_HITS, MOST_HITS);
    ucm_store_close(store);
}

static void hand_offs_and_pins_are_never_declined(void **state)
{
    (void)state;
    const char *const pipelines[] = {"Cache", "Posix"};
    struct engine *engine = make_chain(100);
    for (size_t i = 0; i < UCM_COUNT(pipelines); i++) {
        ucm_store *store = open_full_of_leases(pipelines[i], "1MiB");
        dump_strangers(store, 200, 4, 0); /* for any room that the last scan made */
        struct ucm_batch batch = timed(all_of(engine));
        assert_int_equal(run(ucm_dump, store, batch), 0);
        assert_true(stored(store, engine) < BLOCKS);
        batch.flags = UCM_HAND_OFF;
        batch.used_at_ns += UCM_MILLISECOND;
        assert_int_equal(run(ucm_dump, store, batch), 0);
        assert_int_equal(stored(store, engine), BLOCKS);
        ucm_store_close(store);
    }
    remove_tree(disk_path);
    ucm_store *store = must_open("Posix", few_threads);
    save_all(store, engine);
    ucm_store_close(store);
    store = open_full_of_leases("Cache|Posix", "0");
    assert_int_equal(run(ucm_prefetch, store, timed(all_of(engine))), -ENOSPC);
    assert_int_equal(run(ucm_pin, store, timed(all_of(engine))), 0);
    ucm_store_close(store);
    free_engine(engine);
}

static void a_record_whose_first_shard_was_declined_holds_no_room(void **state)
{
    (void)state;
    ucm_store *store = open_full_of_leases("Cache", "0");
    struct engine *engine = make_chain(100);
    assert_int_equal(run(ucm_dump, store, timed(shard_of(engine, 0, BLOCKS, 0))), 0);
    clock_ns += HOUR;
    assert_int_equal(run(ucm_dump, store, timed(shard_of(engine, 0, BLOCKS, 1))), 0);
    assert_int_equal(stats_of(store).cache_pinned_records, 0);
    assert_true(stored(store, engine) < BLOCKS);
    for (uint32_t shard = 0; shard < 2; shard++)
        assert_int_equal(run(ucm_dump, store, timed(shard_of(engine, 0, BLOCKS, shard))), 0);
    assert_int_equal(stored(store, engine), BLOCKS);
    free_engine(engine);
    ucm_store_close(store);
}

static void a_system_prompt_does_not_shorten_the_lease(void **state)
{
    (void)state;
    struct ucm_history history = {aligned_alloc(64, ucm_history_bytes(1024)), 1024};
    assert_non_null(history.memory);
    memset(history.memory, 0, ucm_history_bytes(1024));
    const uint32_t sessions = 200, room = 500;
    for (uint32_t turn = 0; turn < 20 * sessions; turn++) {
        struct ucm_record_ref refs[BLOCKS] = {0};
        for (uint64_t i = 0; i < BLOCKS; i++) {
            uint64_t name = 1 + i + (i < 2 ? 0 : (uint64_t)BLOCKS * (turn % sessions));
            uint64_t words[] = {name * UINT64_C(0x9E3779B97F4A7C15),
                                name * UINT64_C(0xBF58476D1CE4E5B9)};
            memcpy(&refs[i].key, words, sizeof words);
            refs[i].rank = ucm_rank((1 + turn) * UCM_SECOND, i);
        }
        struct ucm_chain chain = {refs, BLOCKS, 1, (1 + turn) * UCM_SECOND};
        uint32_t tick = ucm_history_use(&history, &chain, UCM_COUNT_ALL, 1);
        if (ucm_bonus_is_due(history.memory->bonuses, tick))
            ucm_history_tune(&history, 0, tick, chain.used_at_ns, room);
    }
    assert_in_range(ucm_lease_ns(history.memory->leases, false) / UCM_SECOND, sessions,
                    sessions * 5 / 4);
    assert_float_equal((float)ucm_lease_hit_ratio(history.memory->leases, 1),
                       0.25F + 0.75F * (float)room / (6.0F * (float)sessions), 0.05F);
    free(history.memory);
}

/* One record a second. */
static ucm_store *open_budgeted(const char *pipeline)
{
    char daily[32];
    snprintf(daily, sizeof daily, "%dB", 86400 * FILE_BYTES);
    return must_open(pipeline, SETTINGS("posix_daily_write_gb", daily, "posix_capacity_gb", "0"));
}

static size_t files(void)
{
    return list_files(disk_path)->count;
}

static void writers_share_a_write_budget_that_a_restart_does_not_refill(void **state)
{
    (void)state;
    clock_ns = ucm_wall_time() - 12 * HOUR;
    ucm_store *one = open_budgeted("Cache|Posix"), *other = open_budgeted("Posix");
    watch_warnings();
    dump_strangers(one, 0, 20, 0);
    assert_in_range(files(), 60, 70); /* a minute's worth, and those under way */
    assert_int_equal(list_files(disk_path)->bytes, files() * FILE_BYTES);
    dump_strangers(other, 20, 20, 0);
    assert_in_range(files(), 60, 80);
    assert_int_equal(stats_of(one).dropped_records + stats_of(other).dropped_records, 0);
    assert_no_warning();
    ucm_store_close(one);
    ucm_store_close(other);

    size_t before = files();
    one = open_budgeted("Posix");
    dump_strangers(one, 40, 5, 0);
    assert_int_equal(files(), before);
    dump_strangers(one, 45, 5, UCM_HAND_OFF);
    assert_int_equal(files(), before + (size_t)5 * BLOCKS);
    clock_ns += 200 * UCM_SECOND;
    dump_strangers(one, 50, 40, 0);
    assert_in_range(files(), 260, 270);
    ucm_store_close(one);
}

static void scarce_writes_go_to_the_records_that_return(void **state)
{
    (void)state;
    clock_ns = ucm_wall_time() - 12 * HOUR;
    ucm_store *store = open_budgeted("Cache|Posix");
    for (unsigned turn = 0; turn < 200; turn++) /* every tenth is one of four regulars */
        request(store, store, turn % 10 ? 100 + turn : turn / 10 % 4);
    struct engine *newcomer = make_chain(50);
    ucm_store *disk = must_open("Posix", few_threads);
    dump_strangers(store, 1000, 10, 0);
    request(store, store, 50);
    assert_true(stored(disk, newcomer) < BLOCKS);
    request(store, store, 50);
    EVENTUALLY(stored(disk, newcomer) == BLOCKS);
    free_engine(newcomer);
    ucm_store_close(disk);
    ucm_store_close(store);
}

static void neither_idle_days_nor_debts_carry_over_without_limit(void **state)
{
    (void)state;
    struct ucm_write_budget budget = {.daily_bytes = 86400};
    struct ucm_ledger_writes writes = {.paid_until = 1};
    int64_t now = ucm_wall_time();
    unsigned written = 0;
    for (; written < 86400 && ucm_write_budget_admits(&budget, now, UINT8_MAX); written++) {
        budget.unreported = 1;
        ucm_write_budget_report(&budget, &writes);
    }
    assert_in_range(written, 3599, 3601);
    assert_in_range(ucm_write_budget_rate(&budget), 24 * 3590, 24 * 3601);

    budget.unreported = UINT64_C(1) << 50;
    ucm_write_budget_report(&budget, &writes);
    assert_false(ucm_write_budget_admits(&budget, now + 23 * HOUR, UINT8_MAX));
    assert_true(ucm_write_budget_admits(&budget, now + 25 * HOUR, 0));
}

/* As 0.2.0 does, which knows only the ledger's first 48 bytes. */
static void a_ledger_with_no_count_of_writes_keeps_its_budget(void **state)
{
    (void)state;
    ucm_store_close(must_open("Posix", SETTINGS("posix_capacity_gb", "5MiB")));
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/ucm-v1/ledger", disk_path);
    assert_int_equal(truncate(path, sizeof(struct ucm_ledger_entry)), 0);
    ucm_store_close(must_open("Posix", few_threads));
    struct ucm_ledger_entry bytes, entry;
    int fd = open(path, O_RDONLY);
    assert_int_equal(read(fd, &bytes, sizeof bytes), sizeof bytes);
    close(fd);
    assert_int_equal(ucm_ledger_parse(&bytes, sizeof bytes, &entry), 0);
    assert_int_equal(entry.budget, 5 * UCM_MIB);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(a_full_tier_keeps_some_of_the_sessions_that_take_turns_until_others_come),
        TEST(a_worker_without_cache_learns_the_lease_from_its_loads_and_dumps),
        TEST(what_cache_declines_still_reaches_the_tier_below_and_loads_from_it),
        TEST(hand_offs_and_pins_are_never_declined),
        TEST(a_record_whose_first_shard_was_declined_holds_no_room),
        TEST(a_system_prompt_does_not_shorten_the_lease),
        TEST(writers_share_a_write_budget_that_a_restart_does_not_refill),
        TEST(scarce_writes_go_to_the_records_that_return),
        TEST(neither_idle_days_nor_debts_carry_over_without_limit),
        TEST(a_ledger_with_no_count_of_writes_keeps_its_budget),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
