#include "record/buffer.h"

#include "base/kernels.h"
#include "base/runs.h"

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
