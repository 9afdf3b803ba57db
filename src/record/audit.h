/* Checks a record by its own header, with no layout. */
#ifndef UCM_RECORD_AUDIT_H
#define UCM_RECORD_AUDIT_H

#include "record/header.h"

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
    uint32_t format, blocks;
    struct ucm_record_label label;
};

/* Checks the header and the length, and with `cells` every checksum. -EBADMSG if it is damaged;
 * -EMEDIUMTYPE if a newer format wrote it; -ENOKEY if its cells need a secret that is not there. */
int ucm_record_audit(struct ucm_record_source *source, bool cells,
                     const struct ucm_keyring *keyring, struct ucm_record_info *info);
/* For a source that is a file. -EBADMSG if the file ends first. */
int ucm_read_exactly(int fd, void *to, size_t bytes, uint64_t offset);

#endif
