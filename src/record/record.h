/* The stored form of a record; docs/internals/formats.md gives it byte by byte.
 *
 * A cell is one shard of one block. Cells are numbered and stored shard by shard, so that one layer
 * of all the record's blocks is one range of bytes. */
#ifndef UCM_RECORD_RECORD_H
#define UCM_RECORD_RECORD_H

#include "key/hasher.h"
#include "record/buffer.h"
#include "record/layout.h"

struct ucm_shape {
    const struct ucm_layout *layout;
    uint32_t blocks;
    size_t cells, header_bytes, bytes;
};

struct ucm_shape ucm_record_shape(const struct ucm_layout *layout, uint32_t blocks);

/* Where a cell starts; for the cell past the last, where the payload ends. */
size_t ucm_cell_offset(const struct ucm_shape *shape, size_t cell);

/* A cell's checksum starts from this, so that it fails in another record or position. */
uint32_t ucm_cell_seed(const ucm_id *key, size_t cell);

struct ucm_record_name {
    ucm_id last_id;
    struct ucm_part part;
    uint32_t blocks;
};
_Static_assert(sizeof(struct ucm_record_name) == 44, "stored keys depend on these bytes");

/* Gives each ref the key of its name. For UCM_MAX_SHORT_FIELDS at most. */
void ucm_record_keys(const struct ucm_record_name *names, size_t count,
                     struct ucm_record_ref *refs);

/* Writes the header, and zeroes the padding so that no other record's bytes leave in it. */
void ucm_record_seal(const struct ucm_record_buffer *buffer, const struct ucm_shape *shape,
                     const ucm_id *key, const ucm_id *name_space, uint64_t first_block,
                     const uint32_t *checksums);

/* Checks a header that came from a lower tier, and gives its cells' checksums. -EBADMSG if it is
 * damaged; -EMEDIUMTYPE if it is intact but of another shape or format. */
int ucm_record_open(const struct ucm_record_buffer *buffer, const struct ucm_shape *shape,
                    const ucm_id *key, uint32_t *checksums);

/* The same for a whole record and all its cells. One of another length counts as damaged. */
int ucm_record_verify(const struct ucm_record_buffer *buffer, const struct ucm_shape *shape,
                      const ucm_id *key);

/* Checks only the shape, which is enough for a record that never left memory. */
bool ucm_record_has_shape(const struct ucm_record_buffer *buffer, const struct ucm_shape *shape);

struct ucm_record_source {
    ucm_id key;
    uint64_t bytes;
    int64_t used_at_ns;
    /* Reads all of the range or fails. Offsets never go back. */
    int (*read)(struct ucm_record_source *source, void *to, size_t bytes, uint64_t offset);
    int (*remove)(struct ucm_record_source *source);
};

/* What a header says. All zeros unless it is intact, and of a format that we know. */
struct ucm_record_info {
    bool is_known;
    ucm_id name_space;
    uint32_t blocks;
};

/* Checks a record by its own header, with no layout: the header and the length, and with `cells`
 * every checksum. -EBADMSG if it is damaged; -EMEDIUMTYPE if a newer format wrote it. */
int ucm_record_audit(struct ucm_record_source *source, bool cells, struct ucm_record_info *info);

#endif
