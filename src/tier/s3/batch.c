#include "tier/s3/batch.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/sys.h"
#include "base/util.h"
#include "tier/s3/sign.h"

#include <inttypes.h>
#include <stdlib.h>

#define MAX_TRIES 6 /* in a row that bring no byte */
#define FIRST_PAUSE (20 * UCM_MILLISECOND)

struct lane {
    struct ucm_http_call call;
    struct ucm_s3_request *request; /* NULL if it is free */
    bool is_running;
    int64_t resumes_at;
    unsigned failures;
    int refusal; /* of what it received */
    size_t error_bytes;
    char error[1024];
};

static void on_header(struct ucm_http_call *call, const char *line)
{
    ucm_s3_response_add_header(&UCM_CONTAINER(call, struct lane, call)->request->response, line);
}

static bool pass_on(struct lane *lane, const char *data, size_t bytes)
{
    struct ucm_s3_request *request = lane->request;
    if (request->response.first_byte != request->next) {
        lane->refusal =
            UCM_FAIL(EPROTO, "S3: the server does not give the ranges that it is asked");
        return false;
    }
    size_t wanted = ucm_min(bytes, request->end - request->next);
    request->response.first_byte = request->next += wanted;
    lane->failures = 0;
    lane->refusal = request->receive(request, data, wanted);
    return lane->refusal == 0 && wanted == bytes;
}

static bool add_to_page(struct lane *lane, const char *data, size_t bytes)
{
    struct ucm_s3_request *request = lane->request;
    if (bytes > request->end - request->next) {
        lane->refusal = UCM_FAIL(EPROTO, "S3: the server's answer is too long for one page");
        return false;
    }
    memcpy(request->page + request->next, data, bytes);
    request->next += bytes;
    return true;
}

static bool on_body(struct ucm_http_call *call, const char *data, size_t bytes)
{
    struct lane *lane = UCM_CONTAINER(call, struct lane, call);
    if (ucm_s3_is_success(&lane->request->response) && lane->request->page)
        return add_to_page(lane, data, bytes);
    if (ucm_s3_is_success(&lane->request->response))
        return !lane->request->receive || bytes == 0 || pass_on(lane, data, bytes);
    size_t kept = ucm_min(bytes, sizeof lane->error - 1 - lane->error_bytes);
    memcpy(lane->error + lane->error_bytes, data, kept);
    lane->error_bytes += kept;
    return true;
}

static int start(const struct ucm_s3_batch *batch, struct lane *lane, size_t index)
{
    static const char *const methods[] = {"GET", "HEAD", "PUT", "DELETE"};
    const struct ucm_s3_address *address = batch->address;
    struct ucm_s3_request *request = lane->request;
    struct ucm_s3_signature signature;
    const char *lines[UCM_S3_MAX_SIGNED_LINES + 2];
    const char *query = request->query ? request->query : "";
    char path[UCM_S3_PATH_BYTES + sizeof request->name];
    snprintf(path, sizeof path, "%s%s", address->path, request->name.text);
    if (request->query)
        path[address->bucket_path_bytes] = '\0';
    if (request->page)
        request->next = 0;
    int count = ucm_s3_sign(address, &batch->keys, methods[request->method], path, query,
                            &signature, lines);
    if (count < 0)
        return count;
    char range[64], url[sizeof *address + UCM_S3_QUERY_BYTES];
    if (request->receive) {
        snprintf(range, sizeof range, "Range: bytes=%" PRIu64 "-%" PRIu64, request->next,
                 request->end - 1);
        lines[count++] = range;
    }
    if (request->only_if_absent)
        lines[count++] = "If-None-Match: *";
    snprintf(url, sizeof url, "%s://%s%s%s%s", address->scheme, address->host, path,
             *query ? "?" : "", query);
    request->response = (struct ucm_s3_response){0};
    lane->error_bytes = 0;
    lane->call = (struct ucm_http_call){.method = request->method,
                                        .upload = request->upload,
                                        .on_header = on_header,
                                        .on_body = on_body};
    int rc = ucm_http_start(batch->session, index, url, lines, (size_t)count, &lane->call);
    lane->is_running = rc == 0;
    return rc;
}

