#include "record/header.h"

#include "base/kernels.h"
#include "base/sys.h"
#include "base/util.h"

#include <stdlib.h>

#define MAGIC "UCMKVREC"

struct start {
    char magic[8];
    uint32_t checksum; /* of the rest of the header, its padding too */
    uint32_t format;
    ucm_id key, name_space;
    uint32_t header_bytes, blocks, shards, first_block;
};
_Static_assert(sizeof(struct start) == UCM_HEADER_START_BYTES, "every format starts alike");

/* Follows it from format 2 on. */
struct extension {
    ucm_id tenant;
    int64_t created_at_ns;
    uint8_t compression;
    uint8_t cipher; /* 0 for none, 1 for AES-256-GCM */
    struct ucm_secret_id secret;
    ucm_id salt;
    uint8_t tag[UCM_TAG_BYTES];
};
_Static_assert(sizeof(struct extension) == 64, "layout changed: raise UCM_RECORD_FORMAT");

static size_t shards_at(uint32_t format)
{
    return sizeof(struct start) + (format > 1 ? sizeof(struct extension) : 0);
}

/* Format 1 has only a shard's first field. */
static size_t shard_entry_bytes(uint32_t format)
{
    return format > 1 ? sizeof(struct ucm_stored_shard) : sizeof(uint32_t);
}

static size_t checksums_at(uint32_t format, uint64_t shards)
{
    return shards_at(format) + shards * shard_entry_bytes(format);
}

size_t ucm_header_bytes(uint32_t format, uint64_t blocks, uint64_t shards)
{
    return ucm_round_up(checksums_at(format, shards) + shards * blocks * sizeof(uint32_t),
                        UCM_IO_ALIGNMENT);
}

static bool is_sound(const struct start *start, uint32_t format)
{
    return start->blocks > 0 && start->blocks <= UCM_MAX_RECORD_BLOCKS &&
           start->shards <= UCM_MAX_SHARDS &&
           start->header_bytes == ucm_header_bytes(format, start->blocks, start->shards);
}

size_t ucm_header_claimed_bytes(const void *bytes)
{
    struct start start;
    memcpy(&start, bytes, sizeof start);
    for (uint32_t format = 1; format <= UCM_RECORD_FORMAT; format++)
        if (is_sound(&start, format))
            return start.header_bytes;
    return sizeof start;
}

static uint32_t checksum_as(const struct ucm_record_buffer *buffer, size_t bytes, uint32_t format)
{
    size_t rest = offsetof(struct start, key);
    return ucm_buffer_checksum(buffer, rest, bytes - rest, ucm_crc32c(0, &format, sizeof format));
}

static int check_as(const struct ucm_record_buffer *buffer, size_t bytes, const struct start *start,
                    uint32_t format)
{
    if (!is_sound(start, format))
        return -EBADMSG;
    if (start->header_bytes > bytes)
        return -EMSGSIZE;
    return checksum_as(buffer, start->header_bytes, format) == start->checksum ? 0 : -EBADMSG;
}

static int check_start(const struct ucm_record_buffer *buffer, size_t bytes,
                       const struct start *start, const ucm_id *key)
{
    if (memcmp(start->magic, MAGIC, sizeof start->magic) != 0 || start->format == 0 ||
        start->format > UINT8_MAX)
        return -EBADMSG;
    if (start->format <= UCM_RECORD_FORMAT)
        return ucm_id_equal(&start->key, key) ? check_as(buffer, bytes, start, start->format)
                                              : -EBADMSG;
    /* It claims a newer format. If its checksum is that of one of ours, the number is damaged. */
    for (uint32_t format = 1; format <= UCM_RECORD_FORMAT; format++)
        if (check_as(buffer, bytes, start, format) == 0)
            return -EBADMSG;
    return -EMEDIUMTYPE;
}

static int allocate(struct ucm_header *header, uint32_t format, uint32_t blocks, uint32_t shards)
{
    *header = (struct ucm_header){.format = format,
                                  .blocks = blocks,
                                  .shard_count = shards,
                                  .bytes = ucm_header_bytes(format, blocks, shards)};
    header->shards = UCM_SYS_POINTER(calloc, (size_t)shards + 1,
                                     sizeof *header->shards + blocks * sizeof(uint32_t));
    if (!header->shards)
        return -ENOMEM;
    header->checksums = (uint32_t *)(header->shards + shards);
    return 0;
}

void ucm_header_free(struct ucm_header *header)
{
    free(header->shards);
    header->shards = NULL;
}

static bool are_shards_sound(const struct ucm_header *header)
{
    uint64_t total = 0;
    for (uint32_t i = 0; i < header->shard_count; i++) {
        const struct ucm_stored_shard *shard = &header->shards[i];
        uint64_t raw = (uint64_t)shard->cell_bytes * header->blocks;
        total += raw;
        if (!ucm_codec_fits(shard->codec, ucm_stored_shape(shard), shard->cell_bytes) ||
            (ucm_codec_is_lossy(shard->codec) && !ucm_codec_is_lossy(header->label.compression)) ||
            (shard->codec == UCM_CODEC_RAW ? shard->stored_bytes != raw
                                           : shard->stored_bytes > raw))
            return false;
    }
    return total <= UCM_MAX_RECORD_BYTES && header->label.compression < UCM_CODECS;
}

