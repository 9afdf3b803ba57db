/* An array of iovecs (runs) as one stream of bytes. The caller must not go past its end. */
#ifndef UCM_BASE_RUNS_H
#define UCM_BASE_RUNS_H

#include "base/util.h"

#include <sys/uio.h>

/* The offset may lie past the run, in one that follows. */
struct ucm_runs_cursor {
    const struct iovec *run;
    size_t offset;
};

static inline uint64_t ucm_runs_bytes(const struct iovec *runs, size_t count)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < count; i++)
        bytes += runs[i].iov_len;
    return bytes;
}

static inline struct iovec ucm_runs_next(struct ucm_runs_cursor *cursor, size_t most)
{
    while (cursor->offset >= cursor->run->iov_len)
        cursor->offset -= cursor->run++->iov_len;
    struct iovec piece = {(char *)cursor->run->iov_base + cursor->offset,
                          ucm_min(most, cursor->run->iov_len - cursor->offset)};
    cursor->offset += piece.iov_len;
    return piece;
}

static inline void ucm_runs_read(struct ucm_runs_cursor *cursor, char *out, size_t bytes)
{
    for (struct iovec piece; bytes > 0; out += piece.iov_len, bytes -= piece.iov_len) {
        piece = ucm_runs_next(cursor, bytes);
        memcpy(out, piece.iov_base, piece.iov_len);
    }
}

/* The next bytes where they lie, or else copied into `spare`. */
static inline const void *ucm_runs_view(struct ucm_runs_cursor *cursor, size_t bytes, void *spare)
{
    struct iovec piece = ucm_runs_next(cursor, bytes);
    if (piece.iov_len == bytes)
        return piece.iov_base;
    cursor->offset -= piece.iov_len;
    ucm_runs_read(cursor, spare, bytes);
    return spare;
}

static inline void ucm_runs_write(struct ucm_runs_cursor *cursor, const char *data, size_t bytes)
{
    for (struct iovec piece; bytes > 0; data += piece.iov_len, bytes -= piece.iov_len) {
        piece = ucm_runs_next(cursor, bytes);
        memcpy(piece.iov_base, data, piece.iov_len);
    }
}

#endif
