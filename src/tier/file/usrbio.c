/* The daemon reaches only its own buffers, so bytes pass through one, in pieces. Several are in
 * flight and end in any order, but they are passed on in order. */
#include "tier/file/usrbio.h"

#include "base/clock.h"
#include "base/runs.h"
#include "base/sys.h"

#include <fcntl.h>

/* The library's deadlines are by the wall clock, which may be set while we wait. */
#define WAITING_STEP (50 * UCM_MILLISECOND)
#define REGISTRATION_ATTEMPTS 32

struct piece {
    char *memory;
    uint64_t offset;
    size_t bytes, done;
    int failure; /* told in its turn: what came before the end of a file still counts */
};

struct transfer {
    const struct ucm_hf3fs *library;
    int64_t timeout;
    int fd;
    struct ucm_read *read; /* NULL for a write */
    struct ucm_runs_cursor cursor;
    uint64_t next, end; /* of the bytes that have yet to be asked for */

    struct ucm_hf3fs_channel *channel;
    const struct ucm_hf3fs_ring *ring;
    struct piece pieces[UCM_RING_DEPTH];
    size_t started, finished, in_flight;
    int failure;
};

static void fail(struct transfer *transfer, int rc)
{
    if (transfer->failure == 0 && rc < 0)
        transfer->failure = rc;
}

static void request_rest(struct transfer *transfer, const struct piece *piece)
{
    int rc = transfer->library->prep_io(transfer->ring, &transfer->channel->buffer,
                                        transfer->read != NULL, piece->memory + piece->done,
                                        transfer->fd, piece->offset + piece->done,
                                        piece->bytes - piece->done, piece);
    transfer->in_flight += rc >= 0;
    fail(transfer, rc < 0 ? rc : transfer->library->submit_ios(transfer->ring));
}

static void start_piece(struct transfer *transfer)
{
    size_t slot = transfer->started++ % UCM_RING_DEPTH;
    /* No piece straddles two chunks, which other servers may hold. */
    size_t room = UCM_RING_PIECE_BYTES - transfer->next % UCM_RING_PIECE_BYTES;
    struct piece *piece = &transfer->pieces[slot];
    *piece = (struct piece){.memory = transfer->channel->buffer.base + slot * UCM_RING_PIECE_BYTES,
                            .offset = transfer->next,
                            .bytes = ucm_min(room, transfer->end - transfer->next)};
    transfer->next += piece->bytes;
    if (!transfer->read)
        ucm_runs_read(&transfer->cursor, piece->memory, piece->bytes);
    request_rest(transfer, piece);
}

static void finish_piece(struct transfer *transfer, const struct piece *piece)
{
    struct ucm_read *read = transfer->read;
    transfer->finished++;
    for (size_t at = 0, step; read && at < piece->done && transfer->failure == 0; at += step) {
        step = ucm_min(read->step_bytes, piece->done - at);
        ucm_runs_write(&transfer->cursor, piece->memory + at, step);
        fail(transfer, read->landed(read, piece->offset + at + step));
    }
    fail(transfer, piece->failure);
}

static void take_completion(struct transfer *transfer,
                            const struct ucm_hf3fs_completion *completion)
{
    struct piece *piece = (struct piece *)completion->tag;
    transfer->in_flight--;
    if (completion->result <= 0) {
        int ended = transfer->read ? -ENODATA : -EIO;
        piece->failure = completion->result < 0 ? (int)completion->result : ended;
        return;
    }
    piece->done += (size_t)completion->result;
    if (piece->done < piece->bytes && transfer->failure == 0)
        request_rest(transfer, piece);
}

/* False if none comes. */
static bool await_completions(struct transfer *transfer)
{
    struct ucm_hf3fs_completion completions[UCM_RING_DEPTH];
    int count = 0;
    for (int64_t deadline = ucm_now() + transfer->timeout; count == 0 && ucm_now() < deadline;) {
        struct timespec until = ucm_timespec(ucm_wall_time() + WAITING_STEP);
        count =
            transfer->library->wait_for_ios(transfer->ring, completions, UCM_RING_DEPTH, 1, &until);
    }
    fail(transfer, count == 0 ? -ETIMEDOUT : count);
    for (int i = 0; i < count; i++)
        take_completion(transfer, &completions[i]);
    return count > 0;
}

