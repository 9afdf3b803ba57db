/* The servers behind one address: their idle connections, and which has each hash slot. A server
 * that is no cluster has every slot. Any thread may call. */
#ifndef UCM_TIER_VALKEY_NODES_H
#define UCM_TIER_VALKEY_NODES_H

#include "tier/valkey/connection.h"

#include <pthread.h>

#define UCM_VALKEY_SLOTS 16384

/* Lives as long as its client. */
struct ucm_valkey_node {
    struct ucm_valkey_node *next;
    struct ucm_valkey_endpoint endpoint;
    struct ucm_valkey_connection *idle;
    _Atomic int64_t failed_at;
    _Atomic int64_t evicts_until; /* when its memory settings are to be read again */
};

struct ucm_valkey_client {
    struct ucm_valkey_address address;
    struct ucm_valkey_tls tls;
    int64_t timeout_ns;
    bool is_observer; /* its reads do not count as uses, where the server allows that */
    _Atomic bool is_cluster;
    _Atomic int64_t next_refresh;
    pthread_mutex_t lock; /* for the links between nodes, and between idle connections */
    struct ucm_valkey_node seed;
    struct ucm_valkey_node *_Atomic slots[UCM_VALKEY_SLOTS];
};

/* Does not connect. */
int ucm_valkey_client_open(const struct ucm_config *config, struct ucm_valkey_client **out);
void ucm_valkey_client_close(struct ucm_valkey_client *client);

/* NULL if there is no memory, or no such address. An empty host is that of `teller`. */
struct ucm_valkey_node *ucm_valkey_node_at(struct ucm_valkey_client *client,
                                           const struct ucm_valkey_node *teller, const char *host,
                                           size_t host_bytes, long long port);
unsigned ucm_valkey_slot(const char *key);

/* Returns 1 for a connection that has been idle, and so may have been closed; 0 for a new one. */
int ucm_valkey_borrow(struct ucm_valkey_client *client, struct ucm_valkey_node *node,
                      int64_t deadline, struct ucm_valkey_connection **out);
void ucm_valkey_give_back(struct ucm_valkey_client *client, struct ucm_valkey_node *node,
                          struct ucm_valkey_connection *connection);
void ucm_valkey_close_idle(struct ucm_valkey_client *client, struct ucm_valkey_node *node);

/* Runs a command on this very node. */
int ucm_valkey_ask(struct ucm_valkey_client *client, struct ucm_valkey_node *node,
                   struct ucm_valkey_command *command);

/* Asks the address whether it is a cluster, and if so for its slots. */
int ucm_valkey_discover(struct ucm_valkey_client *client);
/* After a redirection or a failure: reads a cluster's slots again, unless that was just done. */
void ucm_valkey_refresh(struct ucm_valkey_client *client);

#endif
