#include "record/audit.h"

#include "base/kernels.h"
#include "base/sys.h"
#include "base/util.h"

#include <stdlib.h>
#include <unistd.h>

#define WINDOW_BYTES (256 * UCM_KIB) /* checksummed while it is in the CPU's cache */

int ucm_read_exactly(int fd, void *to, size_t bytes, uint64_t offset)
{
    for (size_t done = 0; done < bytes;) {
        int got = UCM_SYS(pread, fd, (char *)to + done, bytes - done, (off_t)(offset + done));
        if (got > 0)
            done += (size_t)got;
        else if (got != -EINTR)
            return got == 0 ? -EBADMSG : got;
    }
    return 0;
}

static bool is_plausible(const struct ucm_record_header *header, const struct ucm_source *source)
{
    uint64_t entries = (uint64_t)header->shards * ((uint64_t)header->blocks + 1);
    return memcmp(header->magic, UCM_RECORD_MAGIC, sizeof header->magic) == 0 &&
           header->format == UCM_RECORD_FORMAT && ucm_id_equal(&header->key, &source->key) &&
           header->blocks <= UCM_MAX_RECORD_BLOCKS && header->shards <= UCM_MAX_SHARDS &&
           header->header_bytes ==
               ucm_round_up(sizeof *header + entries * sizeof(uint32_t), UCM_IO_ALIGNMENT);
}

static uint64_t length_of(const struct ucm_record_header *header, const uint32_t *sizes)
{
    uint64_t block_bytes = 0;
    for (uint32_t shard = 0; shard < header->shards; shard++)
        block_bytes += sizes[shard];
    return ucm_round_up(header->header_bytes + header->blocks * block_bytes, UCM_IO_ALIGNMENT);
}

static int check_cells(struct ucm_source *source, const struct ucm_record_header *header,
                       const uint32_t *sizes)
{
    uint8_t *window = UCM_SYS_POINTER(malloc, WINDOW_BYTES);
    int rc = window ? 0 : -ENOMEM;
    const uint32_t *checksums = sizes + header->shards;
    uint64_t offset = header->header_bytes;
    size_t filled = 0, taken = 0;
    for (size_t cell = 0; cell < (size_t)header->shards * header->blocks && rc == 0; cell++) {
        uint32_t checksum = ucm_cell_seed(&source->key, cell);
        for (size_t left = sizes[cell / header->blocks]; left > 0;) {
            if (taken == filled) {
                taken = 0;
                filled = ucm_min(WINDOW_BYTES, source->bytes - offset);
                if ((rc = source->read(source, window, filled, offset)) < 0)
                    break;
                offset += filled;
            }
            size_t piece = ucm_min(left, filled - taken);
            checksum = ucm_crc32c(checksum, window + taken, piece);
            taken += piece;
            left -= piece;
        }
        if (rc == 0 && checksum != checksums[cell])
            rc = -EBADMSG;
    }
    free(window);
    return rc;
}

static int check(struct ucm_source *source, struct ucm_record_header found, bool cells,
                 struct ucm_record_header *header)
{
    if (!is_plausible(&found, source) || found.header_bytes > source->bytes)
        return -EBADMSG;

    size_t table_bytes = found.header_bytes - sizeof found;
    uint32_t *table = UCM_SYS_POINTER(malloc, table_bytes);
    int rc = table ? source->read(source, table, table_bytes, sizeof found) : -ENOMEM;
    size_t first = offsetof(struct ucm_record_header, format);
    uint32_t checksum = ucm_crc32c(0, (const char *)&found + first, sizeof found - first);
    if (rc == 0 && ucm_crc32c(checksum, table, table_bytes) != found.checksum)
        rc = -EBADMSG;
    if (rc == 0) {
        *header = found;
        if (length_of(&found, table) != source->bytes)
            rc = -EBADMSG;
        else if (cells)
            rc = check_cells(source, &found, table);
    }
    free(table);
    return rc;
}

static bool claims_a_newer_format(const struct ucm_record_header *header)
{
    return memcmp(header->magic, UCM_RECORD_MAGIC, sizeof header->magic) == 0 &&
           header->format > UCM_RECORD_FORMAT && header->format <= UINT8_MAX;
}

int ucm_audit(struct ucm_source *source, bool cells, struct ucm_record_header *header)
{
    *header = (struct ucm_record_header){0};
    struct ucm_record_header found = {0}, as_ours = {0};
    int rc =
        source->bytes < sizeof found ? -EBADMSG : source->read(source, &found, sizeof found, 0);
    if (rc < 0)
        return rc;
    if (!claims_a_newer_format(&found))
        return check(source, found, cells, header);
    /* If its checksum is that of this format, then it is the number that is damaged. */
    found.format = UCM_RECORD_FORMAT;
    rc = check(source, found, false, &as_ours);
    if (as_ours.format == UCM_RECORD_FORMAT)
        return -EBADMSG;
    return rc == -EBADMSG ? -EMEDIUMTYPE : rc;
}
