#include "support.h"

#include "base/half.h"
#include "faults.h"

#include <ftw.h>
#include <stdlib.h>
#include <unistd.h>

char disk_path[64], second_disk_path[64], pool_path[64];
_Thread_local int32_t results[MAX_BLOCKS];

int make_directories(void **state)
{
    (void)state;
    snprintf(disk_path, sizeof disk_path, "/var/tmp/ucm-test-XXXXXX");
    snprintf(second_disk_path, sizeof second_disk_path, "/var/tmp/ucm-test-XXXXXX");
    snprintf(pool_path, sizeof pool_path, "/dev/shm/ucm-test-XXXXXX");
    return mkdtemp(disk_path) && mkdtemp(second_disk_path) && mkdtemp(pool_path) ? 0 : -1;
}

int remove_directories(void **state)
{
    (void)state;
    clear_faults();
    atomic_store(&ucm_sys_hook, NULL);
    const char *paths[] = {disk_path, second_disk_path, pool_path};
    for (size_t i = 0; i < UCM_COUNT(paths); i++)
        remove_tree(paths[i]);
    return 0;
}

int try_open(ucm_store **out, const char *pipeline, const char *const *more)
{
    struct ucm_setting settings[16] = {{"store_pipeline", pipeline},
                                       {"storage_backends", disk_path},
                                       {"cache_directory", pool_path},
                                       {"cache_buffer_capacity_gb", "16MiB"}};
    size_t count = 4;
    if (strstr(pipeline, "Posix") && strstr(pipeline, "NFS"))
        settings[count++] = (struct ucm_setting){"nfs_storage_backends", second_disk_path};
    for (; more && *more; more += 2)
        settings[count++] = (struct ucm_setting){more[0], more[1]};
    return ucm_store_open(settings, count, out);
}

ucm_store *must_open(const char *pipeline, const char *const *more)
{
    ucm_store *store = NULL;
    if (try_open(&store, pipeline, more) < 0)
        fail_msg("%s", ucm_last_error());
    return store;
}

static struct engine *complete(struct engine *engine, unsigned chain, size_t blocks,
                               uint32_t record_blocks, uint32_t shards)
{
    engine->blocks = blocks;
    for (uint32_t shard = 0; shard < shards; shard++)
        engine->segments += engine->shard_segments[shard];
    for (size_t segment = 0; segment < engine->segments; segment++)
        engine->block_bytes += engine->segment_bytes[segment];
    for (uint32_t block = 0; block < blocks; block++)
        memcpy(&engine->ids[block], (uint32_t[]){chain, block}, 2 * sizeof(uint32_t));
    engine->memory = calloc(blocks * engine->block_bytes + 1, 1);
    assert_non_null(engine->memory);
    engine->spec = (struct ucm_layout_spec){.size = sizeof engine->spec,
                                            .parts = &engine->part,
                                            .part_count = 1,
                                            .record_blocks = record_blocks,
                                            .shard_count = shards,
                                            .shard_segments = engine->shard_segments,
                                            .segment_bytes = engine->segment_bytes};
    assert_int_equal(ucm_layout_create(&engine->spec, &engine->layout), 0);
    return engine;
}

struct engine *make_engine(unsigned chain, size_t blocks, uint32_t record_blocks)
{
    struct engine *engine = calloc(1, sizeof *engine);
    assert_non_null(engine);
    memcpy(engine->shard_segments, (uint32_t[]){1, 2, 1}, 3 * sizeof(uint32_t));
    memcpy(engine->segment_bytes, (uint64_t[]){70001, 4096, 25900, 3}, 4 * sizeof(uint64_t));
    return complete(engine, chain, blocks, record_blocks, 3);
}

struct engine *make_engine_with(unsigned chain, size_t blocks, uint32_t record_blocks,
                                const uint64_t *shard_bytes)
{
    struct engine *engine = calloc(1, sizeof *engine);
    assert_non_null(engine);
    uint32_t shards = 0;
    for (; shard_bytes[shards]; shards++) {
        engine->shard_segments[shards] = 1;
        engine->segment_bytes[shards] = shard_bytes[shards];
    }
    return complete(engine, chain, blocks, record_blocks, shards);
}

void free_engine(struct engine *engine)
{
    ucm_layout_free(engine->layout);
    free(engine->memory);
    free(engine);
}

/* A pool for each segment, with the blocks in it backwards. */
static uint8_t *page_of(const struct engine *engine, size_t block, size_t segment)
{
    uint8_t *pool = engine->memory;
    for (size_t i = 0; i < segment; i++)
        pool += engine->blocks * engine->segment_bytes[i];
    return pool + (engine->blocks - 1 - block) * engine->segment_bytes[segment];
}

float bell_shaped(void)
{
    static _Thread_local uint64_t state;
    state = state * 6364136223846793005 + 1442695040888963407;
    uint64_t sum = (state >> 52) + (state >> 40 & 4095) + (state >> 28 & 4095);
    return ((float)sum - 6142.5F) / 2048;
}

/* A page's true bytes are a window on this noise, chosen by its block's id and its segment. */
static uint8_t noise[2 * UCM_MIB];
static uint16_t bf16_noise[2 * UCM_MIB];

__attribute__((constructor)) static void make_noise(void)
{
    uint64_t state = 1;
    for (size_t i = 0; i < sizeof noise; i++) {
        state = state * 6364136223846793005 + 1442695040888963407;
        noise[i] = (uint8_t)(state >> 56) | 1;
        bf16_noise[i] = (uint16_t)(ucm_bits_of_float(bell_shaped()) >> 16);
    }
}

