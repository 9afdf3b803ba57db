/* What the processes of this host do to a directory's records, as the kernel reports it. */
#ifndef UCM_TIER_FILE_WATCH_H
#define UCM_TIER_FILE_WATCH_H

#include "tier/file/directory.h"

struct ucm_watch {
    const struct ucm_directory *directory;
    int events; /* inotify's descriptor, from the first start until the close */
    int roots[UCM_MAX_DIRECTORIES], parents[UCM_MAX_DIRECTORIES];
    atomic_bool has_logged;
};

enum ucm_change_kind {
    UCM_CHANGE_ARRIVAL,
    UCM_CHANGE_LOSS,
    UCM_CHANGE_BUCKET, /* it was made, removed, moved, given another mode, or invalidated */
};

struct ucm_change {
    enum ucm_change_kind kind;
    unsigned bucket;
    ucm_id key;
    int watch; /* that reported it */
};

void ucm_watch_init(struct ucm_watch *watch, const struct ucm_directory *directory);
void ucm_watch_close(struct ucm_watch *watch);

/* Watches the roots, for changes to buckets. May hang. */
int ucm_watch_start(struct ucm_watch *watch);
void ucm_watch_stop(struct ucm_watch *watch);

/* Returns a number above 0 that names the bucket's watch. May hang. Any thread may call. */
int ucm_watch_bucket(struct ucm_watch *watch, unsigned bucket);
/* Ignores a number that names none. */
void ucm_watch_drop(const struct ucm_watch *watch, int number);

/* On a shared mount, tells the watches of all this host's processes that a bucket has lost a record
 * to another host. May hang. */
void ucm_watch_invalidate(const struct ucm_directory *directory, unsigned bucket);

/* Passes on each change since the last call, and never waits. False if some were lost, or a root
 * has gone: the watch is then to be stopped. */
bool ucm_watch_read(const struct ucm_watch *watch,
                    void (*take)(void *state, const struct ucm_change *change), void *state);

#endif
