/* S3: an object for each record, named as Posix names its files. */
#include "tier/s3/s3.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "base/runs.h"
#include "base/sys.h"
#include "base/util.h"
#include "tier/s3/client.h"

#include <stdlib.h>

/* S3 limits each connection's speed, but a smaller range would spend its time on the first byte. */
#define MIN_RANGE_BYTES (4 * UCM_MIB)
#define LANDING_BYTES (256 * UCM_KIB) /* to be checked while they are in the CPU's cache */

struct s3 {
    struct ucm_tier tier;
    struct ucm_s3_client *client;
    const struct ucm_s3_address *address;
    int64_t timeout_ns;
    enum ucm_log_level start_up_level;
    bool denies_absent; /* as S3 does to those who may not list the bucket */
    _Atomic bool lacks_conditions;
};

static struct s3 *as_s3(struct ucm_tier *tier)
{
    return UCM_CONTAINER(tier, struct s3, tier);
}

static struct ucm_s3_request request_for(enum ucm_http_method method, const ucm_id *key)
{
    struct ucm_s3_request request = {.method = method};
    struct ucm_hex hex = ucm_id_hex(key);
    snprintf(request.name.text, sizeof request.name.text, "%.3s/%s", hex.text, hex.text);
    return request;
}

static int64_t deadline_of(const struct s3 *s3)
{
    return ucm_now() + s3->timeout_ns;
}

/* The store logs only the errno. */
static int logged(int rc)
{
    if (rc < 0)
        UCM_WARN_LIMITED("%s", ucm_last_error());
    return rc;
}

/* 0, -ENOENT, or an error with its message. */
static int presence(const struct s3 *s3, const struct ucm_s3_response *response)
{
    if (response->status == UCM_S3_NOT_FOUND || (s3->denies_absent && ucm_s3_is_denied(response)))
        return -ENOENT;
    return ucm_s3_is_success(response) ? 0 : ucm_s3_explain(s3->address, response);
}

/* The response to a HEAD gives no reason for a refusal, so a GET asks for it. */
static int presence_by_head(const struct s3 *s3, const struct ucm_s3_request *head,
                            int64_t deadline)
{
    int rc = presence(s3, &head->response);
    if (rc == 0 || rc == -ENOENT)
        return rc;
    struct ucm_s3_request get = {.method = UCM_HTTP_GET, .name = {"absent"}};
    bool is_alike = ucm_s3_client_run(s3->client, &get, 1, deadline) == 0 &&
                    get.response.status == head->response.status;
    return ucm_s3_explain(s3->address, is_alike ? &get.response : &head->response);
}

static int s3_lookup(struct ucm_tier *tier, const struct ucm_record_ref *refs, size_t count,
                     bool *found)
{
    struct s3 *s3 = as_s3(tier);
    if (!memchr(found, false, count))
        return 0;
    struct ucm_s3_request *requests = UCM_SYS_POINTER(calloc, count, sizeof *requests);
    if (!requests)
        return UCM_OUT_OF_MEMORY();
    size_t asked = 0;
    for (size_t i = 0; i < count; i++) {
        if (!found[i]) {
            requests[asked] = request_for(UCM_HTTP_HEAD, &refs[i].key);
            requests[asked++].state = &found[i];
        }
    }
    int64_t deadline = deadline_of(s3);
    int rc = ucm_s3_client_run(s3->client, requests, asked, deadline);
    for (size_t i = 0; i < asked; i++) {
        *(bool *)requests[i].state = ucm_s3_is_success(&requests[i].response);
        if (rc == 0 && (rc = presence_by_head(s3, &requests[i], deadline)) == -ENOENT)
            rc = 0;
    }
    free(requests);
    return logged(rc);
}

struct download {
    struct ucm_read *read;
    struct ucm_s3_request ranges[UCM_S3_FEW_LANES];
    struct ucm_runs_cursor cursors[UCM_S3_FEW_LANES];
    size_t count;
    const struct ucm_s3_request *first_unfinished;
    uint64_t reported;
    bool has_etag;
    char etag[sizeof((struct ucm_s3_response *)0)->etag];
    int refusal;
};

static int report_landed(struct download *download, uint64_t least_bytes)
{
    const struct ucm_s3_request *last = &download->ranges[download->count - 1];
    while (download->first_unfinished < last &&
           download->first_unfinished->next == download->first_unfinished->end)
        download->first_unfinished++;
    uint64_t end = download->first_unfinished->next;
    if (end - download->reported < least_bytes)
        return 0;
    download->reported = end;
    return download->read->landed(download->read, end);
}

