/* What the AWS variables and files say. No message holds a value from them. */
#ifndef UCM_TIER_S3_PROFILE_H
#define UCM_TIER_S3_PROFILE_H

#include <limits.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

#define UCM_S3_KEY_BYTES 256
#define UCM_S3_TOKEN_BYTES 8192

struct ucm_s3_keys {
    char id[UCM_S3_KEY_BYTES], secret[UCM_S3_KEY_BYTES], token[UCM_S3_TOKEN_BYTES];
};

/* Text that was not given is empty. */
struct ucm_s3_profile {
    struct ucm_s3_keys keys;
    char region[64], endpoint[512], ca_bundle[PATH_MAX];
};

struct ucm_s3_keyring {
    char profile[256], credentials_file[PATH_MAX], config_file[PATH_MAX];
    bool is_from_files;
    pthread_mutex_t lock;
    struct ucm_s3_keys keys;
    int64_t read_at;
};

/* Sets what the text of a credentials or config file gives for the profile `name`. */
int ucm_s3_profile_parse(const char *text, const char *name, struct ucm_s3_profile *profile);

/* Environment variables override files. Close the keyring even if this fails. */
int ucm_s3_keyring_open(struct ucm_s3_keyring *keyring, struct ucm_s3_profile *profile);
/* Follows the files, so that keys can be rotated. */
void ucm_s3_keyring_get(struct ucm_s3_keyring *keyring, struct ucm_s3_keys *keys);
void ucm_s3_keyring_close(struct ucm_s3_keyring *keyring);

#endif
