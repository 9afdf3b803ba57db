/* A TCP connection, with or without TLS. hiredis has TLS only from 1.0 on, which Debian 12 and
 * Ubuntu 22.04 lack, and its own sockets would copy each record three times. */
#ifndef UCM_TIER_VALKEY_STREAM_H
#define UCM_TIER_VALKEY_STREAM_H

#include "tier/valkey/address.h"

#include <openssl/bio.h>

struct ucm_valkey_tls {
    SSL_CTX *context; /* NULL: no TLS */
    BIO_METHOD *method;
};

/* It must not move while it is open. */
struct ucm_valkey_stream {
    const struct ucm_valkey_endpoint *peer;
    int64_t deadline;
    int64_t patience_ns; /* while nothing moves */
    int fd, socket_error;
    SSL *ssl;
};

/* Close it even if this fails. */
int ucm_valkey_tls_open(const struct ucm_valkey_address *address, struct ucm_valkey_tls *tls);
void ucm_valkey_tls_close(struct ucm_valkey_tls *tls);

/* Set its first three members before. Close it even if this fails. */
int ucm_valkey_stream_open(struct ucm_valkey_stream *stream,
                           const struct ucm_valkey_address *address,
                           const struct ucm_valkey_tls *tls);
void ucm_valkey_stream_close(struct ucm_valkey_stream *stream);

/* Each moves at least a byte, and returns how many. -ECONNRESET if the peer has closed. */
int ucm_valkey_stream_send(struct ucm_valkey_stream *stream, const void *data, size_t bytes);
int ucm_valkey_stream_receive(struct ucm_valkey_stream *stream, void *to, size_t bytes);

#endif
