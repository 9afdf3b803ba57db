#include "store/store.h"

#include "base/arguments.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "base/sys.h"
#include "base/util.h"
#include "store/draft.h"
#include "store/task.h"
#include "store/touches.h"

#include <stdlib.h>
#include <unistd.h>

#define UPKEEP_PERIOD (250 * UCM_MILLISECOND)
/* Nothing reads ahead of a direct read. With more, the readers' rings outgrow the CPU's cache. */
#define LEAST_DIRECT_STEP_BYTES UCM_MIB
#define GRACE (2 * UCM_SECOND) /* for threads that have nothing left to do, unless they hang */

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

void ucm_store_return_lease(struct ucm_store *store, struct ucm_lease *lease)
{
    if (lease->lender)
        ucm_lender_of(lease->lender)->release(lease->lender, lease);
    else if (lease->runs)
        ucm_scratch_return(&store->scratch, lease);
    *lease = (struct ucm_lease){0};
}

static bool wait_for_next_upkeep(struct ucm_store *store)
{
    int64_t due = ucm_now() + UPKEEP_PERIOD;
    pthread_mutex_lock(&store->lock);
    for (bool early = true; early && !store->closing;)
        early = ucm_cond_wait_until(&store->closing_begun, &store->lock, due);
    bool closing = store->closing;
    pthread_mutex_unlock(&store->lock);
    return !closing;
}

/* Threads that hang in one tier must not keep the work that is queued behind them from the other
 * tiers, or from failing. With one tier, unwritten records may as well wait for it. */
static void keep_lowers_up(struct ucm_store *store)
{
    bool stalled = false;
    for (size_t i = 0; i < store->lower_count; i++) {
        ucm_lower_keep_up(&store->lowers[i]);
        stalled |= ucm_breaker_is_stalled(&store->lowers[i].breaker);
    }
    ucm_workers_use_spare(store->crews[UCM_CREW_READ], stalled);
    ucm_workers_use_spare(store->crews[UCM_CREW_DUMP], stalled);
    ucm_workers_use_spare(store->crews[UCM_CREW_WRITE], stalled && store->lower_count > 1);
}

static void keep_up(struct ucm_job *job)
{
    struct ucm_store *store = UCM_CONTAINER(job, struct ucm_store, upkeep);
    uint64_t waiting = 0;
    while (wait_for_next_upkeep(store)) {
        ucm_drafts_expire(store, ucm_now() - 2 * store->timeout_ns);
        keep_lowers_up(store);
        ucm_touches_keep_up(store);
        ucm_meters_keep_up(store);
        if (!store->cache)
            continue;
        ucm_lender(store)->maintain(store->cache);
        struct ucm_lender_state state;
        if (ucm_lender(store)->state(store->cache, &state) < 0)
            continue;
        /* A record that nobody claimed for a whole period has lost its dumper. */
        if (state.oldest_unclaimed == waiting && waiting != UINT64_MAX)
            ucm_write_down_soon(store);
        waiting = state.oldest_unclaimed;
    }
    ucm_meters_close(store);
}

static int open_device(struct ucm_store *store, const struct ucm_config *config)
{
    int rc = 0;
    if (config->device == UCM_DEVICE_CUDA)
        rc = ucm_cuda_device_open(config->device_id, &store->device);
    if (config->device == UCM_DEVICE_HOST)
        store->device = ucm_host_device();
    const struct ucm_device *copier = store->device ? store->device : ucm_host_device();
    store->read_step_bytes =
        ucm_max(copier->step_bytes, config->io_direct ? LEAST_DIRECT_STEP_BYTES : 0);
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
    ucm_private_cache_make_way(config->cache_directory);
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
    if (rc < 0 && (ucm_is_mistake(rc) || !ucm_keeps_below(store)))
        return rc;
    if (rc < 0)
        UCM_WARN("going without Cache: %s", ucm_last_error());
    for (size_t i = 0; i < store->lower_count; i++)
        store->lowers[i].notes = ucm_notes_on(store->lowers[i].tier, store->cache);
    ucm_uses_open(store);
    ucm_meters_open(store);
    return 0;
}

static int start_crews(struct ucm_store *store, const struct ucm_config *config)
{
    unsigned copiers = store->device ? config->copy_threads : 0;
    store->writer_count =
        (unsigned)ucm_min(ucm_max(config->io_threads / 2, UCM_LEAST_WRITERS), UCM_MOST_WRITERS);
    const struct {
        const char *name;
        unsigned threads;
    } plan[UCM_CREWS] = {
        [UCM_CREW_LOAD] = {"ucm-load", store->cache ? copiers : 0},
        /* Without Cache a dump is also the write. */
        [UCM_CREW_DUMP] = {"ucm-dump", store->cache || !copiers ? copiers : config->io_threads},
        [UCM_CREW_READ] = {"ucm-read", config->io_threads},
        [UCM_CREW_WRITE] = {"ucm-write", store->writer_count},
        [UCM_CREW_FLUSH] = {"ucm-flush", 1},
        [UCM_CREW_KEEP] = {"ucm-keep", 1},
    };
    for (size_t crew = 0; crew < UCM_CREWS; crew++) {
        int rc = ucm_workers_start(plan[crew].name, plan[crew].threads, &config->cores,
                                   &store->crews[crew]);
        if (rc < 0)
            return rc;
    }
    return 0;
}

