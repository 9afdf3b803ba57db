/* Moves a record's bytes to and from its open file. */
#ifndef UCM_TIER_FILE_FILE_IO_H
#define UCM_TIER_FILE_FILE_IO_H

#include "tier/file/directory.h"

struct ucm_file_io {
    const struct ucm_directory *directory;
    atomic_bool direct;      /* until the file system refuses it */
    atomic_uint file_system; /* its magic number, once a write has asked */
};

int ucm_file_read(struct ucm_file_io *io, int fd, struct ucm_read *read);
int ucm_file_write(struct ucm_file_io *io, int fd, const struct ucm_record *record);

#endif
