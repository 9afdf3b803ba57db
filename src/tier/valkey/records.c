#include "tier/valkey/records.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/runs.h"
#include "base/sys.h"

#include <inttypes.h>
#include <stdlib.h>

/* GETRANGE has the server copy the bytes, and GET need not. A smaller read is of a header. */
#define MIN_GET_BYTES (128 * UCM_KIB)

struct number {
    char text[24];
};

static struct number number_of(uint64_t value)
{
    struct number number;
    snprintf(number.text, sizeof number.text, "%" PRIu64, value);
    return number;
}

static struct ucm_valkey_key key_of(const struct ucm_valkey_client *client, const ucm_id *key)
{
    return ucm_valkey_key(&client->address, ucm_id_hex(key).text);
}

static int run_query(struct ucm_valkey_client *client, struct ucm_valkey_command *commands,
                     size_t count, int64_t *answers)
{
    int failure = ucm_valkey_run(client, commands, count), rc = failure;
    for (size_t i = 0; i < count; i++) {
        const redisReply *reply = commands[i].reply;
        int own = reply ? ucm_valkey_expect(&commands[i], REDIS_REPLY_INTEGER) : failure;
        answers[i] = reply && own == 0 && reply->integer > 0 ? reply->integer : own;
        rc = own < 0 ? own : rc;
    }
    ucm_valkey_free_replies(commands, count);
    return rc;
}

int ucm_valkey_query(struct ucm_valkey_client *client, const char *verb, const ucm_id *keys,
                     size_t count, int64_t *answers)
{
    if (count == 0)
        return 0;
    struct ucm_valkey_command *commands = UCM_SYS_POINTER(calloc, count, sizeof *commands);
    struct ucm_valkey_key *names = UCM_SYS_POINTER(calloc, count, sizeof *names);
    bool has_memory = commands && names;
    for (size_t i = 0; i < count; i++) {
        answers[i] = -ENOMEM;
        if (has_memory) {
            names[i] = key_of(client, &keys[i]);
            commands[i] = (struct ucm_valkey_command){.words = {verb, names[i].text}};
        }
    }
    int rc = has_memory ? run_query(client, commands, count, answers) : UCM_OUT_OF_MEMORY();
    free(commands);
    free(names);
    return rc;
}

/* GETRANGE gives nothing both for an absent key and past a value's end. One that is longer has
 * been stored since. */
static int why_empty(struct ucm_valkey_client *client, const char *name, uint64_t offset)
{
    struct ucm_valkey_command commands[] = {{.words = {"EXISTS", name}},
                                            {.words = {"STRLEN", name}}};
    int64_t answers[UCM_COUNT(commands)];
    int rc = run_query(client, commands, UCM_COUNT(commands), answers);
    return rc < 0 ? rc : answers[0] > 0 && (uint64_t)answers[1] <= offset ? -ENODATA : -ENOENT;
}

int ucm_valkey_read(struct ucm_valkey_client *client, const ucm_id *key, struct ucm_read *read)
{
    uint64_t bytes = ucm_runs_bytes(read->runs, read->run_count);
    struct ucm_valkey_key name = key_of(client, key);
    struct number first = number_of(read->offset), last = number_of(read->offset + bytes - 1);
    struct ucm_valkey_command get = {.words = {"GETRANGE", name.text, first.text, last.text}};
    if (read->offset == 0 && bytes >= MIN_GET_BYTES)
        get = (struct ucm_valkey_command){.words = {"GET", name.text}};
    get.download = read;
    int rc = ucm_valkey_run(client, &get, 1);
    if (rc == 0 && get.reply)
        rc = ucm_valkey_expect(&get, REDIS_REPLY_STRING);
    ucm_valkey_free_replies(&get, 1);
    if (rc < 0 || get.downloaded == bytes)
        return rc;
    return get.downloaded > 0 ? -ENODATA : why_empty(client, name.text, read->offset);
}

static int set(struct ucm_valkey_client *client, struct ucm_valkey_command *command)
{
    int rc = ucm_valkey_run(client, command, 1);
    if (rc == 0 && command->reply->type != REDIS_REPLY_NIL)
        rc = ucm_valkey_expect(command, REDIS_REPLY_STATUS);
    ucm_valkey_free_replies(command, 1);
    return rc;
}

int ucm_valkey_write(struct ucm_valkey_client *client, const ucm_id *key,
                     const struct ucm_record *record, bool replace, int64_t lifetime_ns)
{
    struct ucm_valkey_key name = key_of(client, key);
    struct number milliseconds = number_of((uint64_t)(lifetime_ns / UCM_MILLISECOND));
    struct ucm_valkey_command command = {
        .words = {"SET", name.text, "", "PX", milliseconds.text, replace ? NULL : "NX"},
        .upload = record};
    return set(client, &command);
}

int ucm_valkey_remove(struct ucm_valkey_client *client, const ucm_id *key)
{
    return ucm_valkey_query(client, "DEL", key, 1, &(int64_t){0});
}

int ucm_valkey_get_note(struct ucm_valkey_client *client, const char *name, char *content,
                        size_t room)
{
    struct ucm_valkey_key key = ucm_valkey_key(&client->address, name);
    struct number last = number_of(room - 1);
    struct ucm_valkey_command get = {.words = {"GETRANGE", key.text, "0", last.text}};
    int rc = ucm_valkey_run_one(client, &get, REDIS_REPLY_STRING);
    if (rc == 0) {
        rc = (int)ucm_min(get.reply->len, room);
        memcpy(content, get.reply->str, (size_t)rc);
    }
    ucm_valkey_free_replies(&get, 1);
    return rc == -EBADMSG ? 0 : rc;
}

int ucm_valkey_put_note(struct ucm_valkey_client *client, const char *name, const char *content,
                        size_t bytes)
{
    struct ucm_valkey_key key = ucm_valkey_key(&client->address, name);
    struct ucm_record note = {&(struct iovec){(void *)content, bytes}, 1, bytes};
    return set(client,
               &(struct ucm_valkey_command){.words = {"SET", key.text, ""}, .upload = &note});
}
