/* What a directory holds, by a scan that also removes orphaned files. On a shared mount
 * each call is a round trip, so many threads list and remove at once. */
#ifndef UCM_TIER_FILE_DIR_SCAN_H
#define UCM_TIER_FILE_DIR_SCAN_H

#include "base/thread_pool.h"
#include "tier/evict/evict.h"
#include "tier/file/directory.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/stat.h>

#define UCM_MAX_CANDIDATES 262144 /* 13 MiB; a larger excess takes more scans */

struct ucm_candidate {
    ucm_id key;
    uint64_t bytes;
};

struct ucm_dir_scan {
    /* Gets each record, and the bucket that it is in, on any thread. May be NULL. */
    int (*visit)(void *visitor, int bucket, const struct ucm_candidate *file, int64_t order);
    void *visitor;

    _Atomic uint64_t total_bytes;
    uint32_t count; /* of the lowest-ranked records, which are the candidates for eviction */

    const struct ucm_directory *directory;
    bool (*should_continue)(void *state);
    void *state;
    struct ucm_thread_pool *threads;
    unsigned width;
    pthread_mutex_t lock; /* for the heap */
    atomic_int failure;
    int64_t now;   /* when it began, by the server's clock */
    int64_t began; /* the same by ucm_now */
    bool exists[UCM_FAN_OUT];
    _Atomic uint32_t files[UCM_FAN_OUT];
    uint32_t heap_size;
    struct ucm_heap heap; /* the highest-ranked candidate is on top */
    uint32_t items[UCM_MAX_CANDIDATES];
    struct ucm_heap_node nodes[UCM_MAX_CANDIDATES];
    struct ucm_candidate candidates[UCM_MAX_CANDIDATES];
};

/* The rank that a record's file holds. Like `now`, it is by the server's clock. */
int64_t ucm_file_rank(const struct stat *file, int64_t now);
/* What it is evicted by: its rank, unless that was given before the clock stepped back. Those come
 * before all others, in their own order. */
int64_t ucm_file_order(const struct stat *file, int64_t now);

/* NULL without memory. Its pages are touched only as it fills. Any of its threads may call
 * `should_continue`. */
struct ucm_dir_scan *ucm_dir_scan_open(const struct ucm_directory *directory,
                                       bool (*should_continue)(void *state), void *state);
void ucm_dir_scan_close(struct ucm_dir_scan *scan);

/* Fails rather than count too little. -ECANCELED once `should_continue` says no. */
int ucm_dir_scan_run(struct ucm_dir_scan *scan);

/* Of the candidate that is the nth lowest. */
static inline int64_t ucm_dir_scan_order(const struct ucm_dir_scan *scan, uint32_t nth)
{
    return -scan->nodes[scan->items[nth]].order;
}

static inline uint64_t ucm_dir_scan_bytes(const struct ucm_dir_scan *scan, uint32_t nth)
{
    return scan->candidates[scan->items[nth]].bytes;
}

/* Removes `count` candidates from the nth on, and returns the bytes that this freed. On a shared
 * mount, one that another host has used since it was ranked stays. */
uint64_t ucm_dir_scan_evict(struct ucm_dir_scan *scan, uint32_t nth, uint32_t count);
/* The same for any one record that was visited, from any thread. */
uint64_t ucm_dir_scan_remove(struct ucm_dir_scan *scan, const struct ucm_candidate *victim,
                             int64_t order);

#endif
