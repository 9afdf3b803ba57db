/* A store's construction, maintenance and teardown. */
#include "base/arguments.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "base/sys.h"
#include "base/util.h"
#include "store/metrics.h"
#include "store/partial_record.h"
#include "store/task.h"
#include "store/touch_queue.h"
#include "store/use_counts.h"
#include "store/writeback.h"
#include "tier/tier.h"

#include <stdlib.h>
#include <unistd.h>

#define MAINTENANCE_PERIOD (250 * UCM_MILLISECOND)
/* Nothing reads ahead of a direct read. With more, the readers' rings outgrow the CPU's cache. */
#define MIN_DIRECT_STEP_BYTES UCM_MIB
#define GRACE (2 * UCM_SECOND) /* for threads that have nothing left to do, unless they hang */

static bool wait_for_next_maintenance(struct ucm_store *store)
{
    int64_t due = ucm_now() + MAINTENANCE_PERIOD;
    pthread_mutex_lock(&store->lock);
    for (bool early = true; early && !store->closing;)
        early = ucm_cond_wait_until(&store->closing_begun, &store->lock, due);
    bool closing = store->closing;
    pthread_mutex_unlock(&store->lock);
    return !closing;
}

/* Threads that hang in one tier must not keep the work that is queued behind them from the other
 * tiers, or from failing. With one tier, dirty records may as well wait for it. */
static void maintain_lowers(struct ucm_store *store)
{
    bool stalled = false;
    for (size_t i = 0; i < store->lower_count; i++) {
        ucm_lower_maintain(&store->lowers[i]);
        stalled |= ucm_breaker_is_stalled(&store->lowers[i].breaker);
    }
    ucm_thread_pool_use_spare(store->thread_pools[UCM_THREADS_READ], stalled);
    ucm_thread_pool_use_spare(store->thread_pools[UCM_THREADS_DUMP], stalled);
    ucm_thread_pool_use_spare(store->thread_pools[UCM_THREADS_WRITE],
                              stalled && store->lower_count > 1);
}

static void maintain(struct ucm_job *job)
{
    struct ucm_store *store = UCM_CONTAINER(job, struct ucm_store, maintenance);
    uint64_t waiting = 0;
    while (wait_for_next_maintenance(store)) {
        ucm_partial_records_expire(store, ucm_now() - 2 * store->timeout_ns);
        maintain_lowers(store);
        ucm_touch_queue_maintain(store);
        ucm_store_metrics_maintain(store);
        if (!store->cache)
            continue;
        ucm_cache_maintain(store->cache);
        struct ucm_cache_state state;
        if (ucm_cache_state(store->cache, &state) < 0)
            continue;
        /* A record that nobody claimed for a whole period has lost its dumper. */
        if (state.oldest_unclaimed == waiting && waiting != UINT64_MAX)
            ucm_store_wake_writers(store);
        waiting = state.oldest_unclaimed;
    }
    ucm_store_metrics_close(store);
}

static int open_device(struct ucm_store *store, const struct ucm_config *config)
{
    int rc = 0;
    if (config->device == UCM_DEVICE_CUDA)
        rc = ucm_cuda_device_open(config->device_id, &store->device);
    if (config->device == UCM_DEVICE_HOST)
        store->device = ucm_host_device();
    const struct ucm_device *copier = store->device ? store->device : ucm_host_device();
    store->decode_step_bytes = copier->step_bytes;
    store->read_step_bytes =
        ucm_max(copier->step_bytes, config->io_direct ? MIN_DIRECT_STEP_BYTES : 0);
    return rc;
}

static int open_cache(struct ucm_store *store, const struct ucm_config *config,
                      const ucm_id *locations)
{
    ucm_id below[UCM_MAX_TIERS], name;
    size_t count = 0;
    for (size_t i = 0; i < store->lower_count; i++)
        if (store->lowers[i].stage.kind != UCM_TIER_EMPTY)
            below[count++] = store->lowers[i].tier->identity;
    int rc = ucm_cache_name(config, below, count, &name);
    return rc < 0 ? rc : ucm_cache_open(config, &name, locations, store->device, &store->cache);
}

