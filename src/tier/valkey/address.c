#include "tier/valkey/address.h"

#include "base/error.h"
#include "base/util.h"
#include "ucm/key.h"

#include <stdlib.h>
#include <strings.h>

#define DEFAULT_PORT 6379
#define MAX_PREFIX_BYTES 64
#define DIGITS "0123456789"
/* None means anything in a pattern of SCAN, or in a hash tag. */
#define NAME "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ-_." DIGITS

/* Each reader returns where its part ends, or NULL. */

static const char *read_scheme(const char *text, bool *uses_tls)
{
    static const char *const schemes[] = {"valkey://", "valkeys://", "redis://", "rediss://"};
    for (size_t i = 0; i < UCM_COUNT(schemes); i++) {
        *uses_tls = i % 2 == 1;
        if (strncasecmp(text, schemes[i], strlen(schemes[i])) == 0)
            return text + strlen(schemes[i]);
    }
    return NULL;
}

static const char *read_host(const char *text, struct ucm_valkey_endpoint *endpoint)
{
    bool is_ipv6 = *text == '[';
    text += is_ipv6;
    size_t length = strspn(text, is_ipv6 ? DIGITS "abcdefABCDEF:." : NAME);
    if (length == 0 || length >= sizeof endpoint->host || (is_ipv6 && text[length] != ']'))
        return NULL;
    for (size_t i = 0; i < length; i++)
        endpoint->host[i] = (char)(text[i] >= 'A' && text[i] <= 'Z' ? text[i] + 32 : text[i]);
    return text + length + is_ipv6;
}

static const char *read_number(const char *text, unsigned *number)
{
    size_t length = strspn(text, DIGITS);
    *number = (unsigned)strtoul(text, NULL, 10);
    return length == 0 || length > 5 || *number > UINT16_MAX ? NULL : text + length;
}

static int parse_url(const char *url, struct ucm_valkey_address *address)
{
    if (!*url)
        return UCM_FAIL(EINVAL, "the tier Valkey has no address: set valkey_url");
    if (strpbrk(url, "@?"))
        return UCM_FAIL(EINVAL, "valkey_url has an @ or a ?, but vLLM logs its config: give "
                                "credentials in valkey_username and valkey_password_file");
    address->seed.port = DEFAULT_PORT;
    const char *rest = read_scheme(url, &address->uses_tls);
    if (rest)
        rest = read_host(rest, &address->seed);
    if (rest && *rest == ':')
        rest = read_number(rest + 1, &address->seed.port);
    if (rest && *rest == '/' && *++rest)
        rest = read_number(rest, &address->database);
    if (!rest || *rest || address->seed.port == 0)
        return UCM_FAIL(EINVAL, "valkey_url is not an address: give "
                                "valkey://host[:port][/database], or valkeys:// for TLS");
    return 0;
}

int ucm_valkey_address_parse(const struct ucm_valkey_config *config,
                             struct ucm_valkey_address *address)
{
    memset(address, 0, sizeof *address);
    int rc = parse_url(config->url, address);
    if (rc < 0)
        return rc;
    if (strlen(config->prefix) > MAX_PREFIX_BYTES ||
        config->prefix[strspn(config->prefix, NAME ":")])
        return UCM_FAIL(EINVAL,
                        "valkey_prefix is '%.200s': give up to 64 letters, digits, dots, colons, "
                        "hyphens and underscores",
                        config->prefix);
    if (strlen(config->username) >= sizeof address->username)
        return UCM_FAIL(EINVAL, "valkey_username is too long: give 255 bytes at most");
    if (*config->username && !*config->password_file)
        return UCM_FAIL(EINVAL, "valkey_username has no password: set valkey_password_file");
    if (!address->uses_tls && (*config->ca_file || *config->cert_file || *config->key_file))
        return UCM_FAIL(EINVAL, "Valkey is given certificates, but valkey_url does not ask for "
                                "TLS: start it with valkeys://");
    if (*config->key_file && !*config->cert_file)
        return UCM_FAIL(EINVAL, "valkey_key_file has no certificate: set valkey_cert_file");
    snprintf(address->prefix, sizeof address->prefix, "%s:v1:", config->prefix);
    snprintf(address->username, sizeof address->username, "%s", config->username);
    snprintf(address->password_file, PATH_MAX, "%s", config->password_file);
    snprintf(address->ca_file, PATH_MAX, "%s", config->ca_file);
    snprintf(address->cert_file, PATH_MAX, "%s", config->cert_file);
    snprintf(address->key_file, PATH_MAX, "%s",
             *config->key_file ? config->key_file : config->cert_file);
    return 0;
}

int ucm_valkey_identify(const struct ucm_valkey_address *address, bool read_only, ucm_id *identity)
{
    struct ucm_field fields[] = {{"valkey", address->seed.host, strlen(address->seed.host)},
                                 {"port", &address->seed.port, sizeof address->seed.port},
                                 {"database", &address->database, sizeof address->database},
                                 {"prefix", address->prefix, strlen(address->prefix)},
                                 {"read only", &read_only, sizeof read_only}};
    return ucm_namespace(UCM_HASH_SHA256, fields, UCM_COUNT(fields), identity);
}

struct ucm_valkey_key ucm_valkey_key(const struct ucm_valkey_address *address, const char *name)
{
    struct ucm_valkey_key key;
    snprintf(key.text, sizeof key.text, "%s%.32s", address->prefix, name);
    return key;
}
