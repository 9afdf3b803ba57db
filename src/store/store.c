#include "store/store.h"

#include "base/arguments.h"
#include "base/error.h"
#include "base/util.h"

#include <unistd.h>

void ucm_store_release(struct ucm_store *store)
{
    if (atomic_fetch_sub(&store->references, 1) == 1)
        store->destroy(store);
}

int ucm_store_check_process(const struct ucm_store *store)
{
    if (store->process != getpid())
        return UCM_FAIL(EINVAL, "the store was opened before fork(): open one in this process");
    return 0;
}

int ucm_store_check(const struct ucm_store *store)
{
    if (!ucm_is_handle(store, UCM_HANDLE_STORE))
        return UCM_FAIL(EINVAL, "the store is NULL, closed, or not from ucm_store_open");
    return ucm_store_check_process(store);
}

void ucm_store_return_buffer(struct ucm_store *store, struct ucm_record_buffer *buffer)
{
    if (buffer->cache)
        ucm_cache_release(buffer->cache, buffer);
    else if (buffer->runs)
        ucm_scratch_return(&store->scratch, buffer);
    *buffer = (struct ucm_record_buffer){0};
}

void ucm_store_wake_writers(struct ucm_store *store)
{
    struct ucm_writer *writers = store->writeback.writers;
    for (size_t i = 0; i < store->writeback.writer_count; i++)
        if (!atomic_exchange(&writers[i].posted, true))
            ucm_store_post(store, UCM_THREADS_WRITE, &writers[i].job);
}

void ucm_store_mark_dirty(struct ucm_store *store, const ucm_id *key)
{
    if (store->cache && store->lower_count > 0 && ucm_cache_mark_dirty(store->cache, key) == 0)
        ucm_store_wake_writers(store);
}

const char *ucm_store_tier_name(const ucm_store *store, size_t index)
{
    bool exists = ucm_is_handle(store, UCM_HANDLE_STORE) && index < ucm_tier_count(store);
    return exists ? ucm_tier_name_at(store, index) : NULL;
}

int ucm_store_stats(ucm_store *store, struct ucm_stats *stats)
{
    int rc = ucm_store_check(store);
    if (rc < 0)
        return rc;
    if (!UCM_VALID_PTR(stats) || stats->size < offsetof(struct ucm_stats, cache_pinned_records))
        return UCM_FAIL(EINVAL,
                        "stats is NULL or misaligned, or its size is not sizeof(struct ucm_stats)");
    struct ucm_cache_state cache = {0};
    uint64_t pinned_bytes = 0;
    int pinned = store->cache ? ucm_cache_count_pinned(store->cache, &pinned_bytes) : 0;
    if (pinned < 0 || (store->cache && ucm_cache_state(store->cache, &cache) < 0))
        return UCM_FAIL(ETIMEDOUT, "a stopped process holds Cache's lock: resume or end it");
    struct ucm_stats all = {.size = stats->size,
                            .damaged_records = atomic_load(&store->damaged_records),
                            .dropped_records = atomic_load(&store->dropped_records),
                            .cache_capacity_bytes = cache.capacity_bytes,
                            .cache_ready_bytes = cache.ready_bytes,
                            .cache_used_bytes = cache.used_bytes,
                            .cache_pinned_records = (uint64_t)pinned,
                            .cache_pinned_bytes = pinned_bytes};
    memcpy(stats, &all, ucm_min(all.size, sizeof all));
    return 0;
}
