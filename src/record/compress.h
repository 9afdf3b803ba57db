#ifndef UCM_RECORD_COMPRESS_H
#define UCM_RECORD_COMPRESS_H

#include "record/buffer.h"

/* Compresses a sealed record as its header asks, into memory that the caller frees. That is NULL if
 * the record is to be stored as it is. -EBADMSG if it is found to be damaged. */
int ucm_record_compress(const struct ucm_record_buffer *raw, const ucm_id *key, struct iovec *out);

#endif
