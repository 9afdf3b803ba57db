/* Stores a prompt's KV and gets it back, with no Python. Run it twice: the second run hits on disk.
 *
 *     cc round_trip.c -lucmkv -o round_trip && ./round_trip /tmp/kv
 */
#include <ucm/key.h>
#include <ucm/store.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BLOCKS = 8, BLOCK_TOKENS = 128, LAYERS = 2, PAGE_BYTES = 65536 };

static uint8_t kv[LAYERS][BLOCKS][PAGE_BYTES];

static void check(int64_t rc)
{
    if (rc < 0) {
        fprintf(stderr, "%s\n", ucm_last_error());
        exit(1);
    }
}

static void name_blocks(ucm_id *ids)
{
    uint32_t tokens[BLOCKS * BLOCK_TOKENS];
    for (uint32_t i = 0; i < BLOCKS * BLOCK_TOKENS; i++)
        tokens[i] = i;
    struct ucm_prompt prompt = {.size = sizeof prompt,
                                .tokens = tokens,
                                .token_count = sizeof tokens / sizeof *tokens,
                                .block_tokens = BLOCK_TOKENS};
    struct ucm_field weights = {"weights", "their digest", strlen("their digest")};
    check(ucm_namespace(UCM_HASH_SHA256, &weights, 1, &prompt.parent));
    check(ucm_block_ids(&prompt, ids, BLOCKS));
}

static ucm_layout *describe_blocks(void)
{
    struct ucm_layout_spec spec = {.size = sizeof spec,
                                   .parts = &(struct ucm_part){.layers = LAYERS},
                                   .part_count = 1,
                                   .record_blocks = 1,
                                   .shard_count = LAYERS,
                                   .shard_segments = (uint32_t[]){1, 1},
                                   .segment_bytes = (uint64_t[]){PAGE_BYTES, PAGE_BYTES}};
    ucm_layout *layout = NULL;
    check(ucm_layout_create(&spec, &layout));
    return layout;
}

/* Runs a task to its end, and returns the result of its last block. */
static int32_t run(int (*start)(ucm_store *, const struct ucm_batch *, ucm_task **),
                   ucm_store *store, const struct ucm_batch *batch)
{
    ucm_task *task = NULL;
    int32_t results[BLOCKS];
    check(start(store, batch, &task));
    check(ucm_task_wait(task, -1));
    check(ucm_task_results(task, results, BLOCKS));
    ucm_task_free(task);
    return results[BLOCKS - 1];
}

int main(int argc, char **argv)
{
    if (argc != 2) {
        fprintf(stderr, "usage: %s DIRECTORY\n", argv[0]);
        return 2;
    }
    struct ucm_setting settings[] = {{"storage_backends", argv[1]},
                                     {"cache_buffer_capacity_gb", "64MiB"}};
    ucm_store *store = NULL;
    check(ucm_store_open(settings, 2, &store));

    ucm_id ids[BLOCKS];
    name_blocks(ids);
    ucm_layout *layout = describe_blocks();
    uint64_t addresses[BLOCKS * LAYERS];
    for (int i = 0; i < BLOCKS * LAYERS; i++)
        addresses[i] = (uintptr_t)kv[i % LAYERS][i / LAYERS];
    struct ucm_batch batch = {.size = sizeof batch,
                              .layout = layout,
                              .ids = ids,
                              .count = BLOCKS,
                              .addresses = addresses,
                              .address_count = sizeof addresses / sizeof *addresses};

    if (run(ucm_lookup_prefix, store, &batch) < 0) {
        puts("a miss: computing and dumping");
        memset(kv, 42, sizeof kv);
        run(ucm_dump, store, &batch);
        memset(kv, 0, sizeof kv);
    }
    int32_t tier = run(ucm_load, store, &batch);
    printf("loaded from %s\n", ucm_store_tier_name(store, (size_t)tier));

    ucm_layout_free(layout);
    ucm_store_close(store);
    return kv[LAYERS - 1][BLOCKS - 1][PAGE_BYTES - 1] == 42 ? 0 : 1;
}
