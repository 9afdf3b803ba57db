#include "tier/valkey/stream.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/sys.h"
#include "base/util.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>
#include <poll.h>

#define TLS_READ_BYTES (128 * UCM_KIB) /* several of its records in one system call */

static int wait_for(const struct ucm_valkey_stream *stream, short events)
{
    int64_t left = stream->deadline - ucm_now();
    if (left <= 0)
        return -ETIMEDOUT;
    struct timespec timeout = ucm_timespec(left < stream->patience_ns ? left : stream->patience_ns);
    int rc = UCM_SYS(ppoll, &(struct pollfd){stream->fd, events, 0}, 1, &timeout, NULL);
    return rc == 0 ? -ETIMEDOUT : rc > 0 || rc == -EINTR ? 0 : rc;
}

static int send_plain(struct ucm_valkey_stream *stream, const void *data, size_t bytes)
{
    for (;;) {
        int rc = UCM_SYS(send, stream->fd, data, bytes, MSG_NOSIGNAL);
        if (rc != -EAGAIN || (rc = wait_for(stream, POLLOUT)) < 0)
            return rc == -EPIPE ? -ECONNRESET : rc;
    }
}

static int receive_plain(struct ucm_valkey_stream *stream, void *to, size_t bytes)
{
    for (;;) {
        int rc = UCM_SYS(recv, stream->fd, to, bytes, 0);
        if (rc != -EAGAIN || (rc = wait_for(stream, POLLIN)) < 0)
            return rc == 0 ? -ECONNRESET : rc;
    }
}

/* OpenSSL's own socket BIO knows no deadline, and raises SIGPIPE. */

static int to_bio_result(struct ucm_valkey_stream *stream, int rc)
{
    stream->socket_error = rc < 0 ? rc : 0;
    return rc < 0 ? -1 : rc;
}

static int bio_write(BIO *bio, const char *data, int bytes)
{
    return to_bio_result(BIO_get_data(bio), send_plain(BIO_get_data(bio), data, (size_t)bytes));
}

static int bio_read(BIO *bio, char *to, int bytes)
{
    return to_bio_result(BIO_get_data(bio), receive_plain(BIO_get_data(bio), to, (size_t)bytes));
}

static long bio_control(BIO *bio, int command, long number, void *pointer)
{
    (void)bio, (void)number, (void)pointer;
    return command == BIO_CTRL_FLUSH;
}

/* Empties this thread's queue, which the host program's own OpenSSL calls may share. */
static const char *tls_reason(void)
{
    unsigned long error = ERR_get_error();
    ERR_clear_error();
    const char *reason = ERR_GET_LIB(error) == ERR_LIB_SYS ? ucm_strerror(-ERR_GET_REASON(error))
                                                           : ERR_reason_error_string(error);
    return reason ? reason : "closed";
}

int ucm_valkey_tls_open(const struct ucm_valkey_address *address, struct ucm_valkey_tls *tls)
{
    *tls = (struct ucm_valkey_tls){0};
    if (!address->uses_tls)
        return 0;
    tls->context = SSL_CTX_new(TLS_client_method());
    tls->method = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "ucm");
    if (!tls->context || !tls->method)
        return UCM_FAIL(EIO, "Valkey: OpenSSL cannot set up TLS (%s)", tls_reason());
    BIO_meth_set_write(tls->method, bio_write);
    BIO_meth_set_read(tls->method, bio_read);
    BIO_meth_set_ctrl(tls->method, bio_control);
    SSL_CTX_set_min_proto_version(tls->context, TLS1_2_VERSION);
    SSL_CTX_set_verify(tls->context, SSL_VERIFY_PEER, NULL);
    SSL_CTX_set_read_ahead(tls->context, 1);
    SSL_CTX_set_default_read_buffer_len(tls->context, TLS_READ_BYTES);
    SSL_CTX_set_default_passwd_cb_userdata(tls->context, ""); /* or it asks on the terminal */
    if (*address->ca_file ? SSL_CTX_load_verify_locations(tls->context, address->ca_file, NULL)
                          : SSL_CTX_set_default_verify_paths(tls->context))
        return 0;
    return UCM_FAIL(EINVAL, "cannot read valkey_ca_file %.300s (%s): give certificates as PEM",
                    address->ca_file, tls_reason());
}

void ucm_valkey_tls_close(struct ucm_valkey_tls *tls)
{
    SSL_CTX_free(tls->context);
    BIO_meth_free(tls->method);
}

static int explain(const struct ucm_valkey_stream *stream, int rc)
{
    return UCM_FAIL(-rc,
                    "Valkey: no answer from %s:%u (%s): check that it runs, and that valkey_url "
                    "starts with valkeys:// if and only if it uses TLS",
                    stream->peer->host, stream->peer->port, ucm_strerror(rc));
}

static int explain_tls(const struct ucm_valkey_stream *stream)
{
    const char *reason = tls_reason();
    if (stream->socket_error < 0)
        return explain(stream, stream->socket_error);
    long verdict = SSL_get_verify_result(stream->ssl);
    if (verdict != X509_V_OK)
        return UCM_FAIL(EACCES,
                        "Valkey: the certificate of %s:%u is not trusted (%s): give its authority "
                        "in valkey_ca_file",
                        stream->peer->host, stream->peer->port,
                        X509_verify_cert_error_string(verdict));
    return UCM_FAIL(ECONNRESET,
                    "Valkey: TLS with %s:%u failed (%s): check that it uses TLS, and whether it "
                    "wants a valkey_cert_file",
                    stream->peer->host, stream->peer->port, reason);
}