static void move_pieces(struct transfer *transfer)
{
    while (transfer->failure == 0) {
        size_t open = transfer->started - transfer->finished;
        const struct piece *oldest = &transfer->pieces[transfer->finished % UCM_RING_DEPTH];
        if (open < UCM_RING_DEPTH && transfer->next < transfer->end)
            start_piece(transfer);
        else if (open > 0 && (oldest->done == oldest->bytes || oldest->failure < 0))
            finish_piece(transfer, oldest);
        else if (open == 0 || !await_completions(transfer))
            return;
    }
    while (transfer->in_flight > 0 && await_completions(transfer))
        continue;
}

/* While the daemon is dead the library cannot deregister, so a number stays taken after its close.
 * It then refuses a file that has that number, or whose duplicate would. */
static void free_numbers(const struct ucm_hf3fs *library, int fd)
{
    library->dereg_fd(fd);
    int duplicate = UCM_SYS(fcntl, fd, F_DUPFD_CLOEXEC, 0);
    if (duplicate >= 0) {
        library->dereg_fd(duplicate);
        ucm_close(duplicate);
    }
}

static int register_file(const struct ucm_hf3fs *library, int fd)
{
    int error = library->reg_fd(fd, 0);
    for (int attempt = 1; error == EINVAL && attempt < REGISTRATION_ATTEMPTS; attempt++) {
        free_numbers(library, fd);
        error = library->reg_fd(fd, 0);
    }
    return error > 0 ? -error : 0;
}

static int run(struct ucm_usrbio *io, const ucm_id *key, struct transfer *transfer)
{
    transfer->library = &io->library;
    transfer->timeout = io->timeout;
    struct ucm_rings *rings = io->rings[ucm_bucket_of(key) % io->directory->root_count];
    int rc = ucm_rings_borrow(rings, ucm_now() + io->timeout, &transfer->channel);
    if (rc < 0)
        return rc;
    transfer->ring = transfer->read ? &transfer->channel->reads : &transfer->channel->writes;
    rc = register_file(&io->library, transfer->fd);
    if (rc == 0) {
        move_pieces(transfer);
        io->library.dereg_fd(transfer->fd);
    }
    ucm_rings_return(rings, transfer->channel, transfer->in_flight > 0);
    return rc < 0 ? rc : transfer->failure;
}

int ucm_usrbio_read(struct ucm_usrbio *io, const ucm_id *key, int fd, struct ucm_read *read)
{
    struct transfer transfer = {.fd = fd,
                                .read = read,
                                .cursor.run = read->runs,
                                .next = read->offset,
                                .end = read->offset + ucm_runs_bytes(read->runs, read->run_count)};
    return run(io, key, &transfer);
}

int ucm_usrbio_write(struct ucm_usrbio *io, const ucm_id *key, int fd,
                     const struct ucm_record *record)
{
    return run(io, key,
               &(struct transfer){.fd = fd, .cursor.run = record->runs, .end = record->bytes});
}

int ucm_usrbio_open(struct ucm_usrbio *io, const struct ucm_directory *directory, int64_t timeout)
{
    io->directory = directory;
    io->timeout = timeout;
    return ucm_hf3fs_open(&io->library);
}

int ucm_usrbio_connect(struct ucm_usrbio *io)
{
    int rc = 0;
    for (size_t i = 0; i < io->directory->root_count && rc == 0; i++)
        if (!io->rings[i])
            rc = ucm_rings_open(&io->library, io->directory->roots[i], &io->rings[i]);
    return rc;
}

void ucm_usrbio_close(struct ucm_usrbio *io)
{
    for (size_t i = 0; i < UCM_COUNT(io->rings); i++)
        ucm_rings_close(io->rings[i]);
}
