#include "record/buffer.h"

#include "base/kernels.h"
#include "base/util.h"

struct iovec ucm_buffer_span(struct ucm_buffer_cursor *cursor, size_t offset, size_t bytes)
{
    while (offset - cursor->run_offset >= cursor->run->iov_len)
        cursor->run_offset += cursor->run++->iov_len;
    size_t within = offset - cursor->run_offset;
    return (struct iovec){(char *)cursor->run->iov_base + within,
                          ucm_min(bytes, cursor->run->iov_len - within)};
}

void ucm_buffer_get(const struct ucm_record_buffer *buffer, size_t offset, void *to, size_t bytes)
{
    struct ucm_buffer_cursor cursor = {.run = buffer->runs};
    for (size_t done = 0; done < bytes;) {
        struct iovec span = ucm_buffer_span(&cursor, offset + done, bytes - done);
        memcpy((char *)to + done, span.iov_base, span.iov_len);
        done += span.iov_len;
    }
}

void ucm_buffer_put(const struct ucm_record_buffer *buffer, size_t offset, const void *from,
                    size_t bytes)
{
    struct ucm_buffer_cursor cursor = {.run = buffer->runs};
    for (size_t done = 0; done < bytes;) {
        struct iovec span = ucm_buffer_span(&cursor, offset + done, bytes - done);
        memcpy(span.iov_base, (const char *)from + done, span.iov_len);
        done += span.iov_len;
    }
}

void ucm_buffer_zero(const struct ucm_record_buffer *buffer, size_t offset, size_t bytes)
{
    struct ucm_buffer_cursor cursor = {.run = buffer->runs};
    for (size_t done = 0; done < bytes;) {
        struct iovec span = ucm_buffer_span(&cursor, offset + done, bytes - done);
        memset(span.iov_base, 0, span.iov_len);
        done += span.iov_len;
    }
}

uint32_t ucm_buffer_checksum(const struct ucm_record_buffer *buffer, size_t offset, size_t bytes,
                             uint32_t crc)
{
    struct ucm_buffer_cursor cursor = {.run = buffer->runs};
    for (size_t done = 0; done < bytes;) {
        struct iovec span = ucm_buffer_span(&cursor, offset + done, bytes - done);
        crc = ucm_crc32c(crc, span.iov_base, span.iov_len);
        done += span.iov_len;
    }
    return crc;
}