/* A server may refuse an upload and hang up before it is all sent. */
static bool is_final(const struct lane *lane)
{
    const struct ucm_s3_request *request = lane->request;
    const struct ucm_s3_response *response = &request->response;
    if (!ucm_s3_is_success(response))
        return response->status >= 300 && !ucm_s3_is_worth_retrying(response) &&
               (lane->call.rc == 0 || *response->code ||
                response->status == UCM_S3_PRECONDITION_FAILED);
    if (!request->receive)
        return lane->call.rc == 0;
    return request->next == request->end || request->next >= response->object_bytes;
}

static int give_up(const struct ucm_s3_address *address, const struct lane *lane)
{
    const struct ucm_http_call *call = &lane->call;
    if (call->rc == -EINVAL)
        return UCM_FAIL(EINVAL,
                        "S3: the certificate of %s is refused (%s): use a name that it covers, and "
                        "set AWS_CA_BUNDLE to a PEM file with its authority",
                        address->host, call->failure);
    if (lane->request->response.status >= 300)
        return ucm_s3_explain(address, &lane->request->response);
    return UCM_FAIL(call->rc < 0 ? -call->rc : EIO,
                    "S3: no answer from %s://%s (%s): check s3_endpoint%s", address->scheme,
                    address->host, call->rc < 0 ? call->failure : "it was cut short",
                    address->is_loopback ? "" : ", and any proxy variables");
}

/* Jittered, so that hosts that were refused together do not come back together. */
static int64_t pause_after(unsigned failures)
{
    uint32_t chance = 0;
    ucm_random(&chance, sizeof chance);
    int64_t longest = FIRST_PAUSE << (failures - 1);
    return longest / 2 + chance % (longest / 2);
}

static int end_try(const struct ucm_s3_batch *batch, struct lane *lane, size_t index)
{
    ucm_http_stop(batch->session, index);
    lane->is_running = false;
    lane->error[lane->error_bytes] = '\0';
    ucm_s3_response_add_error(&lane->request->response, lane->error);
    if (lane->refusal < 0)
        return lane->refusal;
    if (is_final(lane)) {
        lane->request = NULL;
        return 0;
    }
    lane->resumes_at = ucm_now() + pause_after(++lane->failures);
    if (lane->call.rc == -EINVAL || lane->failures == MAX_TRIES ||
        lane->resumes_at >= batch->deadline)
        return give_up(batch->address, lane);
    return 0;
}

static int64_t due_at(const struct ucm_s3_batch *batch, const struct lane *lane)
{
    int64_t stalls_at = lane->call.moved_at + batch->timeout_ns;
    if (!lane->is_running)
        return lane->resumes_at;
    return stalls_at < batch->deadline ? stalls_at : batch->deadline;
}

static int start_or_time_out(const struct ucm_s3_batch *batch, struct lane *lane, size_t index)
{
    if (!lane->is_running)
        return start(batch, lane, index);
    lane->call.rc = -ETIMEDOUT;
    snprintf(lane->call.failure, sizeof lane->call.failure, "it timed out");
    return end_try(batch, lane, index);
}

static int drive(const struct ucm_s3_batch *batch, struct lane *lanes, size_t width)
{
    for (size_t begun = 0;;) {
        int64_t now = ucm_now(), wakes_at = INT64_MAX;
        for (size_t i = 0; i < width; i++) {
            struct lane *lane = &lanes[i];
            if (!lane->request && begun < batch->count)
                *lane = (struct lane){.request = &batch->requests[begun++]};
            int rc =
                lane->request && due_at(batch, lane) <= now ? start_or_time_out(batch, lane, i) : 0;
            if (rc < 0)
                return rc;
            if (lane->request && due_at(batch, lane) < wakes_at)
                wakes_at = due_at(batch, lane);
        }
        if (wakes_at == INT64_MAX && begun == batch->count)
            return 0;
        int rc = ucm_http_wait(batch->session, wakes_at == INT64_MAX ? now : wakes_at);
        if (rc >= 0)
            rc = end_try(batch, &lanes[rc], (size_t)rc);
        else if (rc == -EAGAIN)
            rc = 0;
        if (rc < 0)
            return rc;
    }
}

int ucm_s3_batch_run(const struct ucm_s3_batch *batch)
{
    size_t width = ucm_min(batch->lanes, batch->count);
    struct lane *lanes = UCM_SYS_POINTER(calloc, width, sizeof *lanes);
    if (!lanes)
        return UCM_OUT_OF_MEMORY();
    int rc = drive(batch, lanes, width);
    for (size_t i = 0; i < width; i++)
        if (lanes[i].is_running)
            ucm_http_stop(batch->session, i);
    free(lanes);
    return rc;
}
