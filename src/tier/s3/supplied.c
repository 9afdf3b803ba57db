#include "tier/s3/supplied.h"

#include "base/error.h"
#include "base/sys.h"
#include "base/util.h"
#include "python_abi.h"

#include <pthread.h>
#include <stdlib.h>

struct supply {
    char bridge_id[UCM_S3_BRIDGE_ID_BYTES];
    struct ucm_s3_profile profile;
    char failure[1024]; /* why it has no keys yet */
    struct supply *next;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct supply *supplies;

static void take_lock(void)
{
    pthread_mutex_lock(&lock);
}

static void drop_lock(void)
{
    pthread_mutex_unlock(&lock);
}

static void guard_forks(void)
{
    pthread_atfork(take_lock, drop_lock, drop_lock);
}

/* Takes the lock. Gives the link that points to the supply, or else the list's end. */
static struct supply **lock_and_find(const char *bridge_id)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, guard_forks);
    take_lock();
    struct supply **link = &supplies;
    while (*link && strcmp((*link)->bridge_id, bridge_id) != 0)
        link = &(*link)->next;
    return link;
}

int ucm_private_s3_profile_add(const char *bridge_id, const char *region, const char *endpoint,
                               const char *ca_bundle)
{
    struct supply *supply = UCM_SYS_POINTER(calloc, 1, sizeof *supply);
    if (!supply)
        return UCM_OUT_OF_MEMORY();
    int rc = ucm_s3_profile_set("region", region, &supply->profile);
    if (rc < 0 || (rc = ucm_s3_profile_set("endpoint_url", endpoint, &supply->profile)) < 0 ||
        (rc = ucm_s3_profile_set("ca_bundle", ca_bundle, &supply->profile)) < 0) {
        free(supply);
        return rc;
    }
    snprintf(supply->bridge_id, sizeof supply->bridge_id, "%s", bridge_id);
    struct supply **link = lock_and_find(bridge_id);
    supply->next = *link;
    *link = supply;
    drop_lock();
    return 0;
}

int ucm_private_s3_profile_set_keys(const char *bridge_id, const char *id, const char *secret,
                                    const char *token)
{
    struct ucm_s3_profile checked = {0};
    int rc = ucm_s3_profile_set("aws_access_key_id", id, &checked);
    if (rc < 0 || (rc = ucm_s3_profile_set("aws_secret_access_key", secret, &checked)) < 0 ||
        (rc = ucm_s3_profile_set("aws_session_token", token, &checked)) < 0)
        return rc;
    if (!ucm_s3_keys_are_whole(&checked.keys))
        return UCM_FAIL(EINVAL, "S3: aws_access_key_id or aws_secret_access_key is empty: "
                                "give both");
    struct supply *supply = *lock_and_find(bridge_id);
    if (supply)
        supply->profile.keys = checked.keys;
    drop_lock();
    return 0;
}

void ucm_private_s3_profile_fail(const char *bridge_id, const char *failure)
{
    struct supply *supply = *lock_and_find(bridge_id);
    if (supply)
        snprintf(supply->failure, sizeof supply->failure, "%s", failure);
    drop_lock();
}

void ucm_private_s3_profile_remove(const char *bridge_id)
{
    struct supply **link = lock_and_find(bridge_id), *supply = *link;
    if (supply)
        *link = supply->next;
    drop_lock();
    free(supply);
}

bool ucm_s3_supplied_profile(const char *bridge_id, struct ucm_s3_profile *profile)
{
    const struct supply *supply = *lock_and_find(bridge_id);
    if (supply)
        *profile = supply->profile;
    drop_lock();
    return supply != NULL;
}

int ucm_s3_supplied_keys(const char *bridge_id, struct ucm_s3_keys *keys)
{
    const struct supply *supply = *lock_and_find(bridge_id);
    int rc = 0;
    if (supply && ucm_s3_keys_are_whole(&supply->profile.keys))
        *keys = supply->profile.keys;
    else
        rc = UCM_FAIL(EIO, "%s", supply ? supply->failure : "S3: the store is closed");
    drop_lock();
    return rc;
}
