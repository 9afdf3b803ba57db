/* Ranks that split the heads one way load what ranks that split them another way stored. */
#include "support.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#define HEADS 6
#define BLOCKS 10
#define RECORD_BLOCKS 4
#define SEGMENTS 3

static const uint32_t shard_segments[] = {2, 1};
static const uint64_t head_bytes[SEGMENTS] = {9001, 64, 30080}; /* the last compresses */
#define HEAD_BYTES (9001 + 64 + 30080)

static ucm_id ids[BLOCKS] = {{{1}}, {{2}}, {{3}}, {{4}}, {{5}}, {{6}}, {{7}}, {{8}}, {{9}}, {{10}}};

struct rank {
    struct ucm_part part;
    ucm_layout *layout;
    uint64_t addresses[BLOCKS * SEGMENTS];
    uint8_t memory[BLOCKS * HEADS * HEAD_BYTES], expected[BLOCKS * HEADS * HEAD_BYTES];
};

static struct ucm_part part_of(uint32_t number, uint32_t ranks)
{
    return (struct ucm_part){0, 0, 2, number * HEADS / ranks, HEADS / ranks, HEADS};
}

static struct rank *make_rank(uint32_t number, uint32_t ranks)
{
    struct rank *rank = calloc(1, sizeof *rank);
    rank->part = part_of(number, ranks);
    uint64_t sizes[SEGMENTS];
    size_t at = 0;
    for (size_t i = 0; i < UCM_COUNT(rank->addresses); i++) {
        uint64_t head = head_bytes[i % SEGMENTS];
        sizes[i % SEGMENTS] = head * rank->part.heads;
        rank->addresses[i] = (uintptr_t)&rank->memory[at];
        for (uint64_t byte = 0; byte < sizes[i % SEGMENTS]; byte++) {
            uint64_t place = (i << 24) + rank->part.first_head * head + byte;
            uint8_t noise = (uint8_t)(place * 0x9e3779b97f4a7c15 >> 56);
            rank->expected[at++] =
                i % SEGMENTS == 2 && byte % 2 ? (noise & 0x81) | 0x3E : noise | 1;
        }
    }
    struct ucm_layout_spec spec = {sizeof spec,    &rank->part, 1,    RECORD_BLOCKS, 2,
                                   shard_segments, sizes,       true, NULL};
    assert_int_equal(ucm_layout_create(&spec, &rank->layout), 0);
    return rank;
}

static void free_rank(struct rank *rank)
{
    ucm_layout_free(rank->layout);
    free(rank);
}

static struct ucm_batch batch_of(const struct rank *rank, size_t first, size_t end)
{
    return (struct ucm_batch){.size = sizeof(struct ucm_batch),
                              .layout = rank->layout,
                              .ids = ids + first,
                              .count = end - first,
                              .position = first,
                              .addresses = rank->addresses + first * SEGMENTS,
                              .address_count = (end - first) * SEGMENTS};
}

static void save_rank(ucm_store *store, uint32_t number, uint32_t ranks, size_t first, size_t end)
{
    struct rank *rank = make_rank(number, ranks);
    memcpy(rank->memory, rank->expected, sizeof rank->memory);
    assert_int_equal(run(ucm_dump, store, batch_of(rank, first, end)), 0);
    assert_int_equal(flush(store), 0);
    free_rank(rank);
}

static void save(ucm_store *store, uint32_t ranks, size_t first, size_t end)
{
    for (uint32_t number = 0; number < ranks; number++)
        save_rank(store, number, ranks, first, end);
}

/* As a scheduler asks: for all ranks at once. */
static size_t count_for(operation starter, ucm_store *store, uint32_t ranks, bool heads_are_runs)
{
    struct ucm_part parts[HEADS];
    for (uint32_t number = 0; number < ranks; number++)
        parts[number] = part_of(number, ranks);
    struct ucm_layout_spec spec = {sizeof spec, parts, ranks, RECORD_BLOCKS,
                                   .heads_are_runs = heads_are_runs};
    ucm_layout *layout = NULL;
    assert_int_equal(ucm_layout_create(&spec, &layout), 0);
    struct ucm_batch batch = {.size = sizeof batch, .layout = layout, .ids = ids, .count = BLOCKS};
    assert_int_equal(run(starter, store, batch), 0);
    ucm_layout_free(layout);
    size_t count = 0;
    for (size_t block = 0; block < BLOCKS; block++)
        count += results[block] >= 0;
    return count;
}

static size_t hits(ucm_store *store, uint32_t ranks)
{
    return count_for(ucm_lookup_prefix, store, ranks, true);
}

/* Nothing lands outside the blocks either. */
static void assert_ranks_load(ucm_store *store, uint32_t ranks, size_t first, size_t end)
{
    for (uint32_t number = 0; number < ranks; number++) {
        struct rank *rank = make_rank(number, ranks);
        size_t block_bytes = (size_t)rank->part.heads * HEAD_BYTES;
        memset(rank->expected, 0, first * block_bytes);
        memset(rank->expected + end * block_bytes, 0, sizeof rank->expected - end * block_bytes);
        assert_int_equal(run(ucm_load, store, batch_of(rank, first, end)), 0);
        assert_int_equal(memcmp(rank->memory, rank->expected, sizeof rank->memory), 0);
        free_rank(rank);
    }
}

