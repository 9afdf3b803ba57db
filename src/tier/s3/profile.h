/* What the AWS variables and files say. No message holds a value from them. */
#ifndef UCM_TIER_S3_PROFILE_H
#define UCM_TIER_S3_PROFILE_H

#include <limits.h>
#include <stdbool.h>

#define UCM_S3_KEY_BYTES 256
#define UCM_S3_TOKEN_BYTES 8192
#define UCM_S3_BRIDGE_ID_BYTES 64

struct ucm_s3_keys {
    char id[UCM_S3_KEY_BYTES], secret[UCM_S3_KEY_BYTES], token[UCM_S3_TOKEN_BYTES];
};

/* Text that was not given is empty. */
struct ucm_s3_profile {
    struct ucm_s3_keys keys;
    char region[64], endpoint[512], ca_bundle[PATH_MAX];
};

struct ucm_s3_files {
    char profile[256], credentials[PATH_MAX], config[PATH_MAX];
};

static inline bool ucm_s3_keys_are_whole(const struct ucm_s3_keys *keys)
{
    return *keys->id && *keys->secret;
}

/* `key` is spelt as in the files. */
int ucm_s3_profile_set(const char *key, const char *value, struct ucm_s3_profile *profile);
/* Sets what the text of a credentials or config file gives for the profile `name`. */
int ucm_s3_profile_parse(const char *text, const char *name, struct ucm_s3_profile *profile);

void ucm_s3_files_find(struct ucm_s3_files *files);
int ucm_s3_files_read(const struct ucm_s3_files *files, struct ucm_s3_profile *profile);

bool ucm_s3_variables_have_keys(void);
/* Overrides what the profile has. */
int ucm_s3_variables_read(struct ucm_s3_profile *profile);

#endif
