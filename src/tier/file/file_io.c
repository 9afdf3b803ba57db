#include "tier/file/file_io.h"

#include "base/log.h"
#include "base/runs.h"
#include "base/sys.h"
#include "base/util.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/statfs.h>

#define MAX_VECTORS 256
#define WRITE_STEP (8 * UCM_MIB)

static void give_up_direct(struct ucm_file_io *io, int fd)
{
    UCM_SYS(fcntl, fd, F_SETFL, 0);
    if (atomic_exchange(&io->direct, false))
        UCM_WARN("%s refuses direct I/O: going through the page cache instead",
                 io->directory->roots[0]);
}

/* Set after the open, because a refused open with O_CREAT still leaves a file behind. */
static bool go_direct(struct ucm_file_io *io, int fd)
{
    if (!atomic_load(&io->direct))
        return false;
    bool direct = UCM_SYS(fcntl, fd, F_SETFL, O_DIRECT) == 0;
    if (!direct)
        give_up_direct(io, fd);
    return direct;
}

static int next_vectors(struct ucm_runs_cursor cursor, size_t bytes, struct iovec *vectors)
{
    int count = 0;
    for (; bytes > 0 && count < MAX_VECTORS; bytes -= vectors[count++].iov_len)
        vectors[count] = ucm_runs_next(&cursor, bytes);
    return count;
}

/* Reads, or writes if `read` is NULL, the first `left` bytes of the runs. */
static int transfer(struct ucm_file_io *io, int fd, const struct iovec *runs, size_t left,
                    struct ucm_read *read)
{
    bool direct = go_direct(io, fd);
    size_t step = read ? read->step_bytes : WRITE_STEP;
    off_t offset = read ? (off_t)read->offset : 0;
    for (struct ucm_runs_cursor cursor = {runs, 0}; left > 0;) {
        struct iovec vectors[MAX_VECTORS];
        int count = next_vectors(cursor, ucm_min(step, left), vectors);
        int moved = read ? UCM_SYS(preadv, fd, vectors, count, offset)
                         : UCM_SYS(pwritev, fd, vectors, count, offset);
        if (direct && (moved == -EINVAL || moved == -EFAULT)) {
            give_up_direct(io, fd);
            direct = false;
        } else if (moved > 0) {
            for (size_t rest = (size_t)moved; rest > 0;)
                rest -= ucm_runs_next(&cursor, rest).iov_len;
            left -= (size_t)moved;
            offset += moved;
            int rc = read ? read->landed(read, (uint64_t)offset) : 0;
            if (rc < 0)
                return rc;
            if (direct && offset % UCM_IO_ALIGNMENT != 0) /* cut short: not a refusal */
                direct = UCM_SYS(fcntl, fd, F_SETFL, 0) < 0;
        } else if (moved != -EINTR) {
            return moved == 0 ? -ENODATA : moved;
        }
    }
    return 0;
}

int ucm_file_read(struct ucm_file_io *io, int fd, struct ucm_read *read)
{
    (void)UCM_SYS_CODE(posix_fadvise, fd, 0, 0, POSIX_FADV_SEQUENTIAL);
    return transfer(io, fd, read->runs, ucm_runs_bytes(read->runs, read->run_count), read);
}

/* Asked once, since on a mount it is a round trip. */
static bool is_ext4(struct ucm_file_io *io, int fd)
{
    struct statfs system = {0};
    if (atomic_load(&io->file_system) == 0 && UCM_SYS(fstatfs, fd, &system) == 0)
        atomic_store(&io->file_system, (unsigned)system.f_type);
    return atomic_load(&io->file_system) == EXT4_SUPER_MAGIC;
}

int ucm_file_write(struct ucm_file_io *io, int fd, const struct ucm_record *record)
{
    /* Or it books each block on its own, which takes a fifth of the write's time. */
    if (is_ext4(io, fd))
        UCM_SYS(fallocate, fd, 0, 0, (off_t)record->bytes);
    return transfer(io, fd, record->runs, record->bytes, NULL);
}
