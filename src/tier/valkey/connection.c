#include "tier/valkey/connection.h"

#include "base/error.h"
#include "base/runs.h"
#include "base/sys.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#define MAX_PASSWORD_BYTES 8192 /* a cloud's tokens are long */
#define MAX_REPLY_BYTES (16 * UCM_MIB)
#define MAX_LENGTH_LINE_BYTES 24
#define MAX_SKIPPED_BYTES (64 * UCM_KIB) /* a new connection costs less than reading more */

static int send_all(struct ucm_valkey_connection *connection, const char *data, size_t bytes)
{
    for (size_t done = 0; done < bytes;) {
        int sent = ucm_valkey_stream_send(&connection->stream, data + done, bytes - done);
        if (sent < 0) {
            connection->is_spent = true;
            return sent;
        }
        done += (size_t)sent;
    }
    return 0;
}

int ucm_valkey_flush(struct ucm_valkey_connection *connection)
{
    size_t bytes = connection->output_end;
    connection->output_end = 0;
    return send_all(connection, connection->output, bytes);
}

static int put(struct ucm_valkey_connection *connection, const void *data, size_t bytes)
{
    bool fits = connection->output_end + bytes <= sizeof connection->output;
    int rc = fits ? 0 : ucm_valkey_flush(connection);
    if (rc < 0 || bytes > sizeof connection->output)
        return rc < 0 ? rc : send_all(connection, data, bytes);
    memcpy(connection->output + connection->output_end, data, bytes);
    connection->output_end += bytes;
    return 0;
}

static int put_length(struct ucm_valkey_connection *connection, char type, size_t length)
{
    char line[MAX_LENGTH_LINE_BYTES];
    return put(connection, line, (size_t)snprintf(line, sizeof line, "%c%zu\r\n", type, length));
}

static int put_string(struct ucm_valkey_connection *connection, const struct iovec *runs,
                      size_t bytes)
{
    int rc = put_length(connection, '$', bytes);
    for (struct ucm_runs_cursor cursor = {runs, 0}; bytes > 0 && rc == 0;) {
        struct iovec piece = ucm_runs_next(&cursor, bytes);
        rc = put(connection, piece.iov_base, piece.iov_len);
        bytes -= piece.iov_len;
    }
    return rc < 0 ? rc : put(connection, "\r\n", 2);
}

static int put_upload(struct ucm_valkey_connection *connection,
                      const struct ucm_valkey_command *command, size_t count)
{
    int rc = put_length(connection, '*', count);
    for (size_t i = 0; i < count && rc == 0; i++) {
        struct iovec word = {(void *)command->words[i], strlen(command->words[i])};
        rc = i == 2 ? put_string(connection, command->upload->runs, command->upload->bytes)
                    : put_string(connection, &word, word.iov_len);
    }
    return rc;
}

int ucm_valkey_send(struct ucm_valkey_connection *connection,
                    const struct ucm_valkey_command *command)
{
    size_t count = 0;
    while (command->words[count])
        count++;
    if (command->upload)
        return put_upload(connection, command, count);
    char *text = NULL;
    long long bytes =
        redisFormatCommandArgv(&text, (int)count, (const char **)command->words, NULL);
    if (bytes < 0)
        return UCM_OUT_OF_MEMORY();
    int rc = put(connection, text, (size_t)bytes);
    redisFreeCommand(text);
    return rc;
}

static int not_valkey(const struct ucm_valkey_connection *connection)
{
    return UCM_FAIL(EPROTO, "Valkey: %s:%u speaks another protocol: check valkey_url",
                    connection->stream.peer->host, connection->stream.peer->port);
}

/* Returns how many bytes wait in the buffer: at least one. */
static int fill(struct ucm_valkey_connection *connection)
{
    if (connection->input_at == connection->input_end) {
        int got = ucm_valkey_stream_receive(&connection->stream, connection->input,
                                            sizeof connection->input);
        if (got < 0)
            return got;
        connection->input_at = 0;
        connection->input_end = (size_t)got;
    }
    return (int)(connection->input_end - connection->input_at);
}

/* Skips them if `to` is NULL. */
static int take(struct ucm_valkey_connection *connection, char *to, size_t bytes)
{
    for (size_t done = 0; done < bytes;) {
        bool is_direct = to && connection->input_at == connection->input_end &&
                         bytes - done >= sizeof connection->input;
        int got = is_direct
                      ? ucm_valkey_stream_receive(&connection->stream, to + done, bytes - done)
                      : fill(connection);
        if (got < 0)
            return got;
        size_t piece = ucm_min((size_t)got, bytes - done);
        if (!is_direct && to)
            memcpy(to + done, connection->input + connection->input_at, piece);
        connection->input_at += is_direct ? 0 : piece;
        done += piece;
    }
    return 0;
}

