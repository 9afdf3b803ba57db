/* What the C tests share: scratch directories, and an engine whose every byte can be checked. */
#ifndef UCM_TESTS_SUPPORT_H
#define UCM_TESTS_SUPPORT_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "base/clock.h"
#include "base/util.h"
#include "ucm/store.h"

#include <errno.h>
#include <limits.h>

#define TEST(name) cmocka_unit_test_setup_teardown(name, make_directories, remove_directories)
#define MAX_BLOCKS 512
#define MAX_SEGMENTS 8

/* Waits for something that background threads bring about. */
#define EVENTUALLY(condition)                                                                    \
    for (int64_t until_ = ucm_now() + 30 * UCM_SECOND; !(condition); ucm_sleep(UCM_MILLISECOND)) \
    assert_true(ucm_now() < until_)

extern char disk_path[64], second_disk_path[64], pool_path[64];

int make_directories(void **state);
int remove_directories(void **state);

/* Opens a store in those directories, with 16 MiB of Cache. More keys and values may follow. */
int try_open(ucm_store **out, const char *pipeline, const char *const *more);
ucm_store *must_open(const char *pipeline, const char *const *more);
#define SETTINGS(...) ((const char *const[]){__VA_ARGS__, NULL})

struct engine {
    ucm_layout *layout;
    struct ucm_layout_spec spec;
    struct ucm_part part;
    uint32_t shard_segments[MAX_SEGMENTS];
    uint64_t segment_bytes[MAX_SEGMENTS];
    size_t blocks, segments, block_bytes;
    ucm_id ids[MAX_BLOCKS];
    unsigned bf16_segments; /* a bit for each whose pages compress */
    uint8_t *memory;
    uint64_t address_bias; /* from a host address to the one that the store is given */
    uint64_t addresses[MAX_BLOCKS * MAX_SEGMENTS];
};

/* Three shards of unequal and unaligned sizes, one of them in two segments; 100 KB a block. */
struct engine *make_engine(unsigned chain, size_t blocks, uint32_t record_blocks);
/* A shard of one segment for each size, up to a 0. */
struct engine *make_engine_with(unsigned chain, size_t blocks, uint32_t record_blocks,
                                const uint64_t *shard_bytes);
void free_engine(struct engine *engine);

float bell_shaped(void);
void compute_blocks(struct engine *engine);
void clear_blocks(struct engine *engine);
bool block_is_right(const struct engine *engine, size_t block);
bool block_is_clear(const struct engine *engine, size_t block);
void assert_blocks_right(const struct engine *engine, size_t first, size_t count);

/* The addresses are good until the engine's next batch. */
struct ucm_batch blocks_of(struct engine *engine, size_t first, size_t count);
struct ucm_batch shard_of(struct engine *engine, size_t first, size_t count, uint32_t shard);
struct ucm_batch all_of(struct engine *engine);

typedef int (*operation)(ucm_store *, const struct ucm_batch *, ucm_task **);
extern _Thread_local int32_t results[MAX_BLOCKS]; /* of the latest `run` or `finish` */

ucm_task *start(operation starter, ucm_store *store, struct ucm_batch batch);
int finish(ucm_task *task, size_t count);
int run(operation starter, ucm_store *store, struct ucm_batch batch);
int flush(ucm_store *store);
/* Computes, dumps and flushes all the engine's blocks, then clears them. */
void save_all(ucm_store *store, struct engine *engine);
/* Loads all the engine's blocks, and asserts that they are right and came from `tier`. */
void assert_loads_from(ucm_store *store, struct engine *engine, int tier);
size_t prefix_hits(ucm_store *store, struct engine *engine);
struct ucm_stats stats_of(ucm_store *store);

struct listing {
    size_t count, temporary, directories; /* the last are buckets */
    uint64_t bytes;
    char paths[MAX_BLOCKS][160]; /* the first ones */
};
/* The files below a directory, ledgers apart. Good until the next call. */
const struct listing *list_files(const char *directory);

#endif
