#include "tier/valkey/nodes.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/sys.h"
#include "base/util.h"

#include <stdlib.h>

#define REFRESH_PAUSE (250 * UCM_MILLISECOND)

int ucm_valkey_client_open(const struct ucm_config *config, struct ucm_valkey_client **out)
{
    if (!UCM_HAS_HIREDIS)
        return UCM_FAIL(EINVAL, "this UCM was built without hiredis, which Valkey needs: install "
                                "libhiredis-dev, and build it again");
    struct ucm_valkey_client *client = UCM_SYS_POINTER(calloc, 1, sizeof *client);
    if (!client)
        return UCM_OUT_OF_MEMORY();
    pthread_mutex_init(&client->lock, NULL);
    int rc = ucm_valkey_address_parse(&config->valkey, &client->address);
    if (rc < 0 || (rc = ucm_valkey_tls_open(&client->address, &client->tls)) < 0) {
        ucm_valkey_client_close(client);
        return rc;
    }
    client->timeout_ns = config->timeout_ms * UCM_MILLISECOND;
    client->seed.endpoint = client->address.seed;
    for (size_t slot = 0; slot < UCM_VALKEY_SLOTS; slot++)
        atomic_init(&client->slots[slot], &client->seed);
    *out = client;
    return 0;
}

void ucm_valkey_client_close(struct ucm_valkey_client *client)
{
    for (struct ucm_valkey_node *node = &client->seed, *next; node; node = next) {
        next = node->next;
        ucm_valkey_close_idle(client, node);
        if (node != &client->seed)
            free(node);
    }
    ucm_valkey_tls_close(&client->tls);
    pthread_mutex_destroy(&client->lock);
    free(client);
}

struct ucm_valkey_node *ucm_valkey_node_at(struct ucm_valkey_client *client,
                                           const struct ucm_valkey_node *teller, const char *host,
                                           size_t host_bytes, long long port)
{
    struct ucm_valkey_endpoint at = teller->endpoint;
    if (host_bytes >= sizeof at.host || port <= 0 || port > UINT16_MAX)
        return NULL;
    at.port = (unsigned)port;
    if (host_bytes > 0)
        snprintf(at.host, sizeof at.host, "%.*s", (int)host_bytes, host);
    pthread_mutex_lock(&client->lock);
    struct ucm_valkey_node *node = &client->seed;
    while (node && (node->endpoint.port != at.port || strcmp(node->endpoint.host, at.host) != 0))
        node = node->next;
    if (!node && (node = UCM_SYS_POINTER(calloc, 1, sizeof *node))) {
        node->endpoint = at;
        node->next = client->seed.next;
        client->seed.next = node;
    }
    pthread_mutex_unlock(&client->lock);
    return node;
}

/* CRC-16/XMODEM. Our keys have no hash tag. */
unsigned ucm_valkey_slot(const char *key)
{
    unsigned crc = 0;
    for (; *key; key++) {
        unsigned top = (crc >> 8 ^ (unsigned char)*key) & 0xFF;
        top ^= top >> 4;
        crc = (crc << 8 ^ top << 12 ^ top << 5 ^ top) & 0xFFFF;
    }
    return crc % UCM_VALKEY_SLOTS;
}

static int open_connection(struct ucm_valkey_client *client, struct ucm_valkey_node *node,
                           int64_t deadline, struct ucm_valkey_connection **out)
{
    /* One node that hangs must not take all of timeout_ms, or the breaker would shut out all. */
    int64_t patience = (int64_t)ucm_max((uint64_t)client->timeout_ns / 3, UCM_SECOND);
    struct ucm_valkey_stream stream = {&node->endpoint, deadline, .patience_ns = patience};
    int rc = ucm_valkey_connect(stream, &client->address, &client->tls, out);
    if (rc < 0 || !client->is_observer)
        return rc;
    struct ucm_valkey_command no_touch = {.words = {"CLIENT", "NO-TOUCH", "ON"}};
    if ((rc = ucm_valkey_exchange(*out, &no_touch)) < 0)
        ucm_valkey_disconnect(*out);
    ucm_valkey_free_replies(&no_touch, 1);
    return rc;
}

int ucm_valkey_borrow(struct ucm_valkey_client *client, struct ucm_valkey_node *node,
                      int64_t deadline, struct ucm_valkey_connection **out)
{
    pthread_mutex_lock(&client->lock);
    struct ucm_valkey_connection *connection = node->idle;
    if (connection)
        node->idle = connection->next;
    pthread_mutex_unlock(&client->lock);
    bool was_idle = connection != NULL;
    int rc = was_idle ? 0 : open_connection(client, node, deadline, &connection);
    if (rc < 0)
        return rc;
    connection->stream.deadline = deadline;
    *out = connection;
    return was_idle;
}

void ucm_valkey_give_back(struct ucm_valkey_client *client, struct ucm_valkey_node *node,
                          struct ucm_valkey_connection *connection)
{
    if (connection->is_spent) {
        ucm_valkey_disconnect(connection);
        return;
    }
    pthread_mutex_lock(&client->lock);
    connection->next = node->idle;
    node->idle = connection;
    pthread_mutex_unlock(&client->lock);
}

