#include "tier/valkey/list.h"

#include "base/error.h"
#include "base/sys.h"
#include "base/util.h"

#include <stdlib.h>

#define KEYS_PER_PAGE "2000"

static int add(struct ucm_valkey_listing *listing, const char *prefix, const redisReply *name)
{
    ucm_id key;
    size_t skipped = strlen(prefix);
    if (name->type != REDIS_REPLY_STRING || name->len != skipped + 2 * sizeof key ||
        !ucm_id_from_hex(name->str + skipped, &key))
        return 0;
    if (listing->count == listing->room) {
        size_t room = 2 * listing->room + 1024;
        ucm_id *more = UCM_SYS_POINTER(realloc, listing->keys, room * sizeof *more);
        if (!more)
            return UCM_OUT_OF_MEMORY();
        listing->keys = more;
        listing->room = room;
    }
    listing->keys[listing->count++] = key;
    return 0;
}

static bool is_page(const redisReply *reply)
{
    return reply->elements == 2 && reply->element[0]->type == REDIS_REPLY_STRING;
}

static int list_node(struct ucm_valkey_client *client, struct ucm_valkey_node *node,
                     struct ucm_valkey_listing *listing)
{
    struct ucm_valkey_key pattern = ucm_valkey_key(&client->address, "*");
    char cursor[64] = "0";
    int rc = 0;
    do {
        struct ucm_valkey_command scan = {
            .words = {"SCAN", cursor, "MATCH", pattern.text, "COUNT", KEYS_PER_PAGE}};
        rc = ucm_valkey_ask(client, node, &scan);
        if (rc == 0 && (rc = ucm_valkey_expect(&scan, REDIS_REPLY_ARRAY)) == 0 &&
            !is_page(scan.reply))
            rc = UCM_FAIL(EPROTO, "Valkey gave an unexpected reply to SCAN: check the server");
        if (rc == 0)
            snprintf(cursor, sizeof cursor, "%s", scan.reply->element[0]->str);
        for (size_t i = 0; rc == 0 && i < scan.reply->element[1]->elements; i++)
            rc = add(listing, client->address.prefix, scan.reply->element[1]->element[i]);
        ucm_valkey_free_replies(&scan, 1);
    } while (rc == 0 && strcmp(cursor, "0") != 0);
    return rc;
}

static int resharding(void)
{
    return UCM_FAIL(EAGAIN, "Valkey is moving slots between nodes, which can hide records: run "
                            "this again once that has ended");
}

/* Only a node itself tells of a slot that is leaving it, as [slot->-node]. */
static int check_settled(struct ucm_valkey_client *client, struct ucm_valkey_node *node)
{
    struct ucm_valkey_command nodes = {.words = {"CLUSTER", "NODES"}};
    int rc = ucm_valkey_ask(client, node, &nodes);
    if (rc == 0 && (rc = ucm_valkey_expect(&nodes, REDIS_REPLY_STRING)) == 0 &&
        strstr(nodes.reply->str, "->-"))
        rc = resharding();
    ucm_valkey_free_replies(&nodes, 1);
    return rc;
}

static bool is_first_slot_of_node(struct ucm_valkey_node *const *owners, size_t slot)
{
    for (size_t earlier = slot; earlier-- > 0;)
        if (owners[earlier] == owners[slot])
            return false;
    return true;
}

/* A key that moves to a node that has been listed is missed. Its slot is then either still moving
 * once its old node has been listed, or has another owner. */
static int list_nodes(struct ucm_valkey_client *client, struct ucm_valkey_node **owners,
                      struct ucm_valkey_listing *listing)
{
    for (size_t slot = 0; slot < UCM_VALKEY_SLOTS; slot++)
        owners[slot] = atomic_load(&client->slots[slot]);
    int failure = 0;
    for (size_t slot = 0; slot < UCM_VALKEY_SLOTS; slot++) {
        if (!is_first_slot_of_node(owners, slot))
            continue;
        int rc = list_node(client, owners[slot], listing);
        if (rc == 0 && atomic_load(&client->is_cluster))
            rc = check_settled(client, owners[slot]);
        failure = rc < 0 ? rc : failure;
    }
    int rc = failure < 0 ? failure : ucm_valkey_discover(client);
    for (size_t slot = 0; slot < UCM_VALKEY_SLOTS && rc == 0; slot++)
        if (owners[slot] != atomic_load(&client->slots[slot]))
            rc = resharding();
    return rc;
}

static int compare_keys(const void *left, const void *right)
{
    return memcmp(left, right, sizeof(ucm_id));
}

/* SCAN may give a key twice. */
static void sort(struct ucm_valkey_listing *listing)
{
    if (listing->count == 0)
        return;
    qsort(listing->keys, listing->count, sizeof(ucm_id), compare_keys);
    size_t kept = 1;
    for (size_t i = 1; i < listing->count; i++)
        if (!ucm_id_equal(&listing->keys[i], &listing->keys[kept - 1]))
            listing->keys[kept++] = listing->keys[i];
    listing->count = kept;
}

int ucm_valkey_list(struct ucm_valkey_client *client, struct ucm_valkey_listing *listing)
{
    listing->count = 0;
    struct ucm_valkey_node **owners = UCM_SYS_POINTER(calloc, UCM_VALKEY_SLOTS, sizeof(void *));
    int rc = owners ? ucm_valkey_discover(client) : UCM_OUT_OF_MEMORY();
    if (rc == 0)
        rc = list_nodes(client, owners, listing);
    free(owners);
    sort(listing);
    return rc;
}
