/* Processes that write to one directory at once. */
#include "faults.h"

#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define BUDGET (8 * UCM_MIB)
#define WRITERS 4
#define CHAIN_BLOCKS 24

static struct {
    _Atomic bool go;
    _Atomic unsigned writers, finished;
} * shared;
static uint64_t block_bytes;
static bool is_on_a_shared_mount;

static void share_anew(void)
{
    if (!shared)
        shared =
            mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_ptr_not_equal(shared, MAP_FAILED);
    shared->go = false;
    shared->writers = shared->finished = 0;
}

static unsigned wait_for_the_others(void)
{
    unsigned writer = shared->writers++;
    report_ready();
    while (!shared->go)
        ucm_sleep(UCM_MILLISECOND);
    return writer;
}

static unsigned chains_of_a_writer(void)
{
    uint64_t budgets = is_on_a_shared_mount ? 1 : 5; /* that round finds the directory full */
    return (unsigned)ucm_divide_up(budgets * BUDGET / WRITERS, CHAIN_BLOCKS * block_bytes);
}

static struct engine *make_chain(unsigned chain)
{
    return make_engine_with(chain, CHAIN_BLOCKS, 1, (uint64_t[]){block_bytes, 0});
}

static void write_a_share_of_five_budgets(void)
{
    if (is_on_a_shared_mount) /* as one that does not name its type is taken to be */
        inject_fault("statfs", ENOSYS);
    ucm_store *store = must_open("Posix", SETTINGS("posix_capacity_gb", "8MiB"));
    unsigned writer = wait_for_the_others();
    for (unsigned turn = 0; turn < chains_of_a_writer(); turn++) {
        struct engine *engine = make_chain(turn * WRITERS + writer);
        compute_blocks(engine);
        struct ucm_batch batch = all_of(engine);
        EVENTUALLY(run(ucm_dump, store, batch) == 0); /* a save may be dropped, but not for ever */
        free_engine(engine);
    }
    ucm_store_close(store);
    shared->finished++;
}

static uint64_t use_now(void)
{
    const struct listing *files = list_files(disk_path);
    return files->bytes + 4096 * files->directories;
}

/* A walk beside running writers would count files that were never there at the same time. */
static uint64_t use_while_stopped(const pid_t *writers)
{
    for (size_t i = 0; i < WRITERS; i++)
        kill(writers[i], SIGSTOP);
    for (size_t i = 0; i < WRITERS; i++) {
        int status = 0;
        assert_int_equal(waitpid(writers[i], &status, WUNTRACED), writers[i]);
        assert_true(WIFSTOPPED(status));
    }
    uint64_t use = use_now();
    for (size_t i = 0; i < WRITERS; i++)
        kill(writers[i], SIGCONT);
    return use;
}

static void four_writers_at_five_times_the_budget_stay_near_it_throughout(void **state)
{
    (void)state;
    const uint64_t sizes[] = {400000, 40000, 16000};
    for (size_t round = 0; round < UCM_COUNT(sizes);
         round++) { /* each finds the last one's files */
        block_bytes = sizes[round];
        is_on_a_shared_mount = round == 2;
        share_anew();
        pid_t writers[WRITERS];
        for (size_t i = 0; i < WRITERS; i++)
            writers[i] = spawn(write_a_share_of_five_budgets);
        shared->go = true;
        uint64_t peak = 0;
        for (bool last = false; !last; ucm_sleep(10 * UCM_MILLISECOND)) {
            last = shared->finished == WRITERS;
            peak = ucm_max(peak, use_while_stopped(writers));
        }
        for (size_t i = 0; i < WRITERS; i++)
            kill_child(writers[i]);
        assert_in_range(peak, BUDGET / 2, BUDGET * 115 / 100);
    }
}

static void write_the_same_keys_again_and_again(void)
{
    ucm_store *store = must_open("Posix", SETTINGS("posix_data_trans_concurrency", "2"));
    struct engine *engine = make_engine(1, 16, 1);
    bool is_victim = wait_for_the_others() == 0;
    if (is_victim) {
        inject_fault("pwritev", HANG);
        start(ucm_dump, store, all_of(engine));
        EVENTUALLY(hanging == 2);
    }
    EVENTUALLY(is_victim || shared->finished > 0);
    for (int turn = 0; turn < 10 && !is_victim; turn++) {
        compute_blocks(engine);
        assert_int_equal(run(ucm_dump, store, all_of(engine)), 0);
        clear_blocks(engine);
        run(ucm_load, store, all_of(engine));
        for (size_t block = 0; block < 16; block++)
            assert_true(results[block] == -ENOENT || block_is_right(engine, block));
        if (turn < 9)
            assert_int_equal(run(ucm_remove, store, all_of(engine)), 0);
    }
    shared->finished++;
}

static void eight_writers_of_the_same_keys_leave_whole_records_though_one_is_killed(void **state)
{
    (void)state;
    share_anew();
    pid_t writers[8];
    for (size_t i = 0; i < UCM_COUNT(writers); i++)
        writers[i] = spawn(write_the_same_keys_again_and_again);
    shared->go = true;
    EVENTUALLY(shared->finished > 0);
    ucm_store_close(must_open("Posix", NULL));
    assert_true(list_files(disk_path)->temporary >=
                2); /* a living writer's files are not orphans */
    kill_child(writers[0]);
    for (unsigned done = 2; done <= UCM_COUNT(writers); done++)
        EVENTUALLY(shared->finished >= done);
    for (size_t i = 1; i < UCM_COUNT(writers); i++)
        kill_child(writers[i]);

    ucm_store *store = must_open("Posix", NULL);
    struct engine *engine = make_engine(1, 16, 1);
    assert_loads_from(store, engine, 0);
    EVENTUALLY(list_files(disk_path)->count == 16);
    free_engine(engine);
    ucm_store_close(store);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(four_writers_at_five_times_the_budget_stay_near_it_throughout),
        TEST(eight_writers_of_the_same_keys_leave_whole_records_though_one_is_killed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
