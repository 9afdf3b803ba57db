/* Cache across processes, any of which may be killed. Children are forked while this process has no
 * threads, as TSan requires. */
#include "faults.h"
#include "tier/cache/pool.h"
#include "tier/file/directory.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static void dump_but_never_write(void)
{
    inject_fault("pwritev", HANG);
    struct engine *engine = make_engine(1, 10, 1);
    compute_blocks(engine);
    run(ucm_dump, must_open("Cache|Posix", NULL), all_of(engine));
    free_engine(engine);
}

static void the_next_start_writes_back_what_a_killed_process_left(void **state)
{
    (void)state;
    kill_child(spawn(dump_but_never_write));
    ucm_store_close(must_open("Cache", NULL)); /* another pool's user must not reclaim it */
    struct engine *engine = make_engine(1, 10, 1);
    ucm_store *disk = must_open("Posix", NULL);
    assert_int_equal(prefix_hits(disk, engine), 0);

    ucm_store *successor = must_open("Cache|Posix", NULL);
    assert_loads_from(successor, engine, 0);
    EVENTUALLY(prefix_hits(disk, engine) == 10);
    assert_loads_from(disk, engine, 0);
    ucm_store_close(successor);
    ucm_store_close(disk);
    free_engine(engine);
}

static void a_survivor_writes_back_what_a_killed_process_left(void **state)
{
    (void)state;
    pid_t child = spawn(dump_but_never_write);
    ucm_store *survivor = must_open("Cache|Posix", SETTINGS("device", "none"));
    kill_child(child);
    struct engine *engine = make_engine(1, 10, 1);
    ucm_store *disk = must_open("Posix", NULL);
    EVENTUALLY(prefix_hits(disk, engine) == 10);
    ucm_store_close(survivor);
    ucm_store_close(disk);
    free_engine(engine);
}

static void hold_pins_and_a_partial_record(void)
{
    ucm_store *store = must_open("Cache", NULL);
    struct engine *engine = make_engine(1, 10, 1);
    run(ucm_dump, store, blocks_of(engine, 0, 9));
    run(ucm_dump, store, shard_of(engine, 9, 1, 0));
    ucm_task_wait(start(ucm_pin, store, blocks_of(engine, 0, 9)), -1);
    free_engine(engine);
}

static int parent_pipe[2];

static void hold_pins_and_leave_a_child(void)
{
    hold_pins_and_a_partial_record();
    if (fork() == 0) {
        char byte;
        close(parent_pipe[1]);
        _exit((int)read(parent_pipe[0], &byte, 1));
    }
}

static void a_killed_members_pins_and_partial_records_are_taken_back(void **state)
{
    (void)state;
    assert_int_equal(pipe(parent_pipe), 0);
    pid_t child = spawn(hold_pins_and_leave_a_child);
    ucm_store *store = must_open("Cache", NULL);
    struct engine *engine = make_engine(1, 10, 1);
    assert_int_equal(run(ucm_remove, store, all_of(engine)), 0);
    assert_true(stats_of(store).cache_used_bytes >= 10 * engine->block_bytes);
    kill_child(child);
    EVENTUALLY(stats_of(store).cache_used_bytes == 0);
    struct engine *half = make_engine(2, 68, 1);
    save_all(store, half);
    assert_int_equal(run(ucm_pin, store, all_of(half)), 0);
    free_engine(half);
    close(parent_pipe[0]);
    close(parent_pipe[1]);
    ucm_store_close(store);
    free_engine(engine);
}

static void an_abandoned_pool_is_reclaimed_and_the_last_member_removes_its_own(void **state)
{
    (void)state;
    pid_t child = spawn(hold_pins_and_a_partial_record);
    ucm_store_close(must_open("Cache", SETTINGS("unique_id", "../another one")));
    assert_int_equal(list_files(pool_path)->count, 1);
    kill_child(child);
    ucm_store *one = must_open("Cache|Posix", NULL), *other = must_open("Cache|Posix", NULL);
    assert_int_equal(list_files(pool_path)->count, 1);
    ucm_store_close(one);
    assert_int_equal(list_files(pool_path)->count, 1);
    ucm_store_close(other);
    assert_int_equal(list_files(pool_path)->count, 0);
}

static void the_creators_budget_wins(void **state)
{
    (void)state;
    ucm_store *creator = must_open("Cache", NULL);
    ucm_store *joiner = must_open("Cache", SETTINGS("cache_buffer_capacity_gb", "64MiB"));
    assert_in_range(stats_of(joiner).cache_capacity_bytes, 15 * UCM_MIB, 16 * UCM_MIB);
    ucm_store_close(creator);
    ucm_store_close(joiner);
}

static struct ucm_pool pool;