/* Two hosts' records of the same blocks need not be equal, and a mix of them would pass for damage.
 * If the object is replaced, the one that we began with is gone. */
static int receive(struct ucm_s3_request *range, const char *data, size_t bytes)
{
    struct download *download = range->state;
    if (!download->has_etag)
        memcpy(download->etag, range->response.etag, sizeof download->etag);
    download->has_etag = true;
    if (download->refusal == 0 && strcmp(download->etag, range->response.etag) != 0)
        download->refusal = -ENOENT;
    if (download->refusal < 0)
        return download->refusal;
    ucm_runs_write(&download->cursors[range - download->ranges], data, bytes);
    return download->refusal = report_landed(download, LANDING_BYTES);
}

static void plan(struct download *download, const ucm_id *key, struct ucm_read *read)
{
    uint64_t bytes = ucm_runs_bytes(read->runs, read->run_count);
    size_t count = ucm_min(ucm_max(bytes / MIN_RANGE_BYTES, 1), UCM_S3_FEW_LANES);
    *download = (struct download){.read = read,
                                  .count = count,
                                  .first_unfinished = download->ranges,
                                  .reported = read->offset};
    for (size_t i = 0; i < count; i++) {
        struct ucm_s3_request *range = &download->ranges[i];
        *range = request_for(UCM_HTTP_GET, key);
        range->next = read->offset + bytes * i / count;
        range->end = read->offset + bytes * (i + 1) / count;
        range->receive = receive;
        range->state = download;
        download->cursors[i] = (struct ucm_runs_cursor){read->runs, range->next - read->offset};
    }
}

static int s3_read(struct ucm_tier *tier, const ucm_id *key, struct ucm_read *read)
{
    struct s3 *s3 = as_s3(tier);
    struct download download;
    plan(&download, key, read);
    int rc = ucm_s3_client_run(s3->client, download.ranges, download.count, deadline_of(s3));
    if (download.refusal < 0)
        return download.refusal;
    if (logged(rc) < 0 || (rc = report_landed(&download, 1)) < 0)
        return rc;
    const struct ucm_s3_request *range = download.first_unfinished;
    if (range->next == range->end)
        return 0;
    if (ucm_s3_is_success(&range->response) || range->response.status == UCM_S3_BAD_RANGE)
        return -ENODATA;
    rc = presence(s3, &range->response);
    return rc == -ENOENT ? rc : logged(rc);
}

/* Returns 0 if there is a response; one that found the object there counts as a success. */
static int put(struct s3 *s3, struct ucm_s3_request *request, bool replace, int64_t deadline)
{
    request->method = UCM_HTTP_PUT;
    request->only_if_absent = !replace && !atomic_load(&s3->lacks_conditions);
    int rc = ucm_s3_client_run(s3->client, request, 1, deadline);
    if (rc == 0 && request->only_if_absent && ucm_s3_is_not_implemented(&request->response)) {
        atomic_store(&s3->lacks_conditions, true);
        request->only_if_absent = false;
        rc = ucm_s3_client_run(s3->client, request, 1, deadline);
    }
    bool is_there = ucm_s3_is_success(&request->response) ||
                    request->response.status == UCM_S3_PRECONDITION_FAILED;
    return rc < 0 || is_there ? rc : ucm_s3_explain(s3->address, &request->response);
}

static int s3_write(struct ucm_tier *tier, const struct ucm_record_ref *ref,
                    const struct ucm_record *record, bool replace)
{
    struct s3 *s3 = as_s3(tier);
    int64_t deadline = deadline_of(s3);
    struct ucm_s3_request request = request_for(UCM_HTTP_HEAD, &ref->key);
    if (!replace) {
        int rc = ucm_s3_client_run(s3->client, &request, 1, deadline);
        if (rc < 0 || (rc = presence_by_head(s3, &request, deadline)) != -ENOENT)
            return logged(rc);
    }
    if (tier->read_only)
        return -EROFS;
    request.upload = record;
    return logged(put(s3, &request, replace, deadline));
}

