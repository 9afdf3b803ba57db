/* The state behind a ucm_store handle. */
#ifndef UCM_STORE_STORE_H
#define UCM_STORE_STORE_H

#include "base/metrics.h"
#include "base/thread_pool.h"
#include "store/lower.h"
#include "store/scratch.h"
#include "store/write_throttle.h"
#include "tier/evict/history.h"

#include <stdatomic.h>
#include <sys/types.h>

#define UCM_MIN_WRITERS 4
#define UCM_MAX_WRITERS 64
#define UCM_PARTIAL_BUCKETS 4096

/* Each kind of work has its own threads, so that none can queue behind another that hangs. */
enum ucm_threads {
    UCM_THREADS_FENCE, /* sleeps until the engine's earlier work is done */
    UCM_THREADS_LOAD,  /* Cache to the engine */
    UCM_THREADS_DUMP,  /* the engine to Cache */
    UCM_THREADS_READ,  /* lookups, reads and removals in lower tiers */
    UCM_THREADS_WRITE, /* Cache to lower tiers */
    UCM_THREADS_FLUSH,
    UCM_THREADS_MAINTAIN,
    UCM_THREAD_POOLS,
};

struct ucm_writer {
    struct ucm_job job;
    struct ucm_store *store;
    atomic_bool posted;
};

struct ucm_writeback {
    struct ucm_writer writers[UCM_MAX_WRITERS];
    unsigned writer_count;
    _Atomic uint64_t lost_writes_seen;
};

struct ucm_partial_records {
    pthread_mutex_t lock;
    struct ucm_partial_record *buckets[UCM_PARTIAL_BUCKETS];
};

struct ucm_transfer_metrics {
    struct ucm_metric *blocks, *duration, *speed;
};

struct ucm_store_metrics {
    struct ucm_transfer_metrics loads, dumps;
    struct ucm_metric *loaded_bytes[UCM_MAX_TIERS], *cached_bytes;
    bool is_counted_as_down[UCM_MAX_TIERS];
    atomic_bool has_looked_up;
};

struct ucm_store {
    atomic_uint handle_kind;
    atomic_uint references; /* the handle's and each task's */
    void (*destroy)(struct ucm_store *store);
    pid_t process;
    int64_t timeout_ns;
    size_t read_step_bytes, decode_step_bytes;
    enum ucm_codec compression;
    struct ucm_keyring keyring;
    int64_t max_age_ns;        /* 0: no limit */
    struct ucm_device *device; /* NULL: lookups and removals alone */
    struct ucm_tier *cache;    /* NULL if the pipeline has none */
    struct ucm_lower lowers[UCM_MAX_TIERS];
    size_t lower_count;
    struct ucm_history history; /* Cache's, or else this handle's own */
    _Atomic int64_t next_rank;  /* after the last dump that was joined to a request */
    struct ucm_thread_pool *thread_pools[UCM_THREAD_POOLS];
    struct ucm_scratch scratch;
    struct ucm_write_throttle write_throttle;
    struct ucm_store_metrics metrics;

    pthread_mutex_t lock;
    pthread_cond_t closing_begun;
    bool closing;
    struct ucm_task *running;                   /* tasks that still have jobs, newest first */
    struct ucm_touch_batch *touches, *deferred; /* that have yet to be posted */
    struct ucm_job maintenance;

    struct ucm_partial_records partials;
    struct ucm_writeback writeback;
    _Atomic uint64_t touches_queued;
    _Atomic uint64_t damaged_records, dropped_records;
};

void ucm_store_release(struct ucm_store *store);
/* -EINVAL for what is not an open store, or one that came through fork(). */
int ucm_store_check(const struct ucm_store *store);
int ucm_store_check_process(const struct ucm_store *store);
void ucm_store_return_buffer(struct ucm_store *store, struct ucm_record_buffer *buffer);
/* Wakes the writers for the pool's dirty records. */
void ucm_store_wake_writers(struct ucm_store *store);
/* Queues a record that Cache may have, for the lower tiers that lack it. */
void ucm_store_mark_dirty(struct ucm_store *store, const ucm_id *key);

static inline void ucm_store_post(struct ucm_store *store, enum ucm_threads to, struct ucm_job *job)
{
    ucm_thread_pool_post(store->thread_pools[to], UCM_PRIORITY_NORMAL, job);
}

static inline bool ucm_has_lower_storage(const struct ucm_store *store)
{
    return store->lower_count > 0 && store->lowers->stage.kind != UCM_TIER_EMPTY;
}

/* A lower tier's index in the whole pipeline. */
static inline int ucm_tier_index(const struct ucm_store *store, size_t lower)
{
    return (int)lower + (store->cache != NULL);
}

static inline size_t ucm_tier_count(const struct ucm_store *store)
{
    return (size_t)ucm_tier_index(store, store->lower_count);
}

static inline const char *ucm_tier_name_at(const struct ucm_store *store, size_t index)
{
    size_t first_lower = (size_t)ucm_tier_index(store, 0);
    return index < first_lower ? "Cache" : store->lowers[index - first_lower].stage.name;
}

static inline struct ucm_tier *ucm_tier_at(const struct ucm_store *store, size_t index)
{
    size_t first_lower = (size_t)ucm_tier_index(store, 0);
    return index < first_lower ? store->cache : store->lowers[index - first_lower].tier;
}

#endif
