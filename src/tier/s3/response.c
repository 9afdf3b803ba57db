#include "tier/s3/response.h"

#include "base/error.h"
#include "base/util.h"

#include <stdlib.h>
#include <strings.h>

#define WORD "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_"

static const char *after(const char *line, const char *start)
{
    if (strncasecmp(line, start, strlen(start)) != 0)
        return NULL;
    line += strlen(start);
    return line + strspn(line, " \t");
}

static void copy_word(char *out, size_t room, const char *text)
{
    snprintf(out, room, "%.*s", (int)strspn(text, WORD), text);
}

/* As in "bytes 0-4095/8192". */
static void add_range(struct ucm_s3_response *response, const char *range)
{
    const char *first = after(range, "bytes"), *total = strchr(range, '/');
    if (first && *first >= '0' && *first <= '9')
        response->first_byte = strtoull(first, NULL, 10);
    if (total && total[1] >= '0' && total[1] <= '9')
        response->object_bytes = strtoull(total + 1, NULL, 10);
}

void ucm_s3_response_add_header(struct ucm_s3_response *response, const char *line)
{
    const char *value;
    if (after(line, "HTTP/")) {
        int status = (int)strtol(line + strcspn(line, " "), NULL, 10);
        *response =
            (struct ucm_s3_response){.status = status,
                                     .first_byte = status == UCM_S3_PARTIAL ? UINT64_MAX : 0,
                                     .object_bytes = UINT64_MAX};
    } else if ((value = after(line, "etag:"))) {
        snprintf(response->etag, sizeof response->etag, "%s", value);
    } else if ((value = after(line, "x-amz-bucket-region:"))) {
        copy_word(response->region, sizeof response->region, value);
    } else if ((value = after(line, "content-range:")) && response->status == UCM_S3_PARTIAL) {
        add_range(response, value);
    } else if ((value = after(line, "content-length:")) && response->status != UCM_S3_PARTIAL) {
        response->object_bytes = strtoull(value, NULL, 10);
    }
}

void ucm_s3_response_add_error(struct ucm_s3_response *response, const char *xml)
{
    const char *code = strstr(xml, "<Code>"), *region = strstr(xml, "<Region>");
    if (code)
        copy_word(response->code, sizeof response->code, code + strlen("<Code>"));
    if (region)
        copy_word(response->region, sizeof response->region, region + strlen("<Region>"));
}

static bool has_code(const struct ucm_s3_response *response, const char *code)
{
    return strcmp(response->code, code) == 0;
}

bool ucm_s3_is_denied(const struct ucm_s3_response *response)
{
    return response->status == UCM_S3_FORBIDDEN &&
           (has_code(response, "AccessDenied") || has_code(response, ""));
}

/* Alibaba's OSS gives that code with the status 400. */
bool ucm_s3_is_not_implemented(const struct ucm_s3_response *response)
{
    return response->status == UCM_S3_NOT_IMPLEMENTED || has_code(response, "NotImplemented");
}

static bool is_expired(const struct ucm_s3_response *response)
{
    return has_code(response, "ExpiredToken") || has_code(response, "TokenRefreshRequired") ||
           has_code(response, "SecurityTokenExpired");
}

bool ucm_s3_is_worth_retrying(const struct ucm_s3_response *response)
{
    int status = response->status;
    bool is_out_of_space = status == 507;
    return (status >= 500 && status != UCM_S3_NOT_IMPLEMENTED && !is_out_of_space) ||
           status == 408 || status == 409 || status == 429 || has_code(response, "SlowDown") ||
           has_code(response, "RequestTimeout");
}

int ucm_s3_explain(const struct ucm_s3_address *address, const struct ucm_s3_response *response)
{
    char what[1024];
    snprintf(what, sizeof what, "S3: %s://%s answers %d%s%s for the bucket %s", address->scheme,
             address->server, response->status, *response->code ? " " : "", response->code,
             address->bucket);
    bool is_redirect = response->status / 100 == 3;
    if (response->status >= 500 || ucm_s3_is_worth_retrying(response))
        return UCM_FAIL(EIO, "%s", what);
    if (has_code(response, "RequestTimeTooSkewed"))
        return UCM_FAIL(ETIME, "%s: set this host's clock", what);
    if (is_expired(response))
        return UCM_FAIL(EACCES,
                        "%s: the session token has expired. Renew it, or check the service that "
                        "refreshes it. Keys in variables are renewed only by a restart",
                        what);
    if (has_code(response, "NoSuchBucket"))
        return UCM_FAIL(EINVAL, "%s: create it, or correct s3_url", what);
    if (*response->region && strcmp(response->region, address->region) != 0 &&
        (is_redirect || response->status == UCM_S3_BAD_REQUEST))
        return UCM_FAIL(EINVAL, "%s, which is not in %s: set s3_region to %s", what,
                        address->region, response->region);
    if (is_redirect)
        return UCM_FAIL(EINVAL, "%s, and UCM follows no redirect: check s3_endpoint and s3_region",
                        what);
    if (ucm_s3_is_denied(response))
        return UCM_FAIL(EACCES,
                        "%s: check that the credentials are valid, and allow s3:GetObject, "
                        "s3:PutObject, s3:DeleteObject and s3:ListBucket",
                        what);
    if (response->status == 401 || response->status == UCM_S3_FORBIDDEN ||
        strstr(response->code, "Token"))
        return UCM_FAIL(EACCES,
                        "%s: check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_SESSION_TOKEN, "
                        "or the profile or role that stands for them",
                        what);
    return UCM_FAIL(EINVAL,
                    "%s: check s3_url, s3_endpoint, s3_region, s3_addressing and the credentials",
                    what);
}