static void take_the_lock_once_the_parent_has_joined(void)
{
    struct ucm_config config = {.cache_directory = pool_path, .cache_capacity = UCM_DERIVED};
    ucm_id name = ucm_parse_file_name(strrchr(list_files(pool_path)->paths[0], '-') + 1).key;
    if (ucm_pool_join(&pool, &config, &name) < 0)
        _exit(1);
    report_ready();
    while (list_files(second_disk_path)->count == 0)
        ucm_sleep(UCM_MILLISECOND);
    ucm_pool_lock(&pool);
}

/* Returns when the child has died or stopped. */
static void tell_child_that_we_joined(pid_t child)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/joined", second_disk_path);
    fclose(fopen(path, "w"));
    assert_int_equal(waitpid(child, NULL, WUNTRACED), child);
}

static void wreck_the_index_with_the_lock_held(void)
{
    struct engine *engine = make_engine(1, 10, 1);
    save_all(must_open("Cache", NULL), engine);
    free_engine(engine);
    take_the_lock_once_the_parent_has_joined();
    memset(pool.buckets, 0xFF, pool.extents * sizeof *pool.buckets);
    pool.header->free_count = 50;
    pool.header->free_head = 0;
    raise(SIGKILL);
}

static void the_index_is_rebuilt_after_the_locks_owner_dies(void **state)
{
    (void)state;
    pid_t child = spawn(wreck_the_index_with_the_lock_held);
    ucm_store *store = must_open("Cache", NULL);
    tell_child_that_we_joined(child);

    struct engine *old = make_engine(1, 10, 1), *new = make_engine(2, 10, 1);
    save_all(store, new);
    assert_loads_from(store, old, 0);
    assert_loads_from(store, new, 0);
    free_engine(old);
    free_engine(new);
    ucm_store_close(store);
}

static void stop_with_the_lock_held(void)
{
    struct engine *engine = make_engine(1, 2, 1);
    save_all(must_open("Cache|Posix", NULL), engine);
    free_engine(engine);
    take_the_lock_once_the_parent_has_joined();
    raise(SIGSTOP);
}

static void a_stopped_owner_keeps_the_lock_while_the_disk_serves(void **state)
{
    (void)state;
    pid_t child = spawn(stop_with_the_lock_held);
    ucm_store *store = must_open("Cache|Posix", NULL);
    tell_child_that_we_joined(child);
    struct engine *engine = make_engine(1, 2, 1);
    assert_loads_from(store, engine, 1);
    kill_child(child);
    assert_loads_from(store, engine, 0);
    free_engine(engine);
    ucm_store_close(store);
}

static void churn(void)
{
    ucm_store *store = must_open("Cache|Posix", SETTINGS("posix_capacity_gb", "24MiB"));
    report_ready();
    for (unsigned turn = 0;; turn++) {
        struct engine *engine = make_engine(turn % 20, 16, 2);
        compute_blocks(engine);
        run(turn % 3 ? ucm_dump : ucm_load, store, all_of(engine));
        free_engine(engine);
    }
}

static void a_kill_at_any_moment_leaves_only_right_records(void **state)
{
    (void)state;
    size_t loaded = 0;
    for (int round = 1; round <= 12; round++) {
        pid_t child = spawn(churn);
        ucm_store *store = round % 2 ? must_open("Cache|Posix", NULL) : NULL;
        ucm_sleep(7 * UCM_MILLISECOND * round);
        kill_child(child);
        store = store ? store : must_open("Cache|Posix", NULL);
        for (unsigned chain = 0; chain < 20; chain++) {
            struct engine *engine = make_engine(chain, 16, 2);
            run(ucm_load, store, all_of(engine));
            for (size_t block = 0; block < 16; block++) {
                assert_true(results[block] == -ENOENT || block_is_right(engine, block));
                loaded += results[block] >= 0;
            }
            free_engine(engine);
        }
        ucm_store_close(store);
        assert_int_equal(list_files(pool_path)->count, 0);
    }
    assert_true(loaded > 0);
}

static unsigned calls_to_live;

static int die_when_counted_down(const char *call)
{
    static _Atomic unsigned calls;
    (void)call;
    if (++calls == calls_to_live)
        raise(SIGKILL);
    return 0;
}

static void live_until_counted_down(void)
{
    report_ready();
    ucm_sys_hook = die_when_counted_down;
    ucm_store *store = must_open("Cache|Posix", few_threads);
    save_all(store, make_engine(1, 2, 1));
    ucm_store_close(store);
    _exit(0);
}

static void after_a_kill_at_each_system_call_the_next_start_works_and_clears_up(void **state)
{
    (void)state;
    struct engine *engine = make_engine(1, 2, 1);
    for (int status = -1; status != 0;) {
        calls_to_live++;
        assert_true(waitpid(spawn(live_until_counted_down), &status, 0) > 0);
        assert_true(status == 0 || (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL));

        ucm_store *store = must_open("Cache|Posix", few_threads);
        assert_string_equal(ucm_store_tier_name(store, 0), "Cache");
        save_all(store, engine);
        assert_loads_from(store, engine, 0);
        EVENTUALLY(list_files(disk_path)->count == 2);
        ucm_store_close(store);
        assert_int_equal(list_files(pool_path)->count, 0);
        store = must_open("Posix", few_threads);
        assert_loads_from(store, engine, 0);
        ucm_store_close(store);
        remove_tree(disk_path);
    }
    assert_true(calls_to_live > 100);
    free_engine(engine);
}

