/* Checks a record by its own header, with no layout to compare it with. */
#ifndef UCM_RECORD_AUDIT_H
#define UCM_RECORD_AUDIT_H

#include "record/record.h"

struct ucm_source {
    ucm_id key;
    uint64_t bytes;
    int64_t used_at_ns;
    /* Reads all of the range or fails. Offsets never go back. */
    int (*read)(struct ucm_source *source, void *to, size_t bytes, uint64_t offset);
    int (*remove)(struct ucm_source *source);
};

/* Checks the header and the length, and with `cells` every checksum. -EBADMSG if it is damaged;
 * `header` is then zeros, unless that part is sound. -EMEDIUMTYPE, with zeros too, if a newer
 * format wrote it. */
int ucm_audit(struct ucm_source *source, bool cells, struct ucm_record_header *header);

/* -EBADMSG if the file ends first. */
int ucm_read_exactly(int fd, void *to, size_t bytes, uint64_t offset);

#endif
