#include "tier/s3/notes.h"

#include <stdio.h>

int ucm_s3_get_note(struct ucm_s3_client *client, const char *name, char *content, size_t room,
                    int64_t deadline)
{
    struct ucm_s3_request request = {.method = UCM_HTTP_GET, .end = room};
    request.page = content;
    snprintf(request.name.text, sizeof request.name.text, "%s", name);
    int rc = ucm_s3_client_run(client, &request, 1, deadline);
    if (rc < 0 || ucm_s3_is_success(&request.response))
        return rc < 0 ? rc : (int)request.next;
    /* S3 denies an absent object to those who may not list the bucket. */
    if (request.response.status == UCM_S3_NOT_FOUND || ucm_s3_is_denied(&request.response))
        return 0;
    return ucm_s3_explain(ucm_s3_client_address(client), &request.response);
}

int ucm_s3_put_note(struct ucm_s3_client *client, const char *name, const char *content,
                    size_t bytes, int64_t deadline)
{
    struct ucm_record note = {&(struct iovec){(void *)content, bytes}, 1, bytes};
    struct ucm_s3_request request = {.method = UCM_HTTP_PUT, .upload = &note};
    snprintf(request.name.text, sizeof request.name.text, "%s", name);
    int rc = ucm_s3_client_run(client, &request, 1, deadline);
    if (rc < 0 || ucm_s3_is_success(&request.response))
        return rc;
    return ucm_s3_explain(ucm_s3_client_address(client), &request.response);
}