static int open_tiers(struct ucm_store *store, const struct ucm_config *config)
{
    const struct ucm_pipeline *pipeline = &config->pipeline;
    bool has_cache = pipeline->stages[0].kind == UCM_TIER_CACHE;
    ucm_private_cache_reclaim(config->cache_directory);
    ucm_id locations[UCM_MAX_TIERS] = {0};
    for (size_t i = has_cache; i < pipeline->count; i++) {
        const struct ucm_stage *stage = &pipeline->stages[i];
        struct ucm_tier *tier = NULL;
        int rc = ucm_lower_tier_open(config, stage, &tier);
        if (rc == 0 && stage->kind != UCM_TIER_EMPTY)
            locations[i] = tier->identity;
        if (rc == 0)
            rc = ucm_lower_open(&store->lowers[store->lower_count++], tier, stage, config);
        if (rc < 0)
            return rc;
    }
    int rc = has_cache ? open_cache(store, config, locations) : 0;
    if (rc < 0 && (ucm_is_config_error(rc) || !ucm_has_lower_storage(store)))
        return rc;
    if (rc < 0)
        UCM_WARN("going without Cache: %s", ucm_last_error());
    for (size_t i = 0; i < store->lower_count; i++) {
        store->lowers[i].negative_cache =
            ucm_negative_cache_of(store->lowers[i].tier, store->cache);
        store->lowers[i].keyring = &store->keyring;
    }
    ucm_use_counts_open(store);
    ucm_store_metrics_open(store);
    return 0;
}

static int start_thread_pools(struct ucm_store *store, const struct ucm_config *config)
{
    unsigned copiers = store->device ? config->copy_threads : 0;
    store->writeback.writer_count =
        (unsigned)ucm_min(ucm_max(config->io_threads / 2, UCM_MIN_WRITERS), UCM_MAX_WRITERS);
    const struct {
        const char *name;
        unsigned threads;
    } plan[UCM_THREAD_POOLS] = {
        [UCM_THREADS_FENCE] = {"ucm-fence", copiers && store->device->ops->make_fence},
        [UCM_THREADS_LOAD] = {"ucm-load", store->cache ? copiers : 0},
        /* Without Cache a dump is also the write. */
        [UCM_THREADS_DUMP] = {"ucm-dump", store->cache || !copiers ? copiers : config->io_threads},
        [UCM_THREADS_READ] = {"ucm-read", config->io_threads},
        [UCM_THREADS_WRITE] = {"ucm-write", store->writeback.writer_count},
        [UCM_THREADS_FLUSH] = {"ucm-flush", 1},
        [UCM_THREADS_MAINTAIN] = {"ucm-maintain", 1},
    };
    for (size_t i = 0; i < UCM_THREAD_POOLS; i++) {
        int rc = ucm_thread_pool_start(plan[i].name, plan[i].threads, &config->cores,
                                       &store->thread_pools[i]);
        if (rc < 0)
            return rc;
    }
    return 0;
}

static void destroy(struct ucm_store *store)
{
    for (size_t i = 0; i < UCM_THREAD_POOLS; i++)
        ucm_thread_pool_free(store->thread_pools[i]);
    ucm_partial_records_expire(store, INT64_MAX);
    free(store->touches);
    free(store->deferred);
    ucm_use_counts_close(store);
    if (store->cache)
        store->cache->ops->close(store->cache);
    for (size_t i = 0; i < store->lower_count; i++)
        ucm_lower_close(&store->lowers[i]);
    ucm_scratch_destroy(&store->scratch);
    if (store->device)
        store->device->ops->close(store->device);
    ucm_keyring_erase(&store->keyring);
    pthread_mutex_destroy(&store->partials.lock);
    pthread_cond_destroy(&store->closing_begun);
    pthread_mutex_destroy(&store->lock);
    free(store);
}