int ucm_header_read(const struct ucm_record_buffer *buffer, size_t bytes, const ucm_id *key,
                    struct ucm_header *header)
{
    struct start start;
    ucm_buffer_get(buffer, 0, &start, sizeof start);
    *header = (struct ucm_header){0};
    int rc = check_start(buffer, bytes, &start, key);
    if (rc < 0 || (rc = allocate(header, start.format, start.blocks, start.shards)) < 0)
        return rc;
    struct extension extension = {0};
    ucm_buffer_get(buffer, sizeof start, &extension, shards_at(start.format) - sizeof start);
    header->label = (struct ucm_record_label){.key = start.key,
                                              .name_space = start.name_space,
                                              .first_block = start.first_block,
                                              .compression = extension.compression,
                                              .secret = extension.secret,
                                              .tenant = extension.tenant,
                                              .created_at_ns = extension.created_at_ns};
    header->is_encrypted = extension.cipher != 0;
    header->salt = extension.salt;
    memcpy(header->tag, extension.tag, sizeof header->tag);
    size_t entry = shard_entry_bytes(start.format);
    for (uint32_t i = 0; i < start.shards; i++)
        ucm_buffer_get(buffer, shards_at(start.format) + i * entry, &header->shards[i], entry);
    ucm_buffer_get(buffer, checksums_at(start.format, start.shards), header->checksums,
                   (size_t)start.shards * start.blocks * sizeof(uint32_t));
    if (start.format == 1)
        ucm_header_make_raw(header);

    rc = extension.cipher > 1 ? -EMEDIUMTYPE : are_shards_sound(header) ? 0 : -EBADMSG;
    if (rc < 0)
        ucm_header_free(header);
    return rc;
}

int ucm_header_make(const struct ucm_layout *layout, uint32_t blocks, struct ucm_header *header)
{
    int rc = allocate(header, UCM_RECORD_FORMAT, blocks, layout->shard_count);
    for (uint32_t i = 0; i < layout->shard_count && rc == 0; i++) {
        struct ucm_shard_shape shape = layout->shapes[i];
        uint32_t bytes = (uint32_t)ucm_shard_bytes(layout, i);
        header->shards[i] = (struct ucm_stored_shard){
            bytes,       bytes * blocks, UCM_CODEC_RAW,     (uint8_t)shape.element,
            shape.heads, shape.channels, shape.key_channels};
    }
    return rc;
}

void ucm_header_write(const struct ucm_header *header, const struct ucm_record_buffer *buffer)
{
    const struct ucm_record_label *label = &header->label;
    struct start start = {.magic = MAGIC,
                          .format = UCM_RECORD_FORMAT,
                          .key = label->key,
                          .name_space = label->name_space,
                          .header_bytes = (uint32_t)header->bytes,
                          .blocks = header->blocks,
                          .shards = header->shard_count,
                          .first_block = label->first_block};
    struct extension extension = {.tenant = label->tenant,
                                  .created_at_ns = label->created_at_ns,
                                  .compression = (uint8_t)label->compression,
                                  .cipher = header->is_encrypted,
                                  .secret = label->secret,
                                  .salt = header->salt};
    memcpy(extension.tag, header->tag, sizeof extension.tag);
    ucm_buffer_zero(buffer, 0, header->bytes);
    ucm_buffer_put(buffer, 0, &start, sizeof start);
    ucm_buffer_put(buffer, sizeof start, &extension, sizeof extension);
    ucm_buffer_put(buffer, shards_at(start.format), header->shards,
                   start.shards * sizeof *header->shards);
    ucm_buffer_put(buffer, checksums_at(start.format, start.shards), header->checksums,
                   (size_t)start.shards * start.blocks * sizeof(uint32_t));
    start.checksum = checksum_as(buffer, header->bytes, start.format);
    ucm_buffer_put(buffer, 0, &start, sizeof start);
}

bool ucm_header_has_layout(const struct ucm_record_buffer *buffer, const struct ucm_layout *layout,
                           uint32_t blocks)
{
    struct start start;
    ucm_buffer_get(buffer, 0, &start, sizeof start);
    if (start.format != layout->format || start.blocks != blocks ||
        start.shards != layout->shard_count)
        return false;
    for (uint32_t shard = 0; shard < start.shards; shard++) {
        uint32_t bytes;
        ucm_buffer_get(buffer, shards_at(start.format) + shard * shard_entry_bytes(start.format),
                       &bytes, sizeof bytes);
        if (bytes != ucm_shard_bytes(layout, shard))
            return false;
    }
    return true;
}

int64_t ucm_header_created_at(const void *page)
{
    struct {
        struct start start;
        struct extension extension;
    } both;
    memcpy(&both, page, sizeof both);
    return both.start.format > 1 ? both.extension.created_at_ns : 0;
}

bool ucm_header_is_raw(const struct ucm_header *header)
{
    for (uint32_t i = 0; i < header->shard_count; i++)
        if (header->shards[i].codec != UCM_CODEC_RAW)
            return false;
    return !header->is_encrypted;
}

void ucm_header_make_raw(struct ucm_header *header)
{
    header->is_encrypted = false;
    header->salt = (ucm_id){{0}};
    memset(header->tag, 0, sizeof header->tag);
    for (uint32_t i = 0; i < header->shard_count; i++) {
        header->shards[i].codec = UCM_CODEC_RAW;
        header->shards[i].stored_bytes = header->shards[i].cell_bytes * header->blocks;
    }
}

uint64_t ucm_stored_offset(const struct ucm_header *header, uint32_t shard)
{
    uint64_t offset = header->bytes;
    for (uint32_t i = 0; i < shard; i++)
        offset += header->shards[i].stored_bytes;
    return offset;
}
