/* The clock that all hosts of a directory share: the one that stamps its files. */
#ifndef UCM_TIER_FILE_SERVER_CLOCK_H
#define UCM_TIER_FILE_SERVER_CLOCK_H

#include "tier/file/directory.h"

/* Starts as zeros. */
struct ucm_server_clock {
    _Atomic int64_t offset, read_at;
};

/* In ns since 1970. On a shared mount this asks the server, and needs the right to write. */
int ucm_server_time(const struct ucm_directory *directory, int64_t *now);

/* What to add to a time of this host to get the server's. Asks about once a minute. */
int64_t ucm_server_clock_offset(struct ucm_server_clock *clock,
                                const struct ucm_directory *directory);

#endif