void ucm_valkey_close_idle(struct ucm_valkey_client *client, struct ucm_valkey_node *node)
{
    pthread_mutex_lock(&client->lock);
    struct ucm_valkey_connection *connection = node->idle;
    node->idle = NULL;
    pthread_mutex_unlock(&client->lock);
    for (struct ucm_valkey_connection *next; connection; connection = next) {
        next = connection->next;
        ucm_valkey_disconnect(connection);
    }
}

int ucm_valkey_ask(struct ucm_valkey_client *client, struct ucm_valkey_node *node,
                   struct ucm_valkey_command *command)
{
    for (int64_t deadline = ucm_now() + client->timeout_ns;;) {
        struct ucm_valkey_connection *connection = NULL;
        int rc = ucm_valkey_borrow(client, node, deadline, &connection);
        bool was_idle = rc == 1;
        if (rc >= 0) {
            rc = ucm_valkey_exchange(connection, command);
            connection->is_spent |= rc < 0;
            ucm_valkey_give_back(client, node, connection);
        }
        if (rc == 0)
            return 0;
        atomic_store(&node->failed_at, ucm_now());
        ucm_valkey_close_idle(client, node);
        if (!was_idle || rc != -ECONNRESET)
            return rc;
    }
}

static bool is_array(const redisReply *reply, size_t least)
{
    return reply->type == REDIS_REPLY_ARRAY && reply->elements >= least;
}

/* [first slot, last slot, [host, port, ...], replicas...] */
static int assign_range(struct ucm_valkey_client *client, const struct ucm_valkey_node *teller,
                        const redisReply *range)
{
    if (is_array(range, 3) && is_array(range->element[2], 2)) {
        long long first = range->element[0]->integer, last = range->element[1]->integer;
        redisReply *const *primary = range->element[2]->element;
        struct ucm_valkey_node *node = ucm_valkey_node_at(client, teller, primary[0]->str,
                                                          primary[0]->len, primary[1]->integer);
        if (node && first >= 0 && last < UCM_VALKEY_SLOTS) {
            for (long long slot = first; slot <= last; slot++)
                atomic_store(&client->slots[slot], node);
            return 0;
        }
    }
    return UCM_FAIL(EPROTO, "Valkey lists a slot without an address: check the cluster");
}

static int read_slots(struct ucm_valkey_client *client, struct ucm_valkey_node *teller)
{
    struct ucm_valkey_command slots = {.words = {"CLUSTER", "SLOTS"}};
    int rc = ucm_valkey_ask(client, teller, &slots);
    if (rc == 0)
        rc = ucm_valkey_expect(&slots, REDIS_REPLY_ARRAY);
    for (size_t i = 0; rc == 0 && i < slots.reply->elements; i++)
        rc = assign_range(client, teller, slots.reply->element[i]);
    ucm_valkey_free_replies(&slots, 1);
    return rc;
}

static bool is_text(const redisReply *reply, const char *text)
{
    return reply->type == REDIS_REPLY_STRING && strcmp(reply->str, text) == 0;
}

static bool has_mode(const redisReply *hello, const char *mode)
{
    for (size_t i = 0; i + 1 < hello->elements; i += 2)
        if (is_text(hello->element[i], "mode"))
            return is_text(hello->element[i + 1], mode);
    return false;
}

/* No ACL can deny HELLO. */
int ucm_valkey_discover(struct ucm_valkey_client *client)
{
    struct ucm_valkey_command hello = {.words = {"HELLO", "2"}};
    int rc = ucm_valkey_ask(client, &client->seed, &hello);
    if (rc == 0)
        rc = ucm_valkey_expect(&hello, REDIS_REPLY_ARRAY);
    if (rc == 0 && has_mode(hello.reply, "sentinel"))
        rc = UCM_FAIL(EINVAL, "valkey_url names a Sentinel: give the primary's own address");
    if (rc == 0)
        atomic_store(&client->is_cluster, has_mode(hello.reply, "cluster"));
    ucm_valkey_free_replies(&hello, 1);
    return rc == 0 && atomic_load(&client->is_cluster) ? read_slots(client, &client->seed) : rc;
}

/* The seed comes into it too: its name may be all that is left once every node has moved. */
static struct ucm_valkey_node *longest_without_failure(struct ucm_valkey_client *client)
{
    struct ucm_valkey_node *best = &client->seed;
    for (size_t slot = 0; slot < UCM_VALKEY_SLOTS; slot++) {
        struct ucm_valkey_node *node = atomic_load(&client->slots[slot]);
        if (atomic_load(&node->failed_at) < atomic_load(&best->failed_at))
            best = node;
    }
    return best;
}

void ucm_valkey_refresh(struct ucm_valkey_client *client)
{
    int64_t due = atomic_load(&client->next_refresh);
    if (!atomic_load(&client->is_cluster) || ucm_now() < due ||
        !atomic_compare_exchange_strong(&client->next_refresh, &due, INT64_MAX))
        return;
    read_slots(client, longest_without_failure(client));
    atomic_store(&client->next_refresh, ucm_now() + REFRESH_PAUSE);
}
