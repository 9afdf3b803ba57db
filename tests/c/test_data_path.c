/* How bytes travel: in bounded memory, once, and loads first. */
#include "faults.h"

#include "store/write_throttle.h"

#include <linux/mempolicy.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Unaligned, and some larger than a step of a read. */
static const uint64_t uneven_shards[] = {700001, 13, 50000, 300007, 0};

static void records_far_larger_than_the_read_ring_load_whole_and_by_shard(void **state)
{
    (void)state;
    struct engine *engine = make_engine_with(1, 14, 7, uneven_shards);
    for (unsigned direct = 0; direct < 2; direct++) {
        ucm_store *store = must_open("Posix", SETTINGS("io_direct", direct ? "true" : "false"));
        save_all(store, engine);
        assert_loads_from(store, engine, 0);
        clear_blocks(engine);
        for (uint32_t shard = 4; shard-- > 0;)
            assert_int_equal(run(ucm_load, store, shard_of(engine, 2, 12, shard)), 0);
        assert_true(block_is_clear(engine, 1));
        assert_blocks_right(engine, 2, 12);
        ucm_store_close(store);
    }
    free_engine(engine);
}

static void more_records_are_read_at_once_than_scratch_memory_could_hold(void **state)
{
    (void)state;
    struct engine *engine = make_engine_with(1, 66, 22, uneven_shards); /* 23 MB each */
    ucm_store *store = must_open("Posix", NULL);
    save_all(store, engine);
    inject_fault("preadv", HANG);
    ucm_task *load = start(ucm_load, store, all_of(engine));
    EVENTUALLY(hanging == 3);
    clear_faults();
    assert_int_equal(finish(load, 66), 0);
    assert_blocks_right(engine, 0, 66);
    free_engine(engine);
    ucm_store_close(store);
}

static void concurrent_loads_of_one_prefix_read_it_once(void **state)
{
    (void)state;
    struct engine *first = saved_engine(1, 3, 1), *second = make_engine(1, 3, 1);
    ucm_store *store = must_open("Cache|Posix", NULL), *other = must_open("Cache|Posix", NULL);
    inject_fault("preadv", HANG);
    ucm_task *reading = start(ucm_load, store, all_of(first));
    EVENTUALLY(hanging == 3);
    ucm_task *waiting = start(ucm_load, other, all_of(second));
    assert_int_equal(ucm_task_wait(waiting, 20000), -EINPROGRESS);
    clear_faults();
    assert_int_equal(finish(reading, 3), 0);
    assert_int_equal(finish(waiting, 3), 0);
    assert_memory_equal(results, ((int32_t[]){0, 0, 0}), 3 * sizeof *results);
    assert_blocks_right(second, 0, 3);
    free_engine(first);
    free_engine(second);
    ucm_store_close(other);
    ucm_store_close(store);
}

static void writes_wait_for_a_load_but_not_for_one_that_hangs(void **state)
{
    (void)state;
    const char *const pipelines[] = {"Cache|Posix", "Posix"};
    for (unsigned i = 0; i < UCM_COUNT(pipelines); i++) {
        struct engine *stored = saved_engine(2 * i, 1, 1), *fresh = make_engine(2 * i + 1, 1, 1);
        ucm_store *store = must_open(pipelines[i], NULL);
        inject_fault("preadv", HANG);
        int64_t before_the_load = ucm_now();
        ucm_task *load = start(ucm_load, store, all_of(stored));
        save_all(store, fresh);
        assert_true(ucm_now() - before_the_load >= UCM_LOADS_TURN);
        assert_int_equal(ucm_task_poll(load), -EINPROGRESS);
        clear_faults();
        assert_int_equal(finish(load, 1), 0);
        free_engine(stored);
        free_engine(fresh);
        ucm_store_close(store);
    }
}

static uint8_t *find_mapping(const char *directory)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    assert_non_null(maps);
    uintptr_t start = 0;
    for (char line[512]; !start && fgets(line, sizeof line, maps);)
        if (strstr(line, directory))
            start = strtoull(line, NULL, 16);
    fclose(maps);
    return (uint8_t *)start;
}

static unsigned long huge_shared_kib(void)
{
    static const char label[] = "ShmemPmdMapped:";
    FILE *file = fopen("/proc/self/smaps_rollup", "re");
    unsigned long kib = 0;
    for (char line[256]; file && fgets(line, sizeof line, file);)
        if (strncmp(line, label, sizeof label - 1) == 0)
            kib = strtoul(line + sizeof label - 1, NULL, 10);
    if (file)
        fclose(file);
    return kib;
}

static bool host_has_huge_shared_pages(void)
{
    size_t bytes = 2 * UCM_MIB;
    int fd = memfd_create("probe", 0);
    assert_int_equal(ftruncate(fd, (off_t)bytes), 0);
    uint8_t *memory = ucm_map(fd, bytes);
    assert_int_equal((uintptr_t)memory % bytes, 0);
    *memory = 1;
    bool collapsed = madvise(memory, bytes, MADV_COLLAPSE) == 0;
    munmap(memory, bytes);
    close(fd);
    return collapsed;
}

static void the_pool_is_interleaved_and_on_huge_pages_where_the_host_allows(void **state)
{
    (void)state;
    bool has_huge_pages = host_has_huge_shared_pages();
    int own = 0, pools = 0;
    bool has_numa = syscall(SYS_get_mempolicy, &own, NULL, 0UL, NULL, 0UL) == 0 &&
                    access("/sys/devices/system/node/has_cpu", R_OK) == 0;

    ucm_store *store = must_open("Cache", NULL);
    EVENTUALLY(stats_of(store).cache_ready_bytes == stats_of(store).cache_capacity_bytes);
    assert_int_equal(huge_shared_kib() > 0, has_huge_pages);
    syscall(SYS_get_mempolicy, &pools, NULL, 0UL, find_mapping(pool_path), (size_t)MPOL_F_ADDR);
    assert_int_equal(pools == MPOL_INTERLEAVE, has_numa && own == MPOL_DEFAULT);
    ucm_store_close(store);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(records_far_larger_than_the_read_ring_load_whole_and_by_shard),
        TEST(more_records_are_read_at_once_than_scratch_memory_could_hold),
        TEST(concurrent_loads_of_one_prefix_read_it_once),
        TEST(writes_wait_for_a_load_but_not_for_one_that_hangs),
        TEST(the_pool_is_interleaved_and_on_huge_pages_where_the_host_allows),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
