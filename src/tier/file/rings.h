/* The rings and buffers through which one 3FS mount's daemon is asked for I/O. They are costly to
 * make, and may serve only one thread at a time, so threads borrow them. */
#ifndef UCM_TIER_FILE_RINGS_H
#define UCM_TIER_FILE_RINGS_H

#include "base/util.h"
#include "tier/file/hf3fs.h"

#define UCM_RING_DEPTH 8
#define UCM_RING_PIECE_BYTES (512 * UCM_KIB) /* 3FS's usual chunk */

struct ucm_hf3fs_channel {
    struct ucm_hf3fs_buffer buffer; /* of UCM_RING_DEPTH pieces */
    struct ucm_hf3fs_ring reads, writes;
    struct ucm_hf3fs_channel *next;
    unsigned generation;
};

struct ucm_rings;

/* Finds the mount of a directory, and tries it. */
int ucm_rings_open(const struct ucm_hf3fs *library, const char *directory, struct ucm_rings **out);
void ucm_rings_close(struct ucm_rings *rings);

/* -ETIMEDOUT if all are still lent at the deadline. */
int ucm_rings_borrow(struct ucm_rings *rings, int64_t deadline, struct ucm_hf3fs_channel **out);
/* One with I/O in flight is never lent again. Nor are the others, since a daemon that has been
 * restarted knows none of them. */
void ucm_rings_return(struct ucm_rings *rings, struct ucm_hf3fs_channel *channel,
                      bool has_io_in_flight);

#endif
