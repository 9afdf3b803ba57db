#include "record/buffer.h"

#include "base/kernels.h"
#include "base/runs.h"
#include "base/sys.h"

#include <stdlib.h>

#define HUGE_PAGE_BYTES (2 * UCM_MIB)

void *ucm_buffer_allocate(size_t bytes)
{
    if (bytes < 4 * HUGE_PAGE_BYTES)
        return UCM_SYS_POINTER(aligned_alloc, UCM_IO_ALIGNMENT, bytes);
    /* So much comes fresh from the kernel, and a fault for each small page halves a save's speed.
     */
    bytes = ucm_round_up(bytes, HUGE_PAGE_BYTES);
    void *memory = UCM_SYS_POINTER(aligned_alloc, HUGE_PAGE_BYTES, bytes);
    if (memory)
        UCM_SYS(madvise, memory, bytes, MADV_HUGEPAGE);
    return memory;
}

void ucm_buffer_get(const struct ucm_record_buffer *buffer, size_t offset, void *to, size_t bytes)
{
    ucm_runs_read(&(struct ucm_runs_cursor){buffer->runs, offset}, to, bytes);
}

void ucm_buffer_put(const struct ucm_record_buffer *buffer, size_t offset, const void *from,
                    size_t bytes)
{
    ucm_runs_write(&(struct ucm_runs_cursor){buffer->runs, offset}, from, bytes);
}

void ucm_buffer_zero(const struct ucm_record_buffer *buffer, size_t offset, size_t bytes)
{
    struct ucm_runs_cursor cursor = {buffer->runs, offset};
    for (struct iovec piece; bytes > 0; bytes -= piece.iov_len) {
        piece = ucm_runs_next(&cursor, bytes);
        memset(piece.iov_base, 0, piece.iov_len);
    }
}

uint32_t ucm_buffer_checksum(const struct ucm_record_buffer *buffer, size_t offset, size_t bytes,
                             uint32_t crc)
{
    struct ucm_runs_cursor cursor = {buffer->runs, offset};
    for (struct iovec piece; bytes > 0; bytes -= piece.iov_len) {
        piece = ucm_runs_next(&cursor, bytes);
        crc = ucm_crc32c(crc, piece.iov_base, piece.iov_len);
    }
    return crc;
}
