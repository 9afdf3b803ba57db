/* Small objects beside the records, which are read and written whole. */
#ifndef UCM_TIER_S3_NOTES_H
#define UCM_TIER_S3_NOTES_H

#include "tier/s3/client.h"

/* Returns its length: 0 if it is absent. */
int ucm_s3_get_note(struct ucm_s3_client *client, const char *name, char *content, size_t room,
                    int64_t deadline);
int ucm_s3_put_note(struct ucm_s3_client *client, const char *name, const char *content,
                    size_t bytes, int64_t deadline);

#endif