static int s3_remove(struct ucm_tier *tier, const ucm_id *key)
{
    struct s3 *s3 = as_s3(tier);
    struct ucm_s3_request request = request_for(UCM_HTTP_DELETE, key);
    int rc = ucm_s3_client_run(s3->client, &request, 1, deadline_of(s3));
    if (rc == 0 && !ucm_s3_is_success(&request.response) &&
        request.response.status != UCM_S3_NOT_FOUND)
        rc = ucm_s3_explain(s3->address, &request.response);
    return tier->read_only ? rc : logged(rc);
}

/* A GET, because the response to a HEAD gives no reason. */
static int probe_absence(struct s3 *s3, int64_t deadline)
{
    struct ucm_s3_request request = {.method = UCM_HTTP_GET, .name = {"absent"}};
    int rc = ucm_s3_client_run(s3->client, &request, 1, deadline);
    s3->denies_absent = ucm_s3_is_denied(&request.response);
    if (rc < 0 || s3->denies_absent || strcmp(request.response.code, "NoSuchKey") == 0)
        return rc;
    return ucm_s3_explain(s3->address, &request.response);
}

/* A bucket that is full, or that refuses writes, still serves hits. */
static int probe_permissions(struct s3 *s3, int64_t deadline)
{
    static char text[] = "UCM writes and reads this at start, to learn its rights.\n";
    struct ucm_record marker = {&(struct iovec){text, sizeof text - 1}, 1, sizeof text - 1};
    struct ucm_s3_request request = {.name = {"probe"}, .upload = &marker};
    int rc = put(s3, &request, false, deadline);
    if (rc < 0 && request.response.status == 0)
        return rc;
    s3->tier.read_only = ucm_s3_is_denied(&request.response);
    if (!s3->tier.read_only)
        logged(rc);
    bool is_written = rc == 0;

    request.method = UCM_HTTP_GET;
    request.only_if_absent = false;
    rc = ucm_s3_client_run(s3->client, &request, 1, deadline);
    if (rc < 0 || ucm_s3_is_success(&request.response) ||
        request.response.status == UCM_S3_NOT_FOUND)
        return rc;
    /* A lifecycle rule expires the marker too. */
    if (is_written || !s3->denies_absent || !ucm_s3_is_denied(&request.response))
        return ucm_s3_explain(s3->address, &request.response);
    UCM_WARN("S3: cannot tell whether these credentials may read the bucket %s: if nothing hits, "
             "allow s3:GetObject",
             s3->address->bucket);
    return 0;
}

static int s3_connect(struct ucm_tier *tier, ucm_id *identity)
{
    struct s3 *s3 = as_s3(tier);
    const struct ucm_s3_address *address = s3->address;
    int64_t deadline = deadline_of(s3);
    int rc = probe_absence(s3, deadline);
    if (rc < 0 || (rc = probe_permissions(s3, deadline)) < 0)
        return rc;
    ucm_log(tier->read_only ? UCM_LOG_WARNING : s3->start_up_level, "S3: s3://%s/%s at %s://%s%s",
            address->bucket, address->prefix, address->scheme, address->server,
            tier->read_only ? " is read-only: it serves hits and stores nothing" : "");
    return ucm_s3_identify(address, tier->read_only, identity);
}

static void s3_close(struct ucm_tier *tier)
{
    ucm_s3_client_close(as_s3(tier)->client);
    free(as_s3(tier));
}

int ucm_s3_open(const struct ucm_config *config, struct ucm_tier **out)
{
    static const struct ucm_tier_ops ops = {.size = sizeof ops,
                                            .lookup_width = UCM_S3_MANY_LANES,
                                            .reads_in_any_order = true,
                                            .connect = s3_connect,
                                            .lookup = s3_lookup,
                                            .read = s3_read,
                                            .write = s3_write,
                                            .remove = s3_remove,
                                            .close = s3_close};
    struct s3 *s3 = UCM_SYS_POINTER(calloc, 1, sizeof *s3);
    if (!s3)
        return UCM_OUT_OF_MEMORY();
    s3->tier.ops = &ops;
    s3->timeout_ns = config->timeout_ms * UCM_MILLISECOND;
    s3->start_up_level = ucm_start_up_level(config);
    int rc = ucm_s3_client_open(config, &s3->client);
    if (rc < 0) {
        free(s3);
        return rc;
    }
    s3->address = ucm_s3_client_address(s3->client);
    if ((rc = ucm_s3_identify(s3->address, s3->tier.read_only, &s3->tier.identity)) < 0) {
        s3_close(&s3->tier);
        return rc;
    }
    *out = &s3->tier;
    return 0;
}