static const uint8_t *true_page(const struct engine *engine, size_t block, size_t segment)
{
    uint32_t name[2];
    memcpy(name, &engine->ids[block], sizeof name);
    size_t at = (((size_t)name[0] * MAX_BLOCKS + name[1]) * MAX_SEGMENTS + segment) % UCM_MIB;
    return engine->bf16_segments >> segment & 1 ? (uint8_t *)(bf16_noise + at) : noise + at;
}

void compute_blocks(struct engine *engine)
{
    for (size_t block = 0; block < engine->blocks; block++)
        for (size_t segment = 0; segment < engine->segments; segment++)
            memcpy(page_of(engine, block, segment), true_page(engine, block, segment),
                   engine->segment_bytes[segment]);
}

void clear_blocks(struct engine *engine)
{
    memset(engine->memory, 0, engine->blocks * engine->block_bytes);
}

bool block_is_right(const struct engine *engine, size_t block)
{
    for (size_t segment = 0; segment < engine->segments; segment++)
        if (memcmp(page_of(engine, block, segment), true_page(engine, block, segment),
                   engine->segment_bytes[segment]) != 0)
            return false;
    return true;
}

bool block_is_clear(const struct engine *engine, size_t block)
{
    static const uint8_t zeros[UCM_MIB];
    for (size_t segment = 0; segment < engine->segments; segment++)
        if (memcmp(page_of(engine, block, segment), zeros, engine->segment_bytes[segment]) != 0)
            return false;
    return true;
}

void assert_blocks_right(const struct engine *engine, size_t first, size_t count)
{
    for (size_t block = first; block < first + count; block++)
        if (!block_is_right(engine, block))
            fail_msg("block %zu is wrong", block);
}

static struct ucm_batch segments_of(struct engine *engine, size_t first, size_t count,
                                    size_t first_segment, size_t segments)
{
    for (size_t i = 0; i < count * segments; i++)
        engine->addresses[i] =
            (uintptr_t)page_of(engine, first + i / segments, first_segment + i % segments) +
            engine->address_bias;
    return (struct ucm_batch){.size = sizeof(struct ucm_batch),
                              .layout = engine->layout,
                              .ids = engine->ids + first,
                              .count = count,
                              .position = first,
                              .addresses = engine->addresses,
                              .address_count = count * segments};
}

struct ucm_batch blocks_of(struct engine *engine, size_t first, size_t count)
{
    return segments_of(engine, first, count, 0, engine->segments);
}

struct ucm_batch shard_of(struct engine *engine, size_t first, size_t count, uint32_t shard)
{
    size_t segment = 0;
    for (uint32_t i = 0; i < shard; i++)
        segment += engine->shard_segments[i];
    struct ucm_batch batch =
        segments_of(engine, first, count, segment, engine->shard_segments[shard]);
    batch.first_shard = shard;
    batch.shard_count = 1;
    return batch;
}

struct ucm_batch all_of(struct engine *engine)
{
    return blocks_of(engine, 0, engine->blocks);
}

ucm_task *start(operation starter, ucm_store *store, struct ucm_batch batch)
{
    ucm_task *task = NULL;
    if (starter(store, &batch, &task) < 0)
        fail_msg("%s", ucm_last_error());
    return task;
}

int finish(ucm_task *task, size_t count)
{
    int rc = ucm_task_wait(task, -1);
    assert_int_equal(ucm_task_results(task, results, count), 0);
    ucm_task_free(task);
    return rc;
}

int run(operation starter, ucm_store *store, struct ucm_batch batch)
{
    return finish(start(starter, store, batch), batch.count);
}

int flush(ucm_store *store)
{
    ucm_task *task = NULL;
    assert_int_equal(ucm_flush(store, &task), 0);
    return finish(task, 0);
}

void save_all(ucm_store *store, struct engine *engine)
{
    compute_blocks(engine);
    assert_int_equal(run(ucm_dump, store, all_of(engine)), 0);
    assert_int_equal(flush(store), 0);
    clear_blocks(engine);
}

void assert_loads_from(ucm_store *store, struct engine *engine, int tier)
{
    clear_blocks(engine);
    assert_int_equal(run(ucm_load, store, all_of(engine)), 0);
    for (size_t block = 0; block < engine->blocks; block++)
        assert_int_equal(results[block], tier);
    assert_blocks_right(engine, 0, engine->blocks);
}

size_t prefix_hits(ucm_store *store, struct engine *engine)
{
    run(ucm_lookup_prefix, store, all_of(engine));
    size_t hits = 0;
    for (size_t block = 0; block < engine->blocks; block++)
        hits += results[block] >= 0;
    return hits;
}

struct ucm_stats stats_of(ucm_store *store)
{
    struct ucm_stats stats = {.size = sizeof stats};
    assert_int_equal(ucm_store_stats(store, &stats), 0);
    return stats;
}

static struct listing listing;

static int list_entry(const char *path, const struct stat *file, int type, struct FTW *walk)
{
    listing.directories += type == FTW_D && walk->level > 1;
    if (type != FTW_F || strcmp(path + walk->base, "ledger") == 0)
        return 0;
    if (listing.count < MAX_BLOCKS)
        snprintf(listing.paths[listing.count], sizeof *listing.paths, "%s", path);
    listing.count++;
    listing.temporary += strstr(path, ".tmp") != NULL;
    listing.bytes += (uint64_t)file->st_size;
    return 0;
}

const struct listing *list_files(const char *directory)
{
    assert_int_equal(access(directory, F_OK), 0);
    do /* a bucket may go while it is walked */
        listing.count = listing.temporary = listing.directories = listing.bytes = 0;
    while (nftw(directory, list_entry, 16, FTW_PHYS) != 0 && errno == ENOENT);
    return &listing;
}
