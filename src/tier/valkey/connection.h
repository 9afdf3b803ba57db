/* Commands and replies on one connection. hiredis formats and parses them, but for a record's
 * bytes, which go straight between its runs and the socket. */
#ifndef UCM_TIER_VALKEY_CONNECTION_H
#define UCM_TIER_VALKEY_CONNECTION_H

#include "tier/valkey/hiredis.h"
#include "tier/valkey/stream.h"
#include "ucm/tier.h"

#define UCM_VALKEY_BUFFER_BYTES 16384

struct ucm_valkey_command {
    const char *words[8];            /* up to a NULL. In a cluster, the second is the key */
    const struct ucm_record *upload; /* takes the place of the third word */
    struct ucm_read *download;       /* takes a reply that is a string, which then stays NULL */
    uint64_t downloaded;
    redisReply *reply;
};

struct ucm_valkey_connection {
    struct ucm_valkey_connection *next; /* its owner's */
    struct ucm_valkey_stream stream;
    redisReader *reader; /* holds nothing between replies */
    bool is_spent;       /* it has failed, or a reply was left unread */
    size_t input_at, input_end, output_end;
    char input[UCM_VALKEY_BUFFER_BYTES], output[UCM_VALKEY_BUFFER_BYTES];
};

/* Connects as `stream` says, logs in and selects the database. */
int ucm_valkey_connect(struct ucm_valkey_stream stream, const struct ucm_valkey_address *address,
                       const struct ucm_valkey_tls *tls, struct ucm_valkey_connection **out);
void ucm_valkey_disconnect(struct ucm_valkey_connection *connection);

/* Some of the command may wait for ucm_valkey_flush. */
int ucm_valkey_send(struct ucm_valkey_connection *connection,
                    const struct ucm_valkey_command *command);
int ucm_valkey_flush(struct ucm_valkey_connection *connection);
/* A reply that is an error is no failure. */
int ucm_valkey_receive(struct ucm_valkey_connection *connection,
                       struct ucm_valkey_command *command);
/* All three. */
int ucm_valkey_exchange(struct ucm_valkey_connection *connection,
                        struct ucm_valkey_command *command);

/* Whether the reply is an error that starts with this text. */
bool ucm_valkey_is_error(const struct ucm_valkey_command *command, const char *start);
/* 0 if the reply has this type, or else an error with its message. */
int ucm_valkey_expect(const struct ucm_valkey_command *command, int type);
void ucm_valkey_free_replies(struct ucm_valkey_command *commands, size_t count);

#endif
