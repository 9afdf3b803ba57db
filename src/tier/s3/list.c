#include "tier/s3/list.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/sys.h"
#include "base/util.h"

#include <stdlib.h>

#define PAGE_BYTES (8 * UCM_MIB) /* for a thousand of the longest names, escaped */
#define MAX_TOKEN_BYTES 2048
#define BUCKET_DIGITS 3

struct listing {
    char query[UCM_S3_QUERY_BYTES];
    char token[MAX_TOKEN_BYTES + 1];
    char page[PAGE_BYTES];
};

/* Where an element's text starts, or the empty string. It ends at the next '<'. */
static const char *text_after(const char *xml, const char *tag)
{
    const char *at = strstr(xml, tag);
    return at ? at + strlen(tag) : "";
}

static size_t count_slashes(const char *text, size_t length)
{
    size_t count = 0;
    for (size_t i = 0; i < length; i++)
        count += text[i] == '/';
    return count;
}

/* The server has matched the prefix, which XML may have escaped. So only what follows is read. */
static bool read_key(const struct ucm_s3_address *address, const char *text, ucm_id *key)
{
    char name[sizeof(struct ucm_hex)] = "";
    const char *folder = address->path + address->bucket_path_bytes;
    size_t length = strcspn(text, "<"), digits = sizeof name - 1;
    if (length < digits + BUCKET_DIGITS + 2 ||
        count_slashes(text, length) != count_slashes(folder, strlen(folder)) + 1)
        return false;
    memcpy(name, text + length - digits, digits);
    const char *bucket = text + length - digits - 1 - BUCKET_DIGITS;
    return ucm_id_from_hex(name, key) && bucket[-1] == '/' && bucket[BUCKET_DIGITS] == '/' &&
           memcmp(bucket, name, BUCKET_DIGITS) == 0;
}

/* One that cannot be read is now, so that it never passes for old. */
static int64_t read_time(const char *text)
{
    struct tm utc = {0};
    if (!strptime(text, "%Y-%m-%dT%H:%M:%S", &utc) || utc.tm_year < 70 || utc.tm_year > 300)
        return ucm_wall_time();
    int64_t year = utc.tm_year; /* POSIX's own formula for seconds since the epoch */
    int64_t days =
        utc.tm_yday + (year - 70) * 365 + (year - 69) / 4 - (year - 1) / 100 + (year + 299) / 400;
    return (((days * 24 + utc.tm_hour) * 60 + utc.tm_min) * 60 + utc.tm_sec) * UCM_SECOND;
}

static int fetch_page(struct ucm_s3_client *client, struct listing *listing, uint8_t first_byte,
                      int64_t timeout_ns)
{
    const struct ucm_s3_address *address = ucm_s3_client_address(client);
    ucm_s3_list_query(address, first_byte, listing->token, listing->query);
    struct ucm_s3_request request = {.method = UCM_HTTP_GET,
                                     .query = listing->query,
                                     .page = listing->page,
                                     .end = sizeof listing->page - 1};
    int rc = ucm_s3_client_run(client, &request, 1, ucm_now() + timeout_ns);
    if (rc < 0 || !ucm_s3_is_success(&request.response))
        return rc < 0 ? rc : ucm_s3_explain(address, &request.response);
    listing->page[request.next] = '\0';

    bool has_more = *text_after(listing->page, "<IsTruncated>") == 't';
    const char *token = has_more ? text_after(listing->page, "<NextContinuationToken>") : "";
    size_t length = strcspn(token, "<");
    bool repeats = length == strlen(listing->token) && memcmp(token, listing->token, length) == 0;
    if (!strstr(listing->page, "</ListBucketResult>") ||
        (has_more && (length == 0 || length > MAX_TOKEN_BYTES || repeats)))
        return UCM_FAIL(EPROTO, "S3: %s does not answer as ListObjectsV2 does: check s3_endpoint",
                        address->host);
    snprintf(listing->token, sizeof listing->token, "%.*s", (int)length, token);
    return 0;
}

int ucm_s3_list(struct ucm_s3_client *client, uint8_t first_byte, int64_t timeout_ns,
                int (*visit)(const struct ucm_s3_object *object, void *state), void *state)
{
    struct listing *listing = UCM_SYS_POINTER(malloc, sizeof *listing);
    if (!listing)
        return UCM_OUT_OF_MEMORY();
    *listing->token = '\0';
    int rc;
    do {
        rc = fetch_page(client, listing, first_byte, timeout_ns);
        for (char *entry = listing->page, *end; rc == 0 && (end = strstr(entry, "</Contents>"));
             entry = end + 1) {
            *end = '\0';
            const char *size = text_after(entry, "<Size>");
            struct ucm_s3_object object = {.bytes = strtoull(size, NULL, 10),
                                           .written_at_ns =
                                               read_time(text_after(entry, "<LastModified>"))};
            if (*size &&
                read_key(ucm_s3_client_address(client), text_after(entry, "<Key>"), &object.key))
                rc = visit(&object, state);
        }
    } while (rc == 0 && *listing->token);
    free(listing);
    return rc;
}
