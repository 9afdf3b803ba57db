#include "tier/valkey/batch.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/sys.h"

#include <stdlib.h>
#include <string.h>

#define MAX_ROUNDS 8

/* One node's share of a round. */
struct lane {
    struct ucm_valkey_node *node;
    struct ucm_valkey_connection *connection;
    bool was_idle;
    int rc;
};

struct route {
    struct ucm_valkey_node *node; /* NULL once the command is done */
    struct lane *lane;
    bool is_asking; /* the key's slot is on its way to that node */
};

struct batch {
    struct ucm_valkey_client *client;
    struct ucm_valkey_command *commands;
    struct route *routes;
    struct lane *lanes;
    size_t count, pending, lane_count;
    int64_t deadline;
    bool is_map_stale;
    int rc;
};

static struct lane *lane_to(struct batch *batch, struct ucm_valkey_node *node)
{
    for (size_t i = 0; i < batch->lane_count; i++)
        if (batch->lanes[i].node == node)
            return &batch->lanes[i];
    struct lane *lane = &batch->lanes[batch->lane_count++];
    *lane = (struct lane){.node = node};
    int rc = ucm_valkey_borrow(batch->client, node, batch->deadline, &lane->connection);
    lane->was_idle = rc == 1;
    lane->rc = rc < 0 ? rc : 0;
    return lane;
}

static void send_command(struct batch *batch, struct route *route,
                         const struct ucm_valkey_command *command)
{
    static const struct ucm_valkey_command asking = {.words = {"ASKING"}};
    struct lane *lane = route->lane = lane_to(batch, route->node);
    if (lane->rc == 0 && route->is_asking)
        lane->rc = ucm_valkey_send(lane->connection, &asking);
    if (lane->rc == 0)
        lane->rc = ucm_valkey_send(lane->connection, command);
}

/* "MOVED 3999 host:6379", or the same with ASK. */
static bool redirect(struct batch *batch, struct route *route,
                     const struct ucm_valkey_command *command)
{
    bool has_moved = ucm_valkey_is_error(command, "MOVED ");
    if (!has_moved && !ucm_valkey_is_error(command, "ASK "))
        return false;
    const char *host = strrchr(command->reply->str, ' ') + 1, *colon = strrchr(host, ':');
    struct ucm_valkey_node *node =
        colon ? ucm_valkey_node_at(batch->client, route->node, host, (size_t)(colon - host),
                                   strtoll(colon + 1, NULL, 10))
              : NULL;
    if (!node)
        return false;
    *route = (struct route){.node = node, .is_asking = !has_moved};
    if (has_moved)
        atomic_store(&batch->client->slots[ucm_valkey_slot(command->words[1])], node);
    batch->is_map_stale |= has_moved;
    return true;
}

static int receive_reply(const struct route *route, struct ucm_valkey_command *command)
{
    struct ucm_valkey_command asking = {0};
    int rc = route->is_asking ? ucm_valkey_receive(route->lane->connection, &asking) : 0;
    ucm_valkey_free_replies(&asking, 1);
    return rc < 0 ? rc : ucm_valkey_receive(route->lane->connection, command);
}

static void settle(struct batch *batch, struct route *route, struct ucm_valkey_command *command)
{
    struct lane *lane = route->lane;
    int rc = lane->rc < 0 ? lane->rc : receive_reply(route, command);
    bool is_outcome = command->download && (command->download->refused || rc == -ENOENT);
    if (!is_outcome)
        lane->rc = rc;
    /* A restart or the server's idle timeout has closed the connection. */
    if (rc == -ECONNRESET && lane->was_idle && command->downloaded == 0)
        return;
    if (rc == 0 && atomic_load(&batch->client->is_cluster) && redirect(batch, route, command)) {
        ucm_valkey_free_replies(command, 1);
        return;
    }
    batch->is_map_stale |= ucm_valkey_is_error(command, "CLUSTERDOWN");
    /* After a failover, the name leads to another server. */
    if (ucm_valkey_is_error(command, "READONLY")) {
        lane->connection->is_spent = true;
        ucm_valkey_close_idle(batch->client, lane->node);
    }
    batch->rc = rc < 0 ? rc : batch->rc;
    route->node = NULL;
    batch->pending--;
}

static void end_lane(struct batch *batch, const struct lane *lane)
{
    if (lane->connection) {
        lane->connection->is_spent |= lane->rc < 0;
        ucm_valkey_give_back(batch->client, lane->node, lane->connection);
    }
    if (lane->rc < 0) {
        atomic_store(&lane->node->failed_at, ucm_now());
        ucm_valkey_close_idle(batch->client, lane->node);
        batch->is_map_stale = true;
    }
}

static void run_round(struct batch *batch)
{
    batch->lane_count = 0;
    for (size_t i = 0; i < batch->count; i++)
        if (batch->routes[i].node)
            send_command(batch, &batch->routes[i], &batch->commands[i]);
    for (struct lane *lane = batch->lanes; lane < batch->lanes + batch->lane_count; lane++)
        if (lane->rc == 0)
            lane->rc = ucm_valkey_flush(lane->connection);
    for (size_t i = 0; i < batch->count; i++)
        if (batch->routes[i].lane && batch->routes[i].node)
            settle(batch, &batch->routes[i], &batch->commands[i]);
    for (size_t i = 0; i < batch->lane_count; i++)
        end_lane(batch, &batch->lanes[i]);
}

static void refresh_keeping_error(struct ucm_valkey_client *client)
{
    char message[1024];
    snprintf(message, sizeof message, "%s", ucm_last_error());
    ucm_valkey_refresh(client);
    ucm_set_error("%s", message);
}

int ucm_valkey_run(struct ucm_valkey_client *client, struct ucm_valkey_command *commands,
                   size_t count)
{
    if (count == 0)
        return 0;
    struct batch batch = {.client = client,
                          .commands = commands,
                          .routes = UCM_SYS_POINTER(calloc, count, sizeof *batch.routes),
                          .lanes = UCM_SYS_POINTER(calloc, count, sizeof *batch.lanes),
                          .count = count,
                          .pending = count,
                          .deadline = ucm_now() + client->timeout_ns};
    if (batch.routes && batch.lanes) {
        for (size_t i = 0; i < count; i++)
            batch.routes[i].node =
                atomic_load(&client->slots[ucm_valkey_slot(commands[i].words[1])]);
        for (int round = 0; round < MAX_ROUNDS && batch.pending > 0; round++)
            run_round(&batch);
        if (batch.pending > 0)
            batch.rc = UCM_FAIL(EAGAIN, "Valkey's nodes disagree on a slot: check the cluster");
    } else {
        batch.rc = UCM_OUT_OF_MEMORY();
    }
    free(batch.routes);
    free(batch.lanes);
    if (batch.is_map_stale)
        refresh_keeping_error(client);
    return batch.rc;
}

int ucm_valkey_run_one(struct ucm_valkey_client *client, struct ucm_valkey_command *command,
                       int type)
{
    int rc = ucm_valkey_run(client, command, 1);
    return rc < 0 ? rc : ucm_valkey_expect(command, type);
}
