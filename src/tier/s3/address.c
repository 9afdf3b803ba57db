#include "tier/s3/address.h"

#include "base/error.h"
#include "base/util.h"
#include "ucm/key.h"

#include <stdlib.h>
#include <strings.h>

#define DIGITS "0123456789"
#define LOWER "abcdefghijklmnopqrstuvwxyz" DIGITS
#define WORD LOWER "ABCDEFGHIJKLMNOPQRSTUVWXYZ-_"
#define NO_SECRETS "Credentials go in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, never in a URL"

static bool skip(const char **text, const char *start)
{
    bool is_there = strncasecmp(*text, start, strlen(start)) == 0;
    if (is_there)
        *text += strlen(start);
    return is_there;
}

static bool is_made_of(const char *text, const char *characters)
{
    return text[strspn(text, characters)] == '\0';
}

static int parse_url(const char *url, struct ucm_s3_address *address)
{
    if (!*url)
        return UCM_FAIL(EINVAL, "store_pipeline has S3: set s3_url to s3://bucket/prefix");
    size_t length = skip(&url, "s3://") ? strspn(url, WORD ".") : 0;
    if (length == 0 || length >= sizeof address->bucket || *url == '.' ||
        (url[length] && url[length] != '/'))
        return UCM_FAIL(EINVAL, "s3_url must be s3://bucket or s3://bucket/prefix, with the server "
                                "in s3_endpoint. " NO_SECRETS);
    memcpy(address->bucket, url, length);
    const char *prefix = url + length + strspn(url + length, "/");
    for (length = strlen(prefix); length > 0 && prefix[length - 1] == '/';)
        length--;
    if (length > UCM_S3_MAX_PREFIX_BYTES)
        return UCM_FAIL(EINVAL, "the prefix in s3_url is too long: it may have %d bytes",
                        UCM_S3_MAX_PREFIX_BYTES);
    memcpy(address->prefix, prefix, length);
    return 0;
}

static bool is_numeric(const char *host)
{
    return *host == '[' || is_made_of(host, DIGITS ".:");
}

static bool is_loopback(const char *host, size_t length)
{
    size_t suffix = strlen("localhost");
    if (is_numeric(host))
        return skip(&host, "127.") || skip(&host, "[::1]");
    return length >= suffix && !strncasecmp(host + length - suffix, "localhost", suffix) &&
           (length == suffix || host[length - suffix - 1] == '.');
}

static size_t host_length(const char *host)
{
    if (*host != '[')
        return strspn(host, WORD ".");
    size_t inside = strspn(host + 1, DIGITS "abcdefABCDEF:.");
    return inside > 0 && host[inside + 1] == ']' ? inside + 2 : 0;
}

static int parse_endpoint(const char *endpoint, struct ucm_s3_address *address)
{
    bool is_secure = skip(&endpoint, "https://");
    size_t length = is_secure || skip(&endpoint, "http://") ? host_length(endpoint) : 0;
    const char *rest = endpoint + length;
    unsigned long usual_port = is_secure ? 443 : 80, port = usual_port;
    if (skip(&rest, ":")) {
        port = strspn(rest, DIGITS) > 0 ? strtoul(rest, NULL, 10) : 0;
        rest += strspn(rest, DIGITS);
    }
    if (length == 0 || length > 255 || port == 0 || port > UINT16_MAX || !is_made_of(rest, "/"))
        return UCM_FAIL(EINVAL,
                        "s3_endpoint, or else AWS_ENDPOINT_URL, must be https://host[:port] "
                        "or http://host[:port]. " NO_SECRETS);
    address->scheme = is_secure ? "https" : "http";
    memcpy(address->server, endpoint, length);
    if (port != usual_port)
        snprintf(address->server + length, sizeof address->server - length, ":%lu", port);
    address->is_loopback = is_loopback(address->server, length);
    return 0;
}

static char *encode_all_but(char *out, const char *text, const char *kept)
{
    for (; *text; text++)
        out += strchr(kept, *text) ? snprintf(out, 2, "%c", *text)
                                   : snprintf(out, 4, "%%%02X", (uint8_t)*text);
    return out;
}

static char *encode(char *out, const char *text)
{
    return encode_all_but(out, text, WORD "./~");
}

void ucm_s3_list_query(const struct ucm_s3_address *address, uint8_t first_byte, const char *token,
                       char query[UCM_S3_QUERY_BYTES])
{
    char *end = query;
    if (*token) {
        end = encode_all_but(end, "continuation-token=", WORD "=");
        end = encode_all_but(end, token, WORD ".~");
        *end++ = '&';
    }
    end = encode_all_but(end, "list-type=2&prefix=", WORD "=&");
    end = encode_all_but(end, address->path + address->bucket_path_bytes, WORD ".~%");
    snprintf(end, 3, "%02x", first_byte);
}

/* With the right to write, so that a reader never claims another process's dirty records. */
int ucm_s3_identify(const struct ucm_s3_address *address, bool read_only, ucm_id *identity)
{
    struct ucm_field fields[] = {{"s3", address->server, strlen(address->server)},
                                 {"bucket", address->bucket, strlen(address->bucket)},
                                 {"prefix", address->prefix, strlen(address->prefix)},
                                 {"read only", &read_only, sizeof read_only}};
    return ucm_namespace(UCM_HASH_SHA256, fields, UCM_COUNT(fields), identity);
}

static void locate(struct ucm_s3_address *address, bool is_virtual)
{
    snprintf(address->host, sizeof address->host, "%s%s%s", is_virtual ? address->bucket : "",
             is_virtual ? "." : "", address->server);
    char *end = address->path;
    if (!is_virtual)
        end = encode(encode(end, "/"), address->bucket);
    address->bucket_path_bytes = (size_t)(end - address->path) + 1;
    if (*address->prefix)
        end = encode(encode(end, "/"), address->prefix);
    encode(end, "/ucm-v1/");
}

int ucm_s3_address_parse(const struct ucm_s3_config *config, const struct ucm_s3_profile *profile,
                         struct ucm_s3_address *address)
{
    memset(address, 0, sizeof *address);
    const char *region = *config->region ? config->region : profile->region;
    if (strlen(region) >= sizeof address->region || !is_made_of(region, WORD))
        return UCM_FAIL(EINVAL, "s3_region, or else AWS_REGION, must be a name such as us-east-1");
    snprintf(address->region, sizeof address->region, "%s", *region ? region : "us-east-1");

    char amazon[128];
    snprintf(amazon, sizeof amazon, "https://s3.%s.amazonaws.com%s", address->region,
             strncmp(region, "cn-", 3) == 0 ? ".cn" : "");
    const char *endpoint = *config->endpoint ? config->endpoint : profile->endpoint;
    int rc = parse_url(config->url, address);
    if (rc < 0 || (rc = parse_endpoint(*endpoint ? endpoint : amazon, address)) < 0)
        return rc;

    if (config->addressing == UCM_S3_VIRTUAL &&
        (is_numeric(address->server) || !is_made_of(address->bucket, LOWER "-.")))
        return UCM_FAIL(EINVAL,
                        "s3_addressing is virtual, but the bucket and %s make no host "
                        "name: use path",
                        address->server);
    /* Amazon's certificate does not cover a bucket with a dot. */
    bool suits_amazon = !*endpoint && is_made_of(address->bucket, LOWER "-");
    locate(address,
           config->addressing == UCM_S3_AUTO ? suits_amazon : config->addressing == UCM_S3_VIRTUAL);
    return 0;
}