static bool drain_lowers(struct ucm_store *store)
{
    bool idle = true;
    for (size_t i = 0; i < store->lower_count; i++)
        idle &= ucm_lower_drain(&store->lowers[i], ucm_now() + GRACE);
    return idle;
}

int ucm_store_open(const struct ucm_setting *settings, size_t count, ucm_store **out)
{
    struct ucm_config config;
    int rc = UCM_VALID_PTR(out) ? ucm_config_parse(settings, count, &config)
                                : UCM_FAIL(EINVAL, "out is NULL or misaligned");
    if (rc < 0)
        return rc;
    struct ucm_store *store = UCM_SYS_POINTER(calloc, 1, sizeof *store);
    if (!store)
        return UCM_OUT_OF_MEMORY();
    atomic_init(&store->references, 1);
    store->destroy = destroy;
    store->process = getpid();
    store->timeout_ns = config.timeout_ms * UCM_MILLISECOND;
    store->compression = config.compression;
    store->max_age_ns = config.max_age_ns;
    store->maintenance.run = maintain;
    pthread_mutex_init(&store->lock, NULL);
    pthread_mutex_init(&store->partials.lock, NULL);
    ucm_cond_init(&store->closing_begun);
    ucm_scratch_init(&store->scratch);

    rc = ucm_keyring_read(config.encryption_key_file, &store->keyring);
    if (rc == 0)
        rc = open_device(store, &config);
    if (rc == 0)
        rc = open_tiers(store, &config);
    if (rc == 0 && store->device && ucm_has_lower_storage(store))
        ucm_scratch_pin(&store->scratch, store->device);
    if (rc == 0)
        rc = start_thread_pools(store, &config);
    if (rc < 0) {
        if (drain_lowers(store))
            ucm_store_release(store);
        return rc;
    }
    ucm_writeback_init(store);
    ucm_store_post(store, UCM_THREADS_MAINTAIN, &store->maintenance);
    atomic_store(&store->handle_kind, UCM_HANDLE_STORE);
    *out = store;
    return 0;
}

static bool drain_tasks(struct ucm_store *store, int64_t deadline)
{
    /* In this order, because a task that has stopped posts work only to later thread pools. */
    bool idle = true;
    for (size_t i = 0; i < UCM_THREADS_WRITE; i++)
        idle &= ucm_thread_pool_drain(store->thread_pools[i], deadline);
    return ucm_thread_pool_drain(store->thread_pools[UCM_THREADS_FLUSH], deadline) && idle;
}

void ucm_store_close(ucm_store *store)
{
    if (!ucm_is_handle(store, UCM_HANDLE_STORE) || store->process != getpid())
        return;
    atomic_store(&store->handle_kind, UCM_HANDLE_NONE);
    int64_t deadline = ucm_now() + store->timeout_ns;
    pthread_mutex_lock(&store->lock);
    for (struct ucm_task *task = store->running; task; task = task->older)
        if (task->kind != UCM_TASK_DUMP)
            ucm_task_stop(task);
    pthread_mutex_unlock(&store->lock);

    drain_tasks(store, deadline);
    ucm_touch_queue_drain(store, deadline);
    ucm_writeback_wait(store, NULL, deadline);

    pthread_mutex_lock(&store->lock);
    store->closing = true;
    pthread_cond_signal(&store->closing_begun);
    pthread_mutex_unlock(&store->lock);
    deadline = (int64_t)ucm_max((uint64_t)deadline, (uint64_t)(ucm_now() + GRACE));
    bool idle = drain_tasks(store, deadline);
    idle &= ucm_thread_pool_drain(store->thread_pools[UCM_THREADS_MAINTAIN], deadline);
    idle &= ucm_thread_pool_drain(store->thread_pools[UCM_THREADS_WRITE], deadline);
    if (idle && drain_lowers(store)) {
        ucm_store_release(store);
        return;
    }
    /* The rest must stay for the threads that may yet wake up in it. */
    ucm_partial_records_expire(store, INT64_MAX);
    UCM_WARN("closing without the threads that still wait for a lower tier");
}