/* A line at a time, since a record may follow the reply. */
static int parse_reply(struct ucm_valkey_connection *connection, redisReply **out)
{
    void *reply = NULL;
    for (size_t fed = 0; !reply;) {
        int waiting = fill(connection);
        if (waiting < 0)
            return waiting;
        const char *start = connection->input + connection->input_at;
        const char *end = memchr(start, '\n', (size_t)waiting);
        size_t bytes = end ? (size_t)(end - start) + 1 : (size_t)waiting;
        connection->input_at += bytes;
        if ((fed += bytes) > MAX_REPLY_BYTES ||
            redisReaderFeed(connection->reader, start, bytes) != REDIS_OK ||
            redisReaderGetReply(connection->reader, &reply) != REDIS_OK)
            return not_valkey(connection);
    }
    *out = reply;
    return 0;
}

/* -1 for a key that is absent. */
static int take_length(struct ucm_valkey_connection *connection, long long *length)
{
    char line[MAX_LENGTH_LINE_BYTES] = {0}, *end = NULL;
    for (size_t i = 0; i < sizeof line - 1 && !strchr(line, '\n'); i++) {
        int rc = take(connection, &line[i], 1);
        if (rc < 0)
            return rc;
    }
    *length = strtoll(line + 1, &end, 10);
    return *length >= -1 && strcmp(end, "\r\n") == 0 ? 0 : not_valkey(connection);
}

static int take_runs(struct ucm_valkey_connection *connection, struct ucm_runs_cursor *cursor,
                     uint64_t bytes)
{
    int rc = 0;
    while (bytes > 0 && rc == 0) {
        struct iovec piece = ucm_runs_next(cursor, bytes);
        rc = take(connection, piece.iov_base, piece.iov_len);
        bytes -= piece.iov_len;
    }
    return rc;
}

static int download(struct ucm_valkey_connection *connection, struct ucm_valkey_command *command)
{
    long long length = 0;
    int rc = take_length(connection, &length);
    connection->is_spent = rc < 0;
    if (rc < 0 || length < 0)
        return rc < 0 ? rc : -ENOENT;
    struct ucm_read *read = command->download;
    struct ucm_runs_cursor cursor = {read->runs, 0};
    uint64_t wanted = ucm_min((uint64_t)length, ucm_runs_bytes(read->runs, read->run_count));
    while (command->downloaded < wanted && rc == 0) {
        uint64_t step = ucm_min(read->step_bytes, wanted - command->downloaded);
        if ((rc = take_runs(connection, &cursor, step)) < 0) {
            connection->is_spent = true;
            return rc;
        }
        command->downloaded += step;
        rc = read->landed(read, read->offset + command->downloaded);
    }
    uint64_t left = (uint64_t)length - command->downloaded;
    connection->is_spent = left > MAX_SKIPPED_BYTES || take(connection, NULL, left + 2) < 0;
    return rc;
}

int ucm_valkey_receive(struct ucm_valkey_connection *connection, struct ucm_valkey_command *command)
{
    int rc = fill(connection);
    if (rc > 0 && command->download && connection->input[connection->input_at] == '$')
        return download(connection, command);
    if (rc > 0)
        rc = parse_reply(connection, &command->reply);
    connection->is_spent |= rc < 0;
    return rc;
}

int ucm_valkey_exchange(struct ucm_valkey_connection *connection,
                        struct ucm_valkey_command *command)
{
    int rc = ucm_valkey_send(connection, command);
    if (rc == 0)
        rc = ucm_valkey_flush(connection);
    return rc < 0 ? rc : ucm_valkey_receive(connection, command);
}

bool ucm_valkey_is_error(const struct ucm_valkey_command *command, const char *start)
{
    return command->reply && command->reply->type == REDIS_REPLY_ERROR &&
           strncmp(command->reply->str, start, strlen(start)) == 0;
}

static const struct refusal {
    const char *start;
    int code;
    const char *fix;
} refusals[] = {
    {"NOAUTH", EACCES, "set valkey_password_file"},
    {"NOPERM", EACCES, "allow this user that command and UCM's keys"},
    {"DENIED", EACCES, "give the server a password, or turn its protected mode off"},
    {"OOM", ENOSPC, "raise the server's maxmemory"},
    {"READONLY", EAGAIN, "give valkey_url the primary's address"},
    {"WRONGTYPE", EBADMSG, "leave the keys under valkey_prefix to UCM"},
    {"ERR DB index", EINVAL, "correct the database in valkey_url"},
    {"ERR SELECT", EINVAL, "take the database out of valkey_url"},
    {"", EIO, "check the server"},
};

