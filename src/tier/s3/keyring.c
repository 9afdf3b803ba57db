#include "tier/s3/keyring.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/sys.h"
#include "base/util.h"
#include "tier/s3/supplied.h"

#define READING_PERIOD UCM_SECOND

static int read_without_python(struct ucm_s3_keyring *keyring, struct ucm_s3_profile *profile)
{
    bool is_from_files = !ucm_s3_variables_have_keys();
    keyring->source = is_from_files ? UCM_S3_FROM_FILES : UCM_S3_FROM_VARIABLES;
    ucm_s3_files_find(&keyring->files);

    /* In a container, HOME is often another user's. */
    int rc = ucm_s3_files_read(&keyring->files, profile);
    if (rc < 0 && (is_from_files || !ucm_is_denial(rc)))
        return rc;
    if ((rc = ucm_s3_variables_read(profile)) < 0)
        return rc;
    keyring->keys = profile->keys;
    keyring->read_at = ucm_now();
    if (ucm_s3_keys_are_whole(&profile->keys))
        return 0;
    if (!is_from_files)
        return UCM_FAIL(EINVAL, "S3: only one of AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY is "
                                "set: set both");
    return UCM_FAIL(EINVAL,
                    "S3 has no credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
                    "give both in the profile [%s] of %s. Only UCM's Python package takes roles, "
                    "and only if botocore can parse the AWS files",
                    keyring->files.profile, keyring->files.credentials);
}

int ucm_s3_keyring_open(struct ucm_s3_keyring *keyring, const char *bridge_id,
                        struct ucm_s3_profile *profile)
{
    pthread_mutex_init(&keyring->lock, NULL);
    if (!ucm_s3_supplied_profile(bridge_id, profile))
        return read_without_python(keyring, profile);
    keyring->source = UCM_S3_FROM_PYTHON;
    snprintf(keyring->bridge_id, sizeof keyring->bridge_id, "%s", bridge_id);
    return ucm_s3_variables_read(profile);
}

int ucm_s3_keyring_get(struct ucm_s3_keyring *keyring, struct ucm_s3_keys *keys)
{
    if (keyring->source == UCM_S3_FROM_PYTHON)
        return ucm_s3_supplied_keys(keyring->bridge_id, keys);
    pthread_mutex_lock(&keyring->lock);
    bool is_due =
        keyring->source == UCM_S3_FROM_FILES && ucm_now() - keyring->read_at > READING_PERIOD;
    if (is_due)
        keyring->read_at = ucm_now();
    *keys = keyring->keys;
    pthread_mutex_unlock(&keyring->lock);

    /* A file that is being rewritten may lack them for a moment. */
    struct ucm_s3_profile profile;
    if (!is_due || ucm_s3_files_read(&keyring->files, &profile) < 0 ||
        !ucm_s3_keys_are_whole(&profile.keys))
        return 0;
    pthread_mutex_lock(&keyring->lock);
    *keys = keyring->keys = profile.keys;
    pthread_mutex_unlock(&keyring->lock);
    return 0;
}

void ucm_s3_keyring_close(struct ucm_s3_keyring *keyring)
{
    pthread_mutex_destroy(&keyring->lock);
}
