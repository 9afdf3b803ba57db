#include "tier/s3/client.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/sys.h"
#include "base/util.h"
#include "tier/s3/keyring.h"

#include <stdlib.h>

#define SYSTEM_CA_DIRECTORY "/etc/ssl/certs"
/* Each session holds a descriptor for each of its lanes. */
#define MAX_SMALL_SESSIONS 64
#define MAX_LARGE_SESSIONS 2

struct pool {
    size_t lanes, unopened, idle_count;
    struct ucm_http_session *idle[MAX_SMALL_SESSIONS]; /* the last has the newest connections */
};

struct ucm_s3_client {
    struct ucm_s3_address address;
    struct ucm_s3_keyring keyring;
    struct ucm_http_options options;
    char ca_bundle[PATH_MAX];
    int64_t timeout_ns;
    pthread_mutex_t lock;
    pthread_cond_t returned;
    struct pool pools[2];
};

static int stop_at_hashed_name(int directory, const char *name, void *state)
{
    (void)directory, (void)state;
    return strspn(name, "0123456789abcdef") == 8 && strcmp(name + 8, ".0") == 0 ? -EEXIST : 0;
}

/* libcurl may parse the system's whole bundle for each connection. In a directory that is named by
 * hash, it reads only the authority that it needs. */
static void choose_ca_source(struct ucm_s3_client *client, const char *bundle)
{
    snprintf(client->ca_bundle, sizeof client->ca_bundle, "%s", bundle);
    if (*bundle)
        client->options.ca_file = client->ca_bundle;
    else if (ucm_list_directory(SYSTEM_CA_DIRECTORY, stop_at_hashed_name, NULL) == -EEXIST)
        client->options.ca_directory = SYSTEM_CA_DIRECTORY;
}

int ucm_s3_client_open(const struct ucm_config *config, struct ucm_s3_client **out)
{
    struct ucm_s3_client *client = UCM_SYS_POINTER(calloc, 1, sizeof *client);
    if (!client)
        return UCM_OUT_OF_MEMORY();
    pthread_mutex_init(&client->lock, NULL);
    ucm_cond_init(&client->returned);
    client->pools[0] = (struct pool){.lanes = UCM_S3_FEW_LANES, .unopened = MAX_SMALL_SESSIONS};
    client->pools[1] = (struct pool){.lanes = UCM_S3_MANY_LANES, .unopened = MAX_LARGE_SESSIONS};
    client->timeout_ns = (int64_t)ucm_max(config->timeout_ms / 3, 1000) * UCM_MILLISECOND;

    struct ucm_s3_profile profile;
    int rc = ucm_s3_keyring_open(&client->keyring, config->bridge_id, &profile);
    if (rc == 0)
        rc = ucm_s3_address_parse(&config->s3, &profile, &client->address);
    if (rc < 0 || (rc = ucm_http_load()) < 0) {
        ucm_s3_client_close(client);
        return rc;
    }
    choose_ca_source(client, profile.ca_bundle);
    client->options.bypasses_proxy = client->address.is_loopback;
    *out = client;
    return 0;
}

const struct ucm_s3_address *ucm_s3_client_address(const struct ucm_s3_client *client)
{
    return &client->address;
}

static int take_session(struct ucm_s3_client *client, struct pool *pool, int64_t deadline,
                        struct ucm_http_session **out)
{
    int rc = 0;
    pthread_mutex_lock(&client->lock);
    for (bool early = true; early && pool->idle_count + pool->unopened == 0;)
        early = ucm_cond_wait_until(&client->returned, &client->lock, deadline);
    if (pool->idle_count > 0)
        *out = pool->idle[--pool->idle_count];
    else if (pool->unopened == 0)
        rc = UCM_FAIL(ETIMEDOUT, "S3: all connections stayed busy for timeout_ms");
    else if ((*out = ucm_http_open(&client->options, pool->lanes)))
        pool->unopened--;
    else
        rc = UCM_OUT_OF_MEMORY();
    pthread_mutex_unlock(&client->lock);
    return rc;
}

int ucm_s3_client_run(struct ucm_s3_client *client, struct ucm_s3_request *requests, size_t count,
                      int64_t deadline)
{
    struct pool *pool = &client->pools[count > UCM_S3_FEW_LANES];
    struct ucm_s3_batch batch = {.address = &client->address,
                                 .lanes = pool->lanes,
                                 .requests = requests,
                                 .count = count,
                                 .deadline = deadline,
                                 .timeout_ns = client->timeout_ns};
    int rc = ucm_s3_keyring_get(&client->keyring, &batch.keys);
    if (rc < 0 || (rc = take_session(client, pool, deadline, &batch.session)) < 0)
        return rc;
    rc = ucm_s3_batch_run(&batch);
    pthread_mutex_lock(&client->lock);
    pool->idle[pool->idle_count++] = batch.session;
    pthread_cond_broadcast(&client->returned);
    pthread_mutex_unlock(&client->lock);
    return rc;
}

void ucm_s3_client_close(struct ucm_s3_client *client)
{
    for (struct pool *pool = client->pools; pool < client->pools + UCM_COUNT(client->pools); pool++)
        while (pool->idle_count > 0)
            ucm_http_close(pool->idle[--pool->idle_count]);
    ucm_s3_keyring_close(&client->keyring);
    pthread_cond_destroy(&client->returned);
    pthread_mutex_destroy(&client->lock);
    free(client);
}
