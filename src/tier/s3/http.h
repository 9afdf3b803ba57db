/* HTTP through libcurl, which is opened at run time so that only S3's users need it. */
#ifndef UCM_TIER_S3_HTTP_H
#define UCM_TIER_S3_HTTP_H

#include "ucm/tier.h"

#define UCM_HTTP_MAX_LANES 128

enum ucm_http_method { UCM_HTTP_GET, UCM_HTTP_HEAD, UCM_HTTP_PUT, UCM_HTTP_DELETE };

struct ucm_http_options {
    const char *ca_file, *ca_directory; /* both NULL: libcurl's own */
    bool bypasses_proxy;
};

/* One request and its response. A redirect is never followed. */
struct ucm_http_call {
    enum ucm_http_method method;
    const struct ucm_record *upload;
    void (*on_header)(struct ucm_http_call *call, const char *line);
    bool (*on_body)(struct ucm_http_call *call, const char *data, size_t bytes); /* false: stop */
    int64_t moved_at; /* when a byte last came or went */
    int rc;           /* -EINVAL: the server is not trusted */
    char failure[320];
};

/* Has a number of lanes, each of which runs one call and keeps its connection. For one thread at a
 * time, which must have SIGPIPE blocked, as a thread pool's do; any thread may close it. */
struct ucm_http_session;

/* Before any other call. */
int ucm_http_load(void);
/* The options must outlive it. NULL if memory is short. */
struct ucm_http_session *ucm_http_open(const struct ucm_http_options *options, size_t lanes);
int ucm_http_start(struct ucm_http_session *session, size_t index, const char *url,
                   const char *const *header_lines, size_t line_count, struct ucm_http_call *call);
/* Waits until `deadline` at most, and returns a lane whose call has ended; or else -EAGAIN, which
 * may come early. */
int ucm_http_wait(struct ucm_http_session *session, int64_t deadline);
/* Frees the lane, whether or not its call has ended. */
void ucm_http_stop(struct ucm_http_session *session, size_t index);
void ucm_http_close(struct ucm_http_session *session);

#endif
