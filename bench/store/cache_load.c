/* Loads from Cache against memcpy of the same pages on as many threads. Prints one JSON object:
 * the seconds of each interleaved round, with a second series of loads as the control.
 *
 *     cache_load BLOCKS LAYERS PAGE_BYTES RECORD_BLOCKS THREADS ROUNDS
 */
#include <ucm/store.h>

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { LOAD, LOAD_AGAIN, MEMCPY, SERIES, MAX_THREADS = 64, MAX_ROUNDS = 100 };

static size_t blocks, layers, page_bytes, record_blocks, threads, rounds;
static uint8_t *source;
static uint64_t *addresses;

static void require(int ok, const char *what)
{
    if (!ok) {
        fprintf(stderr, "%s: %s\n", what, ucm_last_error());
        exit(1);
    }
}

static double seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static void *copy_share(void *share)
{
    for (size_t block = (size_t)share; block < blocks; block += threads)
        for (size_t page = block * layers; page < (block + 1) * layers; page++)
            memcpy((void *)addresses[page], source + page * page_bytes, page_bytes);
    return NULL;
}

static void copy_with_memcpy(void)
{
    pthread_t helpers[MAX_THREADS];
    size_t count = threads;
    for (size_t i = 1; i < count; i++)
        require(pthread_create(&helpers[i], NULL, copy_share, (void *)i) == 0, "pthread_create");
    copy_share(NULL);
    for (size_t i = 1; i < count; i++)
        pthread_join(helpers[i], NULL);
}

static void run(int (*start)(ucm_store *, const struct ucm_batch *, ucm_task **), ucm_store *store,
                const struct ucm_batch *batch)
{
    ucm_task *task = NULL;
    require(start(store, batch, &task) == 0 && ucm_task_wait(task, -1) == 0, "a task failed");
    ucm_task_free(task);
}

static ucm_store *open_grown_store(void)
{
    char capacity[32], copiers[32], name[32];
    snprintf(capacity, sizeof capacity, "%zuB", blocks * layers * page_bytes / 4 * 5 + (64 << 20));
    snprintf(copiers, sizeof copiers, "%zu", threads);
    snprintf(name, sizeof name, "bench-%d", getpid());
    struct ucm_setting settings[] = {{"store_pipeline", "Cache"},
                                     {"cache_buffer_capacity_gb", capacity},
                                     {"cache_stream_number", copiers},
                                     {"unique_id", name}};
    ucm_store *store = NULL;
    require(ucm_store_open(settings, 4, &store) == 0, "ucm_store_open");
    struct ucm_stats stats = {.size = sizeof stats};
    while (ucm_store_stats(store, &stats) == 0 &&
           stats.cache_ready_bytes < stats.cache_capacity_bytes)
        usleep(10000);
    return store;
}

static ucm_layout *make_layout(void)
{
    uint32_t ones[UCM_MAX_SHARDS];
    uint64_t sizes[UCM_MAX_SHARDS];
    for (size_t layer = 0; layer < layers; layer++) {
        ones[layer] = 1;
        sizes[layer] = page_bytes;
    }
    struct ucm_layout_spec spec = {sizeof spec,
                                   &(struct ucm_part){0},
                                   1,
                                   (uint32_t)record_blocks,
                                   (uint32_t)layers,
                                   ones,
                                   sizes,
                                   0,
                                   NULL};
    ucm_layout *layout = NULL;
    require(ucm_layout_create(&spec, &layout) == 0, "ucm_layout_create");
    return layout;
}

/* As an engine holds them: a pool for each layer, and a request's blocks anywhere in it. */
static void scatter(const uint8_t *engine, ucm_id *ids)
{
    for (size_t block = 0; block < blocks; block++) {
        memcpy(&ids[block], &block, sizeof block);
        size_t place = block * 1000003 % blocks; /* a prime: each place once */
        for (size_t layer = 0; layer < layers; layer++)
            addresses[block * layers + layer] =
                (uintptr_t)engine + (layer * blocks + place) * page_bytes;
    }
}

static void print_series(double times[SERIES][MAX_ROUNDS])
{
    static const char *const names[] = {"load", "load_again", "memcpy"};
    for (size_t series = 0; series < SERIES; series++) {
        printf("%s\"%s\": [", series ? "], " : "{", names[series]);
        for (size_t round = 0; round < rounds; round++)
            printf("%s%.6f", round ? ", " : "", times[series][round]);
    }
    puts("]}");
}

int main(int argc, char **argv)
{
    size_t *arguments[] = {&blocks, &layers, &page_bytes, &record_blocks, &threads, &rounds};
    for (int i = 1; i < argc && i <= 6; i++)
        *arguments[i - 1] = strtoul(argv[i], NULL, 10);
    if (!blocks || !layers || layers > UCM_MAX_SHARDS || !page_bytes || page_bytes % 4096 ||
        !record_blocks || !threads || threads > MAX_THREADS || !rounds || rounds > MAX_ROUNDS) {
        fprintf(stderr, "usage: %s BLOCKS LAYERS PAGE_BYTES RECORD_BLOCKS THREADS ROUNDS\n",
                argv[0]);
        return 2;
    }
    size_t pages = blocks * layers, bytes = pages * page_bytes;
    uint8_t *engine = aligned_alloc(4096, bytes);
    ucm_id *ids = calloc(blocks, sizeof *ids);
    source = aligned_alloc(4096, bytes);
    addresses = calloc(pages, sizeof *addresses);
    require(engine && ids && source && addresses, "out of memory");
    for (size_t i = 0; i < bytes / sizeof(uint64_t); i++)
        ((uint64_t *)source)[i] = i * 0x9E3779B97F4A7C15;
    scatter(engine, ids);
    copy_with_memcpy();

    ucm_store *store = open_grown_store();
    ucm_layout *layout = make_layout();
    struct ucm_batch batch = {.size = sizeof batch,
                              .layout = layout,
                              .ids = ids,
                              .count = blocks,
                              .addresses = addresses,
                              .address_count = pages};
    run(ucm_dump, store, &batch);
    memset(engine, 0, bytes);
    run(ucm_load, store, &batch);
    for (size_t page = 0; page < pages; page++)
        require(memcmp((void *)addresses[page], source + page * page_bytes, page_bytes) == 0,
                "a page came back wrong");

    double times[SERIES][MAX_ROUNDS] = {{0}};
    for (size_t turn = 0; turn < rounds * SERIES; turn++) {
        size_t round = turn / SERIES, series = (turn + round) % SERIES;
        double start = seconds();
        if (series != MEMCPY)
            run(ucm_load, store, &batch);
        else
            copy_with_memcpy();
        times[series][round] = seconds() - start;
    }
    print_series(times);

    ucm_layout_free(layout);
    ucm_store_close(store);
    free(addresses);
    free(source);
    free(ids);
    free(engine);
    return 0;
}