static int connect_to(struct ucm_valkey_stream *stream, const struct addrinfo *to)
{
    int rc = UCM_SYS(socket, to->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (rc < 0)
        return rc;
    stream->fd = rc;
    rc = UCM_SYS(connect, stream->fd, to->ai_addr, to->ai_addrlen);
    while ((rc == -EINPROGRESS || rc == -EALREADY) && (rc = wait_for(stream, POLLOUT)) == 0)
        rc = UCM_SYS(connect, stream->fd, to->ai_addr, to->ai_addrlen);
    if (rc == 0)
        rc = UCM_SYS(setsockopt, stream->fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    if (rc < 0)
        ucm_valkey_stream_close(stream);
    return rc;
}

/* A name may not resolve, or have no route, until its server is up: neither stops a start. */
static int open_socket(struct ucm_valkey_stream *stream)
{
    char port[8];
    snprintf(port, sizeof port, "%u", stream->peer->port);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV}, *found = NULL;
    int rc = getaddrinfo(stream->peer->host, port, &hints, &found);
    if (rc != 0)
        return UCM_FAIL(EHOSTUNREACH, "Valkey: cannot resolve %s (%s): check valkey_url",
                        stream->peer->host, gai_strerror(rc));
    rc = -EHOSTUNREACH;
    for (const struct addrinfo *each = found; each && rc < 0; each = each->ai_next)
        rc = connect_to(stream, each);
    freeaddrinfo(found);
    if (rc < 0)
        explain(stream, rc);
    return ucm_is_config_error(rc) ? -EHOSTUNREACH : rc;
}

static bool is_numeric(const char *host)
{
    return strchr(host, ':') || inet_pton(AF_INET, host, &(struct in_addr){0}) == 1;
}

static bool is_certified(X509 *certificate, const char *host)
{
    return is_numeric(host) ? X509_check_ip_asc(certificate, host, 0) == 1
                            : X509_check_host(certificate, host, 0, 0, NULL) == 1;
}

/* The client's certificate is read each time, so that it can be renewed. */
static int start_tls(struct ucm_valkey_stream *stream, const struct ucm_valkey_address *address,
                     const struct ucm_valkey_tls *tls)
{
    ERR_clear_error();
    SSL *ssl = stream->ssl = SSL_new(tls->context);
    BIO *bio = ssl ? BIO_new(tls->method) : NULL;
    if (!bio)
        return UCM_OUT_OF_MEMORY();
    BIO_set_data(bio, stream);
    SSL_set_bio(ssl, bio, bio);
    if (*address->cert_file && (!SSL_use_certificate_chain_file(ssl, address->cert_file) ||
                                !SSL_use_PrivateKey_file(ssl, address->key_file, SSL_FILETYPE_PEM)))
        return UCM_FAIL(EINVAL,
                        "cannot use valkey_cert_file %.300s with the key in %.300s (%s): give both "
                        "as PEM, without a passphrase",
                        address->cert_file, address->key_file, tls_reason());
    const char *host = stream->peer->host;
    if (!is_numeric(host))
        SSL_set_tlsext_host_name(ssl, host);
    if (SSL_connect(ssl) != 1)
        return explain_tls(stream);
    /* A cluster's nodes mostly announce addresses, and share a certificate for its name. */
    X509 *certificate = SSL_get_peer_certificate(ssl);
    bool is_its_own = certificate && (is_certified(certificate, host) ||
                                      is_certified(certificate, address->seed.host));
    X509_free(certificate);
    if (is_its_own)
        return 0;
    return UCM_FAIL(EACCES,
                    "Valkey: the certificate of %s:%u is for another host: give valkey_url a name "
                    "that it lists",
                    host, stream->peer->port);
}

int ucm_valkey_stream_open(struct ucm_valkey_stream *stream,
                           const struct ucm_valkey_address *address,
                           const struct ucm_valkey_tls *tls)
{
    stream->fd = -1;
    int rc = open_socket(stream);
    return rc == 0 && tls->context ? start_tls(stream, address, tls) : rc;
}

void ucm_valkey_stream_close(struct ucm_valkey_stream *stream)
{
    SSL_free(stream->ssl);
    stream->ssl = NULL;
    if (stream->fd >= 0)
        ucm_close(stream->fd);
    stream->fd = -1;
}

int ucm_valkey_stream_send(struct ucm_valkey_stream *stream, const void *data, size_t bytes)
{
    bytes = ucm_min(bytes, UCM_GIB);
    int rc =
        stream->ssl ? SSL_write(stream->ssl, data, (int)bytes) : send_plain(stream, data, bytes);
    return rc > 0 ? rc : stream->ssl ? explain_tls(stream) : explain(stream, rc);
}

int ucm_valkey_stream_receive(struct ucm_valkey_stream *stream, void *to, size_t bytes)
{
    bytes = ucm_min(bytes, UCM_GIB);
    int rc = stream->ssl ? SSL_read(stream->ssl, to, (int)bytes) : receive_plain(stream, to, bytes);
    return rc > 0 ? rc : stream->ssl ? explain_tls(stream) : explain(stream, rc);
}