void ucm_store_release(struct ucm_store *store)
{
    if (atomic_fetch_sub(&store->references, 1) != 1)
        return;
    for (size_t crew = 0; crew < UCM_CREWS; crew++)
        ucm_workers_free(store->crews[crew]);
    ucm_drafts_expire(store, INT64_MAX);
    free(store->touches);
    free(store->awaited);
    ucm_uses_close(store);
    if (store->cache)
        store->cache->ops->close(store->cache);
    for (size_t i = 0; i < store->lower_count; i++)
        ucm_lower_close(&store->lowers[i]);
    if (store->device)
        store->device->ops->close(store->device);
    ucm_scratch_destroy(&store->scratch);
    pthread_mutex_destroy(&store->drafts_lock);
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
    int rc = UCM_POINTS(out) ? ucm_config_parse(settings, count, &config)
                             : UCM_FAIL(EINVAL, "out is NULL or misaligned");
    if (rc < 0)
        return rc;
    struct ucm_store *store = UCM_SYS_POINTER(calloc, 1, sizeof *store);
    if (!store)
        return UCM_OUT_OF_MEMORY();
    atomic_init(&store->references, 1);
    store->process = getpid();
    store->timeout_ns = config.timeout_ms * UCM_MILLISECOND;
    store->upkeep.run = keep_up;
    pthread_mutex_init(&store->lock, NULL);
    pthread_mutex_init(&store->drafts_lock, NULL);
    ucm_cond_init(&store->closing_begun);
    ucm_scratch_init(&store->scratch);

    rc = open_device(store, &config);
    if (rc == 0)
        rc = open_tiers(store, &config);
    if (rc == 0)
        rc = start_crews(store, &config);
    if (rc < 0) {
        if (drain_lowers(store))
            ucm_store_release(store);
        return rc;
    }
    ucm_write_down_init(store);
    ucm_workers_post(store->crews[UCM_CREW_KEEP], UCM_LANE_NORMAL, &store->upkeep);
    atomic_store(&store->handle_kind, UCM_HANDLE_STORE);
    *out = store;
    return 0;
}

static bool drain_tasks(struct ucm_store *store, int64_t deadline)
{
    /* In this order, because each crew posts work only to those after it. */
    bool idle = true;
    for (size_t crew = 0; crew < UCM_CREW_WRITE; crew++)
        idle &= ucm_workers_drain(store->crews[crew], deadline);
    return ucm_workers_drain(store->crews[UCM_CREW_FLUSH], deadline) && idle;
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
    ucm_touches_finish(store, deadline);
    ucm_write_down_wait(store, NULL, deadline);

    pthread_mutex_lock(&store->lock);
    store->closing = true;
    pthread_cond_signal(&store->closing_begun);
    pthread_mutex_unlock(&store->lock);
    deadline = (int64_t)ucm_max((uint64_t)deadline, (uint64_t)(ucm_now() + GRACE));
    bool idle = drain_tasks(store, deadline);
    idle &= ucm_workers_drain(store->crews[UCM_CREW_KEEP], deadline);
    idle &= ucm_workers_drain(store->crews[UCM_CREW_WRITE], deadline);
    if (idle && drain_lowers(store)) {
        ucm_store_release(store);
        return;
    }
    /* The rest must stay for the threads that may yet wake up in it. */
    ucm_drafts_expire(store, INT64_MAX);
    UCM_WARN("closing without the threads that still wait for a lower tier");
}

const char *ucm_store_tier_name(const ucm_store *store, size_t index)
{
    if (!ucm_is_handle(store, UCM_HANDLE_STORE))
        return NULL;
    if (store->cache && index-- == 0)
        return ucm_tier_kind_name(UCM_TIER_CACHE);
    return index < store->lower_count ? store->lowers[index].stage.name : NULL;
}

int ucm_store_stats(ucm_store *store, struct ucm_stats *stats)
{
    int rc = ucm_store_check(store);
    if (rc < 0)
        return rc;
    if (!UCM_POINTS(stats) || stats->size < offsetof(struct ucm_stats, cache_pinned_records))
        return UCM_FAIL(EINVAL,
                        "stats is NULL or misaligned, or its size is not sizeof(struct ucm_stats)");
    struct ucm_lender_state cache = {0};
    uint64_t pinned_bytes = 0;
    int pinned = store->cache ? ucm_lender(store)->count_pinned(store->cache, &pinned_bytes) : 0;
    if (pinned < 0 || (store->cache && ucm_lender(store)->state(store->cache, &cache) < 0))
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
