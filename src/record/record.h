/* A raw record, as Cache holds it; docs/internals/formats.md gives it byte by byte.
 *
 * A cell is one shard of one block. Cells are numbered and stored shard by shard, so that one layer
 * of all the record's blocks is one range of bytes. */
#ifndef UCM_RECORD_RECORD_H
#define UCM_RECORD_RECORD_H

#include "key/hasher.h"
#include "record/header.h"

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

/* Each format has keys of its own, as has each lossy codec and each secret, so that no reader meets
 * a record that is not for it. */
struct ucm_naming {
    uint32_t format;
    enum ucm_codec compression;
    ucm_id mask;
};

/* Gives each ref the key of its name, and spoils the names. For UCM_MAX_SHORT_FIELDS at most. */
void ucm_record_keys(struct ucm_naming naming, struct ucm_record_name *names, size_t count,
                     struct ucm_record_ref *refs);

/* Writes the header, and zeroes the padding so that no other record's bytes leave in it. */
void ucm_record_finish(const struct ucm_record_buffer *buffer, const struct ucm_header *header);
/* The same for a new record. */
int ucm_record_seal(const struct ucm_record_buffer *buffer, const struct ucm_shape *shape,
                    const struct ucm_record_label *label, const uint32_t *checksums);

/* Reads a header that came from a lower tier. -EBADMSG if it is damaged; -EMEDIUMTYPE if it is
 * intact but of another shape or format. */
int ucm_record_open(const struct ucm_record_buffer *buffer, const struct ucm_shape *shape,
                    const ucm_id *key, struct ucm_header *header);

/* The same checks for a raw record, and all its cells. One of another length counts as damaged. */
int ucm_record_verify(const struct ucm_record_buffer *buffer, const struct ucm_shape *shape,
                      const ucm_id *key);

/* Checks only the shape, which is enough for a record that never left memory. */
bool ucm_record_has_shape(const struct ucm_record_buffer *buffer, const struct ucm_shape *shape);

#endif