static unsigned restarts;

static void start_under_a_new_name_and_hang_in_writes(void)
{
    char name[16];
    snprintf(name, sizeof name, "run %u", restarts);
    inject_fault("pwritev", HANG);
    ucm_store *store = must_open("Cache|Posix", SETTINGS("unique_id", name));
    struct engine *engine = make_engine(restarts, 2, 1);
    assert_int_equal(run(ucm_dump, store, all_of(engine)), 0);
    EVENTUALLY(hanging == 2 && list_files(disk_path)->temporary == 2);
    free_engine(engine);
}

static void ten_kills_in_mid_write_pile_up_neither_pools_nor_orphans(void **state)
{
    (void)state;
    for (restarts = 0; restarts < 10; restarts++) {
        kill_child(spawn(start_under_a_new_name_and_hang_in_writes));
        assert_in_range(list_files(pool_path)->count, 1, 2);
    }
    ucm_store *store = must_open("Posix", NULL);
    EVENTUALLY(list_files(disk_path)->count == 0);
    ucm_store_close(store);
}

static void fill_cache(void)
{
    struct engine *engine = make_engine(1, 6, 1);
    save_all(must_open("Cache", few_threads), engine);
    free_engine(engine);
}

static void assert_left_pool_serves_only_right_blocks(size_t *served)
{
    ucm_store *store = must_open("Cache", few_threads);
    struct engine *engine = make_engine(1, 6, 1), *other = make_engine(2, 8, 1);
    run(ucm_load, store, all_of(engine));
    for (size_t block = 0; block < 6; block++) {
        assert_true(results[block] < 0 ? block_is_clear(engine, block)
                                       : block_is_right(engine, block));
        *served += results[block] >= 0;
    }
    save_all(store, engine);
    assert_loads_from(store, engine, 0);
    assert_int_equal(stats_of(store).cache_pinned_records, 0);
    save_all(store, other);
    assert_int_equal(run(ucm_load, store, blocks_of(other, 0, 2)), 0);
    assert_blocks_right(other, 0, 2);
    free_engine(engine);
    free_engine(other);
    ucm_store_close(store);
}

static void a_pool_that_was_damaged_while_it_lay_unused_costs_only_misses(void **state)
{
    (void)state;
    kill_child(spawn(fill_cache));
    static uint8_t left[UCM_MIB], damaged[UCM_MIB];
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s", list_files(pool_path)->paths[0]);
    int fd = open(path, O_RDONLY);
    assert_int_equal(read(fd, left, sizeof left), sizeof left);
    close(fd);

    /* The header, then the slots and their chains, then the records, then the length. */
    const struct {
        size_t first, end, step, width;
    } sweeps[] = {{0, sizeof(struct ucm_pool_header), 4, 4},
                  {4096, 4096 + 64, 4, 4},
                  {4096, 12288, 200, 200},
                  {32768, 65536, 4096, 4096},
                  {65536, 700000, 49999, 1}};
    size_t served = 0, cases = 0;
    for (size_t i = 0; i <= UCM_COUNT(sweeps); i++) {
        bool cuts = i == UCM_COUNT(sweeps);
        for (size_t at = cuts ? 0 : sweeps[i].first; at < (cuts ? UCM_MIB : sweeps[i].end);
             at += cuts ? 4 * at + 100 : sweeps[i].step, cases++) {
            memcpy(damaged, left, sizeof left);
            for (size_t byte = 0; !cuts && byte < sweeps[i].width; byte++)
                damaged[at + byte] ^= 0x91;
            size_t length = cuts ? at : sizeof damaged;
            fd = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0600);
            assert_int_equal(write(fd, damaged, length), length);
            close(fd);
            assert_left_pool_serves_only_right_blocks(&served);
        }
    }
    assert_in_range(served, cases, 6 * cases - 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(the_next_start_writes_back_what_a_killed_process_left),
        TEST(a_survivor_writes_back_what_a_killed_process_left),
        TEST(a_killed_members_pins_and_partial_records_are_taken_back),
        TEST(an_abandoned_pool_is_reclaimed_and_the_last_member_removes_its_own),
        TEST(the_creators_budget_wins),
        TEST(the_index_is_rebuilt_after_the_locks_owner_dies),
        TEST(a_stopped_owner_keeps_the_lock_while_the_disk_serves),
        TEST(a_kill_at_any_moment_leaves_only_right_records),
        TEST(after_a_kill_at_each_system_call_the_next_start_works_and_clears_up),
        TEST(ten_kills_in_mid_write_pile_up_neither_pools_nor_orphans),
        TEST(a_pool_that_was_damaged_while_it_lay_unused_costs_only_misses),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
