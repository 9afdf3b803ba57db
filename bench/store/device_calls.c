/* Counts what the CUDA path asks of the stand-in driver. Prints one JSON object.
 *
 *     device_calls DIRECTORY
 *
 * The shape is one rank of eight of a 70B model, with 16k tokens. */
#include "base/clock.h"
#include "harness/stand_in_driver.h"

#include <ucm/store.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LAYERS = 80, BLOCKS = 1024, RECORD_BLOCKS = 8, PAGE_BYTES = 8192 };
#define BYTES ((size_t)LAYERS * BLOCKS * PAGE_BYTES)
#define STEP (3 * UCM_SECOND) /* longer than a disk takes for those bytes */

static uint8_t *pages;
static ucm_id ids[BLOCKS];
static uint64_t addresses[BLOCKS * LAYERS];
static ucm_layout *layout;
static cu_stream compute;

static void require(int ok, const char *what)
{
    if (!ok) {
        fprintf(stderr, "%s: %s\n", what, ucm_last_error());
        exit(1);
    }
}

static ucm_store *open_store(const char *directory)
{
    struct ucm_setting settings[] = {{"store_pipeline", "Cache|Posix"},
                                     {"storage_backends", directory},
                                     {"cache_buffer_capacity_gb", "0.75"},
                                     {"device", "cuda"}};
    ucm_store *store = NULL;
    require(ucm_store_open(settings, sizeof settings / sizeof *settings, &store) == 0, "open");
    struct ucm_stats stats = {.size = sizeof stats};
    while (ucm_store_stats(store, &stats) == 0 &&
           stats.cache_ready_bytes < stats.cache_capacity_bytes)
        ucm_sleep(UCM_MILLISECOND);
    return store;
}

static ucm_task *start(int (*operation)(ucm_store *, const struct ucm_batch *, ucm_task **),
                       ucm_store *store, uint32_t first_layer, uint32_t layers)
{
    uint64_t *address = addresses;
    for (size_t block = 0; block < BLOCKS; block++)
        for (size_t layer = first_layer; layer < first_layer + layers; layer++)
            *address++ = (uintptr_t)(pages + ((layer + 1) * BLOCKS - 1 - block) * PAGE_BYTES) +
                         STAND_IN_DEVICE_BIAS;
    struct ucm_batch batch = {.size = sizeof batch,
                              .layout = layout,
                              .ids = ids,
                              .count = BLOCKS,
                              .first_shard = first_layer,
                              .shard_count = layers,
                              .addresses = addresses,
                              .address_count = (size_t)BLOCKS * layers,
                              .stream = (uintptr_t)compute};
    ucm_task *task = NULL;
    require(operation(store, &batch, &task) == 0, "a task did not start");
    return task;
}

static void finish(ucm_task *task)
{
    require(ucm_task_wait(task, -1) == 0, "a task failed");
    ucm_task_free(task);
}

static double bytes_read(void)
{
    char text[64] = "";
    FILE *file = fopen("/proc/self/io", "r");
    require(file && fgets(text, sizeof text, file) && fclose(file) == 0, "/proc/self/io");
    return strtod(text + strlen("rchar:"), NULL);
}

struct during_step {
    int calls;
    double bytes_read;
};

/* The engine's step. Its first tenth leaves the time to start a task. */
static void run_step(void *result)
{
    double read_before = bytes_read();
    ucm_sleep(STEP / 10);
    int calls_before = stand_in.calls;
    ucm_sleep(STEP - STEP / 10);
    *(struct during_step *)result =
        (struct during_step){stand_in.calls - calls_before, bytes_read() - read_before};
}

static void make_engine(void)
{
    uint32_t segments[LAYERS];
    uint64_t bytes[LAYERS];
    for (size_t layer = 0; layer < LAYERS; layer++) {
        segments[layer] = 1;
        bytes[layer] = PAGE_BYTES;
    }
    for (size_t block = 0; block < BLOCKS; block++)
        memcpy(&ids[block], &block, sizeof block);
    struct ucm_layout_spec spec = {.size = sizeof spec,
                                   .parts = &(struct ucm_part){0},
                                   .part_count = 1,
                                   .record_blocks = RECORD_BLOCKS,
                                   .shard_count = LAYERS,
                                   .shard_segments = segments,
                                   .segment_bytes = bytes};
    pages = calloc(BYTES, 1);
    require(pages && ucm_layout_create(&spec, &layout) == 0, "no memory or layout");
    cuStreamCreateWithPriority(&compute, UCM_CU_STREAM_NON_BLOCKING, 0);
}

int main(int argc, char **argv)
{
    require(argc == 2, "usage: device_calls DIRECTORY");
    make_engine();
    struct during_step saving, loading;
    ucm_store *store = open_store(argv[1]);
    stand_in_enqueue(compute, run_step, &saving);
    finish(start(ucm_dump, store, 0, LAYERS));

    int waits = stand_in.waits_for_copies, kernels = stand_in.launches;
    for (uint32_t layer = 0; layer < LAYERS; layer++)
        finish(start(ucm_load, store, layer, 1));
    waits = stand_in.waits_for_copies - waits;
    kernels = stand_in.launches - kernels;
    ucm_store_close(store);

    store = open_store(argv[1]);
    stand_in_enqueue(compute, run_step, &loading);
    ucm_sleep(STEP / 100);
    finish(start(ucm_load, store, 0, LAYERS));
    ucm_store_close(store);
    printf("{\"calls_while_saving\": %d, \"share_read\": %g, \"waits_per_layer\": %g, "
           "\"kernels_per_layer\": %g}\n",
           saving.calls, loading.bytes_read / BYTES, (double)waits / LAYERS,
           (double)kernels / LAYERS);
    return 0;
}
