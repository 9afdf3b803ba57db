/* The store: batches of blocks move between an engine's memory and a pipeline of tiers.
 *
 * Any thread may call. A handle does not survive fork(): the child opens its own.
 */
#ifndef UCM_STORE_H
#define UCM_STORE_H

#include "ucm/base.h"

typedef struct ucm_store ucm_store;
typedef struct ucm_layout ucm_layout;
typedef struct ucm_task ucm_task;

/* ---- Stores ---- */

/* docs/reference/settings.md lists the keys. One that names directories is given once for each. */
struct ucm_setting {
    const char *key;
    const char *value;
};

/* Fails for a mistake in the settings. After a fault, such as a mount that hangs or no shared
 * memory, it goes on without that tier: ucm_store_tier_name says whether there is a Cache. */
UCM_API int ucm_store_open(const struct ucm_setting *settings, size_t count, ucm_store **out);

/* Finishes the dumps and writes them down, for `timeout_ms` at most, and cancels other tasks.
 * The store's tasks must still be freed, before or after. */
UCM_API void ucm_store_close(ucm_store *store);

/* Such as "Cache" or "Posix", until the store is closed; NULL past the last tier. */
UCM_API const char *ucm_store_tier_name(const ucm_store *store, size_t index);

struct ucm_stats {
    size_t size;
    uint64_t damaged_records;      /* that this handle read, found wrong and dropped */
    uint64_t dropped_records;      /* that this handle could not write to the last tier */
    uint64_t cache_capacity_bytes; /* room for records, once the pool has grown */
    uint64_t cache_ready_bytes;    /* of those, mapped and pinned for this process so far */
    uint64_t cache_used_bytes;
    uint64_t cache_pinned_records; /* that any process holds now: in a task, a pin or a write */
    uint64_t cache_pinned_bytes;
};

UCM_API int ucm_store_stats(ucm_store *store, struct ucm_stats *stats);

/* ---- Layouts ---- */

/* The share of a block that one rank holds. All zeros will do for a store with one writer. */
struct ucm_part {
    uint32_t group;
    uint32_t first_layer, layers;
    uint32_t first_head, heads, total_heads;
};

#define UCM_MAX_PARTS 1024
#define UCM_MAX_RECORD_BLOCKS 256
#define UCM_MAX_SHARDS 4096
#define UCM_MAX_SEGMENTS 65536
#define UCM_MAX_RECORD_BYTES (UINT64_C(1) << 31)
#define UCM_MAX_BATCH_BLOCKS (1 << 22)

enum ucm_element { UCM_ELEMENT_UNKNOWN, UCM_ELEMENT_BF16, UCM_ELEMENT_FP16, UCM_ELEMENT_OTHER };

/* What one block's shard holds, for compression: `heads` equal matrices, one after another. Any
 * field may be 0. A wrong shape costs only bytes, unless `compression` is lossy. */
struct ucm_shard_shape {
    uint16_t element;
    uint16_t heads;
    uint16_t channels;     /* in a row, which is best one token's */
    uint16_t key_channels; /* how many of those, from the first on, are a token's keys */
};

/* A block is a list of shards, and a shard a list of segments: runs of the engine's memory. */
struct ucm_layout_spec {
    size_t size;
    /* A lookup hits only where every part is stored, and a removal takes them all. The other
     * tasks need exactly one. */
    const struct ucm_part *parts;
    uint32_t part_count;
    uint32_t record_blocks;         /* blocks in a full record */
    uint32_t shard_count;           /* 0 makes a layout for lookups and removals alone */
    const uint32_t *shard_segments; /* for each shard, its number of segments; may be 0 */
    const uint64_t *segment_bytes;  /* for each segment of each shard, its length */
    /* Not 0 if each segment is its part's heads in order, in equal runs. Lookups, loads, prefetches
     * and removals then also reach records whose writers split `total_heads` evenly another way. */
    uint32_t heads_are_runs;
    const struct ucm_shard_shape *shard_shapes; /* for each shard; may be NULL */
};

/* Copies the spec. A layout serves any number of stores, and may be freed while tasks use it. */
UCM_API int ucm_layout_create(const struct ucm_layout_spec *spec, ucm_layout **out);
UCM_API void ucm_layout_free(ucm_layout *layout);

/* ---- Tasks ---- */

/* For a dump that another host waits for. It needs all shards, and ends only once its records are
 * in the last tier. They go there before the other lower tiers, whether or not those or Cache have
 * them, and wait neither for loads nor for room in Cache. A write that fails is tried again until
 * the task's deadline, unless it was denied. No tier declines them. With no tier below Cache, it is
 * otherwise an ordinary dump. */