int ucm_valkey_expect(const struct ucm_valkey_command *command, int type)
{
    if (command->reply && command->reply->type == type)
        return 0;
    for (const struct refusal *each = refusals; each < refusals + UCM_COUNT(refusals); each++) {
        if (!ucm_valkey_is_error(command, each->start))
            continue;
        const char *text = command->reply->str;
        int printable = 0;
        while (printable < 200 && text[printable] >= ' ' && text[printable] <= '~')
            printable++;
        return UCM_FAIL(each->code, "Valkey refuses %s (%.*s): %s", command->words[0], printable,
                        text, each->fix);
    }
    return UCM_FAIL(EPROTO, "Valkey gave an unexpected reply to %s: check the server",
                    command->words[0]);
}

void ucm_valkey_free_replies(struct ucm_valkey_command *commands, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        freeReplyObject(commands[i].reply);
        commands[i].reply = NULL;
    }
}

/* No message has the path, in case the password itself was given for it. */
static int read_password(const char *path, char password[MAX_PASSWORD_BYTES + 1])
{
    int fd = UCM_SYS(open, path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    int bytes = fd < 0 ? fd : UCM_SYS(read, fd, password, MAX_PASSWORD_BYTES + 1);
    if (fd >= 0)
        ucm_close(fd);
    if (bytes < 0)
        return UCM_FAIL(-bytes, "cannot read valkey_password_file (%s): check its path and rights",
                        ucm_strerror(bytes));
    bool is_whole = bytes <= MAX_PASSWORD_BYTES;
    while (bytes > 0 && (password[bytes - 1] == '\n' || password[bytes - 1] == '\r'))
        bytes--;
    if (!is_whole || bytes == 0 || memchr(password, '\0', (size_t)bytes))
        return UCM_FAIL(EINVAL, "valkey_password_file has no password: give it one line of text, "
                                "of 8,192 bytes at most");
    password[bytes] = '\0';
    return 0;
}

/* The server's own words are left out, since an error may quote the command. */
static int check_login(const struct ucm_valkey_command *auth, const char *password)
{
    if (auth->reply->type == REDIS_REPLY_STATUS)
        return 0;
    if (ucm_valkey_is_error(auth, "ERR max number of clients"))
        return UCM_FAIL(EAGAIN, "Valkey has too many connections: raise its maxclients");
    if (strncmp(password, "\xEF\xBB\xBF", 3) == 0 || strchr(" \t", password[0]) ||
        strchr(" \t", password[strlen(password) - 1]))
        return UCM_FAIL(EACCES,
                        "Valkey refuses the password, which has a byte-order mark or a space "
                        "at one end: remove that from valkey_password_file");
    return UCM_FAIL(EACCES, "Valkey refuses the password, or has none: check valkey_username and "
                            "valkey_password_file");
}

/* The file is read each time, so that the password can be rotated. */
static int log_in(struct ucm_valkey_connection *connection,
                  const struct ucm_valkey_address *address)
{
    char password[MAX_PASSWORD_BYTES + 1];
    struct ucm_valkey_command auth = {.words = {"AUTH", address->username}};
    auth.words[*address->username ? 2 : 1] = password;
    int rc = read_password(address->password_file, password);
    if (rc == 0 && (rc = ucm_valkey_exchange(connection, &auth)) == 0)
        rc = check_login(&auth, password);
    explicit_bzero(password, sizeof password);
    explicit_bzero(connection->output, sizeof connection->output);
    ucm_valkey_free_replies(&auth, 1);
    return rc;
}

static int select_database(struct ucm_valkey_connection *connection, unsigned database)
{
    char number[16];
    snprintf(number, sizeof number, "%u", database);
    struct ucm_valkey_command select = {.words = {"SELECT", number}};
    int rc = ucm_valkey_exchange(connection, &select);
    if (rc == 0)
        rc = ucm_valkey_expect(&select, REDIS_REPLY_STATUS);
    ucm_valkey_free_replies(&select, 1);
    return rc;
}

int ucm_valkey_connect(struct ucm_valkey_stream stream, const struct ucm_valkey_address *address,
                       const struct ucm_valkey_tls *tls, struct ucm_valkey_connection **out)
{
    struct ucm_valkey_connection *connection = UCM_SYS_POINTER(calloc, 1, sizeof *connection);
    if (!connection)
        return UCM_OUT_OF_MEMORY();
    connection->stream = stream;
    int rc = ucm_valkey_stream_open(&connection->stream, address, tls);
    if (rc == 0 && !(connection->reader = redisReaderCreate()))
        rc = UCM_OUT_OF_MEMORY();
    if (rc == 0 && *address->password_file)
        rc = log_in(connection, address);
    if (rc == 0 && address->database > 0)
        rc = select_database(connection, address->database);
    if (rc < 0)
        ucm_valkey_disconnect(connection);
    else
        *out = connection;
    return rc;
}

void ucm_valkey_disconnect(struct ucm_valkey_connection *connection)
{
    ucm_valkey_stream_close(&connection->stream);
    if (connection->reader)
        redisReaderFree(connection->reader);
    free(connection);
}
