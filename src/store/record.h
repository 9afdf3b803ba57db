/* The stored form of a record; docs/internals/formats.md gives it byte by byte.
 *
 * A cell is one shard of one block. Cells are numbered and stored shard by shard, so that one layer
 * of all the record's blocks is one range of bytes.
 */
#ifndef UCM_STORE_RECORD_H
#define UCM_STORE_RECORD_H

#include "key/hasher.h"
#include "store/layout.h"
#include "tier/tier.h"

#define UCM_RECORD_MAGIC "UCMKVREC"
#define UCM_RECORD_FORMAT 1

/* Followed by each shard's size and each cell's sum, as uint32_t. */
struct ucm_record_header {
    char magic[8];
    uint32_t sum; /* of the rest of the header, its padding too */
    uint32_t format;
    ucm_id key;
    ucm_id name_space;
    uint32_t header_bytes;
    uint32_t blocks;
    uint32_t shards;
    uint32_t first_block; /* its place in the chain */
};
_Static_assert(sizeof(struct ucm_record_header) == 64, "layout changed: raise UCM_RECORD_FORMAT");

struct ucm_shape {
    const struct ucm_layout *layout;
    uint32_t blocks;
    size_t cells, header_bytes, bytes;
};

struct ucm_shape ucm_record_shape(const struct ucm_layout *layout, uint32_t blocks);

/* Where a cell starts; for the cell past the last, where the payload ends. */
size_t ucm_cell_offset(const struct ucm_shape *shape, size_t cell);

/* A cell's sum starts from this, so that no cell passes in another record or place. */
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
void ucm_record_seal(const struct ucm_lease *lease, const struct ucm_shape *shape,
                     const ucm_id *key, const ucm_id *name_space, uint64_t first_block,
                     const uint32_t *sums);

/* Checks a header that came from a lower tier, and gives its cells' sums. -EBADMSG if it is
 * damaged; -EMEDIUMTYPE if it is sound but of another shape or format. */
int ucm_record_open(const struct ucm_lease *lease, const struct ucm_shape *shape, const ucm_id *key,
                    uint32_t *sums);

/* The same for a whole record and all its cells. One of another length counts as damaged. */
int ucm_record_verify(const struct ucm_lease *lease, const struct ucm_shape *shape,
                      const ucm_id *key);

/* For a record that never left memory. */
bool ucm_record_has_shape(const struct ucm_lease *lease, const struct ucm_shape *shape);

#endif