#define UCM_HAND_OFF 1

/* A run of a chain's blocks, head first. The chain is cut into records at each multiple of
 * `record_blocks`, and the batch's last block ends a record too. So load, pin or remove up to where
 * a dump ended or a lookup's hit did. Only a dump must also start where a record starts. */
struct ucm_batch {
    size_t size;
    const ucm_layout *layout;
    const ucm_id *ids;
    size_t count;
    uint64_t position; /* of ids[0] in its chain, in blocks */
    /* When the chain was used, by CLOCK_REALTIME; 0 is now, as is a time over 10 s ahead. Give
     * every batch of a request the same time, so that its tail is evicted before its head. A load
     * or dump with 0 takes the time of the recent lookup that it seems to follow. */
    uint64_t used_at_ns;

    /* The rest is for loads and dumps. */
    uint32_t first_shard;
    uint32_t shard_count;      /* 0: all from first_shard on */
    const uint64_t *addresses; /* for each block, for each segment of those shards */
    size_t address_count;
    uint64_t stream;   /* CUDA: the copy follows all that is on this stream now, */
    uint64_t event;    /* or, if not 0, this event; and what earlier tasks follow */
    ucm_id name_space; /* dumps: noted in each record, to tell one model's records from another's */
    uint64_t flags;
    ucm_id
        tenant; /* noted in the same way, to count, cap and erase one's records; zeros for none */
};

/* Each starts a task and returns at once; the batch and its arrays are copied. On an error nothing
 * was started. The memory behind `addresses` is the store's until the task ends, and is never
 * touched afterwards, however it ended. A task ends by itself after `timeout_ms`. */

/* Finds which blocks are stored, and marks them as used. */
UCM_API int ucm_lookup(ucm_store *store, const struct ucm_batch *batch, ucm_task **task);
/* The same, but every block after the first miss is a miss. */
UCM_API int ucm_lookup_prefix(ucm_store *store, const struct ucm_batch *batch, ucm_task **task);
/* The memory of a block that fails holds no meaning, but no byte that failed its checksum. */
UCM_API int ucm_load(ucm_store *store, const struct ucm_batch *batch, ucm_task **task);
/* Ends when the source is free. A record appears once this handle has dumped all its shards, in
 * any order; one that gets no shard for twice `timeout_ms` is forgotten. A stored record is kept.
 * A tier may decline a record, for better ones or for its write budget, and the dump succeeds. */
UCM_API int ucm_dump(ucm_store *store, const struct ucm_batch *batch, ucm_task **task);
/* Brings blocks into Cache, unless it is full of better ones. `task` may be NULL. */
UCM_API int ucm_prefetch(ucm_store *store, const struct ucm_batch *batch, ucm_task **task);
/* Brings blocks into Cache and keeps them there until the task is freed. The pins of all its
 * handles, in any process, take half of Cache at most. */
UCM_API int ucm_pin(ucm_store *store, const struct ucm_batch *batch, ucm_task **task);
/* Removes blocks from every tier, and this handle's partial records of them. */
UCM_API int ucm_remove(ucm_store *store, const struct ucm_batch *batch, ucm_task **task);
/* Ends when all earlier dumps are in the last tier, or declined. Fails with -EIO if the pool lost a
 * write since this handle's previous flush. */
UCM_API int ucm_flush(ucm_store *store, ucm_task **task);

/* -EINPROGRESS until the task ends. Then 0, or the error of the first block that failed; a miss
 * does not fail a lookup. Never blocks. */
UCM_API int ucm_task_poll(ucm_task *task);
/* As ucm_task_poll, after waiting up to timeout_us for the end; negative waits until the end. */
UCM_API int ucm_task_wait(ucm_task *task, int64_t timeout_us);
/* Starts nothing more. The task ends when the copies under way have drained. */
UCM_API void ucm_task_cancel(ucm_task *task);
/* After the end, gives each of the batch's `count` blocks the index of the tier that had or took
 * it, or a negative errno: -ENOENT absent, -EBADMSG damaged, -EMEDIUMTYPE stored with other shard
 * sizes, -ENOSPC no room, -ETIMEDOUT late or its tier out of service, -ECANCELED, or what the
 * system reported. */
UCM_API int ucm_task_results(ucm_task *task, int32_t *results, size_t count);
/* Cancels the task if it runs, waits for its end, and lets go of its pins. */
UCM_API void ucm_task_free(ucm_task *task);

#endif