static void every_split_loads_every_other_byte_for_byte(void **state)
{
    (void)state;
    const uint32_t sizes[] = {1, 2, 3, 6};
    for (size_t writers = 0; writers < UCM_COUNT(sizes); writers++) {
        ucm_store *disk = must_open("Posix", NULL), *cached = must_open("Cache|Posix", NULL);
        save(disk, sizes[writers], 0, BLOCKS);
        for (size_t readers = 0; readers < UCM_COUNT(sizes); readers++) {
            assert_int_equal(hits(disk, sizes[readers]), BLOCKS);
            assert_int_equal(count_for(ucm_lookup, cached, sizes[readers], true), BLOCKS);
            assert_int_equal(results[0], readers == 0); /* from then on in Cache */
            assert_ranks_load(disk, sizes[readers], 0, BLOCKS);
            assert_ranks_load(cached, sizes[readers], 1, BLOCKS);
        }
        count_for(ucm_remove, cached, 2, true);
        assert_int_equal(list_files(disk_path)->count, 0);
        ucm_store_close(disk);
        ucm_store_close(cached);
    }
}

static void a_chain_goes_on_from_one_split_to_another(void **state)
{
    (void)state;
    ucm_store *store = must_open("Posix", NULL);
    save(store, 2, 0, 4);
    save(store, 1, 4, 8);
    save(store, 3, 8, 9);
    for (uint32_t ranks = 1; ranks <= 3; ranks++) {
        assert_int_equal(hits(store, ranks), 9);
        assert_ranks_load(store, ranks, 0, 9);
    }
    save(store, 6, 8, 10);
    assert_int_equal(hits(store, 3), 10);
    ucm_store_close(store);
}

static void a_split_with_a_rank_missing_is_a_gap(void **state)
{
    (void)state;
    ucm_store *store = must_open("Cache|Posix", NULL);
    save(store, 3, 0, 4);
    save_rank(store, 0, 3, 4, 8);
    save_rank(store, 1, 3, 4, 8);
    save(store, 3, 8, 10);
    assert_int_equal(hits(store, 1), 4);
    assert_int_equal(count_for(ucm_lookup, store, 1, true), 6);
    struct rank *rank = make_rank(0, 1);
    assert_int_equal(run(ucm_load, store, batch_of(rank, 0, 8)), -ENOENT);
    assert_true(results[3] == 0 && results[4] == -ENOENT);
    free_rank(rank);
    ucm_store_close(store);
}

static void pages_that_are_not_runs_of_heads_miss(void **state)
{
    (void)state;
    ucm_store *store = must_open("Cache", NULL);
    save(store, 2, 0, BLOCKS);
    assert_int_equal(count_for(ucm_lookup_prefix, store, 1, false), 0);
    assert_int_equal(count_for(ucm_lookup_prefix, store, 2, false), BLOCKS);
    ucm_store_close(store);
}

static void damage_in_any_head_of_a_record_fails_its_load(void **state)
{
    (void)state;
    ucm_store *store = must_open("Posix", NULL);
    for (uint32_t number = 0; number < 2; number++) {
        save(store, 1, 0, 1);
        int fd = open(list_files(disk_path)->paths[0], O_WRONLY);
        assert_int_equal(pwrite(fd, "\2", 1, 4096 + 5), 1); /* in the first head */
        close(fd);
        struct rank *rank = make_rank(number, 2);
        assert_int_equal(run(ucm_load, store, batch_of(rank, 0, 1)), -EBADMSG);
        assert_null(memchr(rank->memory, 2, sizeof rank->memory));
        free_rank(rank);
    }
    ucm_store_close(store);
}

static void a_prefetch_brings_up_the_split_that_is_stored(void **state)
{
    (void)state;
    ucm_store *disk = must_open("Posix", NULL), *store = must_open("Cache|Posix", NULL);
    save(disk, 3, 0, BLOCKS);
    struct rank *rank = make_rank(0, 1);
    assert_int_equal(run(ucm_prefetch, store, batch_of(rank, 0, BLOCKS)), 0);
    count_for(ucm_remove, disk, 1, true);
    assert_ranks_load(store, 1, 0, BLOCKS);
    free_rank(rank);
    ucm_store_close(disk);
    ucm_store_close(store);
}

static void heads_that_do_not_split_evenly_are_refused(void **state)
{
    (void)state;
    const struct ucm_part parts[] = {{0},
                                     {0, 0, 1, 0, 4, 6},
                                     {0, 0, 1, 1, 2, 6},
                                     {0, 0, 1, 6, 2, 6},
                                     {0, 0, 1, 0, 3, 6},
                                     {0, 0, 1, 0, 2, 2048}};
    for (size_t i = 0; i < UCM_COUNT(parts); i++) {
        struct ucm_layout_spec spec = {sizeof spec,    &parts[i],       1,    1,   1,
                                       &(uint32_t){1}, &(uint64_t){64}, true, NULL};
        ucm_layout *layout = NULL;
        assert_int_equal(ucm_layout_create(&spec, &layout), -EINVAL);
        assert_non_null(strstr(ucm_last_error(), "heads_are_runs"));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(every_split_loads_every_other_byte_for_byte),
        TEST(a_chain_goes_on_from_one_split_to_another),
        TEST(a_split_with_a_rank_missing_is_a_gap),
        TEST(pages_that_are_not_runs_of_heads_miss),
        TEST(damage_in_any_head_of_a_record_fails_its_load),
        TEST(a_prefetch_brings_up_the_split_that_is_stored),
        TEST(heads_that_do_not_split_evenly_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
