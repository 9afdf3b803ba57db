/* A store's keys: from the variables, else from the Python package, else from the files. */
#ifndef UCM_TIER_S3_KEYRING_H
#define UCM_TIER_S3_KEYRING_H

#include "tier/s3/profile.h"

#include <pthread.h>
#include <stdint.h>

enum ucm_s3_key_source { UCM_S3_FROM_VARIABLES, UCM_S3_FROM_PYTHON, UCM_S3_FROM_FILES };

struct ucm_s3_keyring {
    enum ucm_s3_key_source source;
    char bridge_id[UCM_S3_BRIDGE_ID_BYTES];
    struct ucm_s3_files files;
    pthread_mutex_t lock;
    struct ucm_s3_keys keys;
    int64_t read_at;
};

/* Close the keyring even if this fails. */
int ucm_s3_keyring_open(struct ucm_s3_keyring *keyring, const char *bridge_id,
                        struct ucm_s3_profile *profile);
/* Follows their source, so that keys can be rotated. */
int ucm_s3_keyring_get(struct ucm_s3_keyring *keyring, struct ucm_s3_keys *keys);
void ucm_s3_keyring_close(struct ucm_s3_keyring *keyring);

#endif
