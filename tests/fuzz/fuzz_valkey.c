/* What Valkey reads other than records: addresses, and a server's replies. */
#include "base/clock.h"
#include "fuzz.h"
#include "tier/tier.h"
#include "tier/valkey/connection.h"

#include <sys/socket.h>
#include <unistd.h>

#define RUN_BYTES 5
#define MAX_COUNT_DIGITS 4 /* hiredis allocates an array as soon as it reads its length */

static void check_address(const char *text)
{
    static struct ucm_valkey_address address;
    char *url = NULL;
    REQUIRE(asprintf(&url, "valkey://%s", text) >= 0);
    struct ucm_valkey_config config = {url, "ucm", "", "", "", "", ""};
    int rc = ucm_valkey_address_parse(&config, &address);
    REQUIRE(rc == -EINVAL || (rc == 0 && !strpbrk(address.seed.host, "@?/ \r\n")));
    config = (struct ucm_valkey_config){"valkey://localhost", text, "", "", "", "", ""};
    rc = ucm_valkey_address_parse(&config, &address);
    REQUIRE(rc == -EINVAL || (rc == 0 && !strpbrk(address.prefix, "*?[\\{")));
    free(url);
}

static bool has_long_array(const char *text)
{
    for (; (text = strchr(text, '*')); text++)
        if (strspn(text + 1, "+0123456789") > MAX_COUNT_DIGITS)
            return true;
    return false;
}

static void check_replies(const char *start, const char *text, bool downloads)
{
    int ends[2];
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    REQUIRE(dprintf(ends[1], "%s%s", start, text) >= 0 && close(ends[1]) == 0);
    struct ucm_valkey_connection *connection = calloc(1, sizeof *connection);
    char *first = malloc(RUN_BYTES), *second = malloc(RUN_BYTES);
    REQUIRE(connection && first && second);
    static const struct ucm_valkey_endpoint peer = {"localhost", 1};
    connection->stream = (struct ucm_valkey_stream){&peer, INT64_MAX, UCM_SECOND, .fd = ends[0]};
    connection->reader = redisReaderCreate();
    struct iovec runs[] = {{first, RUN_BYTES}, {second, RUN_BYTES}};
    struct ucm_read read = {runs, UCM_COUNT(runs), 0, 3, ucm_ignore_landed, false};
    while (!connection->is_spent) {
        struct ucm_valkey_command get = {.words = {"GET"}, .download = downloads ? &read : NULL};
        int rc = ucm_valkey_receive(connection, &get);
        REQUIRE(rc == 0 || rc == -ENOENT || connection->is_spent);
        REQUIRE(get.downloaded <= sizeof(char[2][RUN_BYTES]));
        if (get.reply)
            ucm_valkey_expect(&get, REDIS_REPLY_STRING);
        ucm_valkey_free_replies(&get, 1);
    }
    ucm_valkey_disconnect(connection);
    free(first);
    free(second);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const char *const starts[] = {"", "$", "$12\r\n", "-", "*2\r\n"};
    struct input input = {data, size};
    uint64_t choice = take(&input, 1);
    char *text = take_text(&input);
    check_address(text);
    if (UCM_HAS_HIREDIS && !has_long_array(text))
        check_replies(starts[choice / 2 % UCM_COUNT(starts)], text, choice % 2);
    free(text);
    return 0;
}
