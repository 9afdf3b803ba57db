/* For authors of tiers. A tier holds sealed records by key, and knows nothing of devices, models or
 * checksums: the store checks all that comes back.
 *
 * The tier Foo in `store_pipeline` is the library libucm_tier_foo.so, which defines ucm_tier_open
 * and need not link to libucmkv. examples/tier/flat.c is a whole one.
 *
 * Many threads call at once, and other processes and hosts share the medium. A call returns 0 or a
 * negative errno. It may block unless it says otherwise; while one has done so for `timeout_ms`,
 * the store makes no more. No call is made in a child of fork().
 */
#ifndef UCM_TIER_H
#define UCM_TIER_H

#include "ucm/store.h"

#include <stdbool.h>
#include <sys/uio.h>

/* Of every record's length, and of the offsets, lengths and memory in a read or write. */
#define UCM_IO_ALIGNMENT 4096
#define UCM_MAX_LOOKUP_RECORDS 1024

struct ucm_record_ref {
    ucm_id key;
    int64_t rank;   /* the lowest is to be evicted first; near its last use, in ns since 1970 */
    uint8_t level;  /* the store's */
    uint32_t owner; /* the same */
};

struct ucm_record {
    const struct iovec *runs;
    size_t run_count;
    size_t bytes;
};

/* Fill the runs in order, with the record's bytes from `offset` on. */
struct ucm_read {
    const struct iovec *runs;
    size_t run_count;
    uint64_t offset;
    size_t step_bytes; /* the most that may land before `landed` hears: runs may repeat */
    /* Tell it the offset in the record up to which all bytes have arrived, on the thread that
     * called `read`. Those bytes must not change again. End the read with any error of its. */
    int (*landed)(struct ucm_read *read, uint64_t end);
    bool refused; /* by `landed`, so that the error is not the tier's */
};

/* The first member of a tier's own state. */
struct ucm_tier {
    const struct ucm_tier_ops *ops;
    /* Equal for tiers that hold the same records: only stores that agree on it share Cache. Zeros
     * stand for a digest of the tier's name and settings. */
    ucm_id identity;
    bool read_only; /* known once it is connected */
};

struct ucm_tier_ops {
    size_t size;
    /* For a remote tier, how many records it can look up in about one round trip; else 0. */
    uint32_t lookup_width;
    /* Gets reads whose runs never repeat and whose `step_bytes` covers them all, so that they can
     * be filled in any order. Each then takes memory for its whole record. */
    bool reads_in_any_order;

    /* Reaches the medium, and may give a surer identity. Is called until it succeeds, and before
     * any other but `room` and `close`. Explain a failure. At start, -EINVAL, -ENOENT and -EACCES
     * count as mistakes in the settings and stop it. NULL: nothing to do. */
    int (*connect)(struct ucm_tier *tier, ucm_id *identity);
    /* Sets found[i] for the records that it holds, and skips those already set. */
    int (*lookup)(struct ucm_tier *tier, const struct ucm_record_ref *refs, size_t count,
                  bool *found);
    /* The same from memory, and never blocks: it may miss records, and rarely claims one that has
     * gone. NULL: it remembers none. */
    void (*recall)(struct ucm_tier *tier, const struct ucm_record_ref *refs, size_t count,
                   bool *found);
    /* -ENOENT if absent; -ENODATA if the record ends before the runs do; -EBADMSG if what has
     * its place cannot be read as one. Nothing may land once it has returned. */
    int (*read)(struct ucm_tier *tier, const ucm_id *key, struct ucm_read *read);
    /* Readers see all of the record or none. One that is there is kept, unless `replace`. */
    int (*write)(struct ucm_tier *tier, const struct ucm_record_ref *ref,
                 const struct ucm_record *record, bool replace);
    /* Raises a record to its new rank; -ENOENT if absent. NULL: nothing to do. */
    int (*touch)(struct ucm_tier *tier, const struct ucm_record_ref *ref);
    /* An absent record is no error. */
    int (*remove)(struct ucm_tier *tier, const ucm_id *key);
    /* About how many records of the usual size it can hold; 0 if there is no telling, or no limit.
     * Never blocks. NULL: it does not evict by rank. */
    uint64_t (*room)(struct ucm_tier *tier);
    /* Called a few times a second, and never blocks. NULL: nothing to do. */
    void (*maintain)(struct ucm_tier *tier);
    /* No other call is running. */
    void (*close)(struct ucm_tier *tier);
};

/* Valid only during ucm_tier_open, except for `explain`. */
struct ucm_tier_setup {
    size_t size;
    /* Those whose keys start with its name, as foo_path does. Refuse any that you do not know. */
    const struct ucm_setting *settings;
    size_t setting_count;
    uint32_t timeout_ms;
    bool share_with_group; /* or else keep records private to the user: KV reveals prompts */
    /* Names the cause and the fix, for the failure that this thread is about to return. */
    void (*explain)(const char *format, ...) __attribute__((format(printf, 1, 2)));
};

/* A tier's library defines this. It must not wait for the medium: `connect` does. */
UCM_API int ucm_tier_open(const struct ucm_tier_setup *setup, struct ucm_tier **out);

#endif
