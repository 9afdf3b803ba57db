/* Moves a record's bytes to and from its open file on 3FS, past the kernel. */
#ifndef UCM_TIER_FILE_USRBIO_H
#define UCM_TIER_FILE_USRBIO_H

#include "tier/file/directory.h"
#include "tier/file/rings.h"

struct ucm_usrbio {
    struct ucm_hf3fs library;
    const struct ucm_directory *directory;
    int64_t timeout;                              /* for a channel, or the next completion */
    struct ucm_rings *rings[UCM_MAX_DIRECTORIES]; /* a daemon knows only its own mount's files */
};

/* Touches no file of the store. Starts from zeros, which may be closed too. */
int ucm_usrbio_open(struct ucm_usrbio *io, const struct ucm_directory *directory, int64_t timeout);
/* Once the directory is connected. May be called again. */
int ucm_usrbio_connect(struct ucm_usrbio *io);
void ucm_usrbio_close(struct ucm_usrbio *io);

int ucm_usrbio_read(struct ucm_usrbio *io, const ucm_id *key, int fd, struct ucm_read *read);
int ucm_usrbio_write(struct ucm_usrbio *io, const ucm_id *key, int fd,
                     const struct ucm_record *record);

#endif
