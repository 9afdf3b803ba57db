/* A tier holds sealed records by key. It knows nothing of devices, models or checksums.
 *
 * Any thread may call. A tier either lends its own memory (`lender`), and then never blocks for
 * long, or it reads and writes, and then may hang: the store calls it only from I/O threads.
 */
#ifndef UCM_TIER_TIER_H
#define UCM_TIER_TIER_H

#include "base/config.h"
#include "device/device.h"

#include <limits.h>
#include <stdatomic.h>
#include <sys/uio.h>

/* Of every record's length, and of the offsets and memory in a read or write. */
#define UCM_IO_ALIGNMENT 4096

struct ucm_record_ref {
    ucm_id key;
    int64_t rank; /* see evict.h; a tier that lends no memory gets it with its bonus added */
    uint8_t level;
};

/* Memory that holds one record. A run never spans two allocations. */
struct ucm_lease {
    struct iovec *runs;
    size_t run_count;
    size_t bytes;
    size_t footprint;        /* what it takes of its lender's capacity */
    struct ucm_tier *lender; /* NULL for the store's own scratch memory */
    uint32_t slot;
    bool unchecked; /* the record lay in a file that no process had open */
};

struct ucm_read {
    const struct iovec *runs;
    size_t run_count;
    uint64_t offset;
    size_t step_bytes; /* the most that may land before `landed` hears: runs may repeat */
    /* Told the offset up to which bytes have arrived. An error ends the read with that error. */
    int (*landed)(struct ucm_read *read, uint64_t end);
    bool refused; /* by `landed`, so that the error is not the tier's */
};

struct ucm_tier {
    const struct ucm_tier_ops *ops;
    enum ucm_tier_kind kind;
    ucm_id identity; /* equal for tiers that hold the same records */
    bool read_only;  /* known once it is connected */
};

struct ucm_tier_ops {
    /* Reaches the medium, and gives a surer identity than the settings did. Is called until it
     * succeeds, and before any other but `close`. NULL: nothing to do. */
    int (*connect)(struct ucm_tier *tier, ucm_id *identity);
    /* Sets found[i] for the records that it holds, and skips those already set. */
    int (*lookup)(struct ucm_tier *tier, const struct ucm_record_ref *refs, size_t count,
                  bool *found);
    /* The same from memory, and so for any thread: it may miss records, and rarely claims one that
     * has gone. NULL: it remembers none. */
    void (*recall)(struct ucm_tier *tier, const struct ucm_record_ref *refs, size_t count,
                   bool *found);
    /* -ENOENT if absent; -ENODATA if the record ends before the runs do; -EBADMSG if what has
     * its place cannot be read as one. */
    int (*read)(struct ucm_tier *tier, const ucm_id *key, struct ucm_read *read);
    /* Readers see all of the record or none. One that is there is kept, unless `replace`. */
    int (*write)(struct ucm_tier *tier, const struct ucm_record_ref *ref,
                 const struct ucm_lease *record, bool replace);
    /* Raises a record to its new rank; -ENOENT if absent. NULL: nothing to do. */
    int (*touch)(struct ucm_tier *tier, const struct ucm_record_ref *ref);
    /* An absent record is no error. -EBUSY: ask again shortly. */
    int (*remove)(struct ucm_tier *tier, const ucm_id *key);
    /* About how many records of the usual size it can hold; 0 if there is no telling, or no limit.
     * Never hangs, and may be called before `connect`. NULL: it evicts nothing. */
    uint64_t (*room)(struct ucm_tier *tier);
    /* Called a few times a second, and never hangs. NULL: nothing to do. */
    void (*maintain)(struct ucm_tier *tier);
    void (*close)(struct ucm_tier *tier);
    const struct ucm_lender_ops *lender;
};

enum ucm_purpose {
    UCM_FOR_DUMP,  /* private until published, since it may stay partial for long */
    UCM_FOR_FETCH, /* announced, so that others wait instead of reading it too */
};

struct ucm_lender_state {
    uint64_t capacity_bytes, ready_bytes, used_bytes;
    uint64_t newest_write;     /* unwritten records are numbered from 1 as they are published */
    uint64_t oldest_unwritten; /* UINT64_MAX if none, as is the next */
    uint64_t oldest_unclaimed;
    uint64_t lost_writes;
};

struct ucm_lender_ops {
    /* -ENOENT if absent; -EBUSY while it is being fetched. */
    int (*acquire)(struct ucm_tier *tier, const struct ucm_record_ref *ref, struct ucm_lease *out);
    /* -EEXIST if it is there; -EBUSY if another fetches it; -EAGAIN if there will be room once
     * records are written down; -ENOSPC if not. */
    int (*reserve)(struct ucm_tier *tier, const struct ucm_record_ref *ref, size_t bytes,
                   enum ucm_purpose purpose, struct ucm_lease *out);
    /* Makes a reserved record visible. The lease lives on. -EEXIST: it came too late to count. */
    int (*publish)(struct ucm_tier *tier, const struct ucm_lease *lease, bool unwritten);
    /* A reservation that was not published is discarded. */
    void (*release)(struct ucm_tier *tier, struct ucm_lease *lease);

    /* An unwritten record cannot be evicted. Any process may claim the oldest and write it down. */
    int (*claim_unwritten)(struct ucm_tier *tier, struct ucm_record_ref *ref,
                           struct ucm_lease *out);
    void (*mark_written)(struct ucm_tier *tier, const struct ucm_lease *lease, bool lost);
    int (*mark_unwritten)(struct ucm_tier *tier, const ucm_id *key);

    void (*mark_checked)(struct ucm_tier *tier, const struct ucm_lease *lease);
    /* Words that all its users share, zero at first, for the store's own notes. */
    _Atomic uint64_t *(*notes)(struct ucm_tier *tier, uint32_t *count);
    /* The history that all its users share. It evicts by the first bonus there. */
    const struct ucm_history *(*history)(struct ucm_tier *tier);

    /* Takes back what dead processes held. Called a few times a second. */
    void (*maintain)(struct ucm_tier *tier);
    int (*state)(struct ucm_tier *tier, struct ucm_lender_state *state);
    /* The records that are lent or reserved, to any process. Walks them all. */
    int (*count_pinned)(struct ucm_tier *tier);
};

/* Stores that give the same `name` share a pool. One without a device does not grow it ahead. */
int ucm_cache_open(const struct ucm_config *config, const ucm_id *name, struct ucm_device *device,
                   struct ucm_tier **out);
int ucm_posix_open(const struct ucm_config *config, enum ucm_tier_kind kind, struct ucm_tier **out);
struct ucm_tier *ucm_empty_tier(void);

#endif
