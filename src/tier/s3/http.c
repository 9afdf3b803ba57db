#include "tier/s3/http.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/runs.h"
#include "base/sys.h"
#include "base/util.h"

#if __has_include(<curl/curl.h>)

#define CURL_DISABLE_TYPECHECK
#include <curl/curl.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>

#define BUFFER_BYTES (256L * 1024)

#define CURL_CALLS(X)      \
    X(global_init)         \
    X(slist_append)        \
    X(slist_free_all)      \
    X(easy_init)           \
    X(easy_reset)          \
    X(easy_setopt)         \
    X(easy_getinfo)        \
    X(easy_strerror)       \
    X(easy_cleanup)        \
    X(multi_init)          \
    X(multi_setopt)        \
    X(multi_add_handle)    \
    X(multi_remove_handle) \
    X(multi_perform)       \
    X(multi_poll)          \
    X(multi_info_read)     \
    X(multi_cleanup)

static struct curl_calls {
#define MEMBER(name) __typeof__(curl_##name) *(name);
    CURL_CALLS(MEMBER)
} curl;

static char load_failure[256];

struct lane {
    CURL *easy;
    struct curl_slist *headers;
    struct ucm_http_call *call;
    struct ucm_runs_cursor upload;
    size_t unsent_bytes;
    char error[CURL_ERROR_SIZE];
};

struct ucm_http_session {
    const struct ucm_http_options *options;
    CURLM *multi;
    bool has_new_calls;
    size_t lane_count;
    struct lane lanes[];
};

static void load(void)
{
    static const struct {
        const char *name;
        size_t offset;
    } symbols[] = {
#define SYMBOL(name) {"curl_" #name, offsetof(struct curl_calls, name)},
        CURL_CALLS(SYMBOL)};

    void *library = dlopen("libcurl.so.4", RTLD_NOW | RTLD_LOCAL), *symbol = library;
    for (size_t i = 0; i < UCM_COUNT(symbols) && symbol; i++) {
        symbol = dlsym(library, symbols[i].name);
        memcpy((char *)&curl + symbols[i].offset, &symbol, sizeof symbol);
    }
    if (!symbol || curl.global_init(CURL_GLOBAL_DEFAULT) != CURLE_OK)
        snprintf(load_failure, sizeof load_failure, "%s", symbol ? "it fails to start" : dlerror());
}

int ucm_http_load(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    if (*load_failure)
        return UCM_FAIL(EINVAL, "S3 needs libcurl 7.66 or later (%s): install libcurl4",
                        load_failure);
    return 0;
}

struct ucm_http_session *ucm_http_open(const struct ucm_http_options *options, size_t lanes)
{
    struct ucm_http_session *session =
        UCM_SYS_POINTER(calloc, 1, sizeof *session + lanes * sizeof(struct lane));
    if (!session || !(session->multi = UCM_SYS_POINTER(curl.multi_init, ))) {
        free(session);
        return NULL;
    }
    session->options = options;
    session->lane_count = lanes;
    curl.multi_setopt(session->multi, CURLMOPT_MAXCONNECTS, (long)lanes);
    return session;
}

static size_t on_header(const char *data, size_t one, size_t bytes, void *state)
{
    struct ucm_http_call *call = ((struct lane *)state)->call;
    char line[256] = "";
    memcpy(line, data, ucm_min(bytes, sizeof line - 1));
    line[strcspn(line, "\r\n")] = '\0';
    call->moved_at = ucm_now();
    call->on_header(call, line);
    return one * bytes;
}

static size_t on_body(const char *data, size_t one, size_t bytes, void *state)
{
    struct ucm_http_call *call = ((struct lane *)state)->call;
    bool goes_on = call->on_body(call, data, bytes);
    call->moved_at = ucm_now();
    return goes_on ? one * bytes : 0;
}

static size_t on_upload(char *data, size_t one, size_t room, void *state)
{
    struct lane *lane = state;
    size_t bytes = ucm_min(one * room, lane->unsent_bytes);
    ucm_runs_read(&lane->upload, data, bytes);
    lane->unsent_bytes -= bytes;
    lane->call->moved_at = ucm_now();
    return bytes;
}

static int on_socket(void *state, curl_socket_t fd, curlsocktype purpose)
{
    (void)state, (void)purpose;
    UCM_SYS(fcntl, fd, F_SETFD, FD_CLOEXEC);
    return CURL_SOCKOPT_OK;
}

#define SET(option, value) (curl.easy_setopt(lane->easy, CURLOPT_##option, value) == CURLE_OK)

/* HTTP/2 would put all lanes on one connection, and S3 limits the speed of each. */
static bool set_connection(struct lane *lane, const struct ucm_http_options *options)
{
    bool has_own_trust = options->ca_file || options->ca_directory;
    if (has_own_trust)
        (void)SET(CAPATH, options->ca_directory); /* not every TLS library takes one */
    return SET(NOSIGNAL, 1L) && SET(HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1) &&
           SET(TCP_KEEPALIVE, 1L) && SET(SOCKOPTFUNCTION, on_socket) &&
           SET(SUPPRESS_CONNECT_HEADERS, 1L) && (!options->bypasses_proxy || SET(PROXY, "")) &&
           SET(SSL_VERIFYPEER, 1L) && SET(SSL_VERIFYHOST, 2L) &&
           (!has_own_trust || SET(CAINFO, options->ca_file));
}

static bool set_method(struct lane *lane, const struct ucm_http_call *call)
{
    switch (call->method) {
    case UCM_HTTP_GET:
        return SET(BUFFERSIZE, BUFFER_BYTES);
    case UCM_HTTP_HEAD:
        return SET(NOBODY, 1L);
    case UCM_HTTP_PUT:
        lane->upload = (struct ucm_runs_cursor){call->upload->runs, 0};
        lane->unsent_bytes = call->upload->bytes;
        return SET(UPLOAD, 1L) && SET(INFILESIZE_LARGE, (curl_off_t)call->upload->bytes) &&
               SET(READFUNCTION, on_upload) && SET(READDATA, lane) &&
               SET(UPLOAD_BUFFERSIZE, BUFFER_BYTES);
    default:
        return SET(CUSTOMREQUEST, "DELETE");
    }
}

static bool add_header(struct lane *lane, const char *line)
{
    struct curl_slist *longer = UCM_SYS_POINTER(curl.slist_append, lane->headers, line);
    if (longer)
        lane->headers = longer;
    return longer != NULL;
}

int ucm_http_start(struct ucm_http_session *session, size_t index, const char *url,
                   const char *const *header_lines, size_t line_count, struct ucm_http_call *call)
{
    struct lane *lane = &session->lanes[index];
    if (!lane->easy && !(lane->easy = UCM_SYS_POINTER(curl.easy_init, )))
        return UCM_OUT_OF_MEMORY();
    curl.easy_reset(lane->easy);
    lane->call = call;
    call->moved_at = ucm_now();
    bool ok = add_header(lane, "Expect:"); /* which would cost an upload a round trip */
    for (size_t i = 0; i < line_count && ok; i++)
        ok = add_header(lane, header_lines[i]);
    if (ok && set_connection(lane, session->options) && set_method(lane, call) && SET(URL, url) &&
        SET(PATH_AS_IS, 1L) && SET(HTTPHEADER, lane->headers) && SET(USERAGENT, "ucm") &&
        SET(ERRORBUFFER, lane->error) && SET(HEADERFUNCTION, on_header) && SET(HEADERDATA, lane) &&
        SET(WRITEFUNCTION, on_body) && SET(WRITEDATA, lane) &&
        curl.multi_add_handle(session->multi, lane->easy) == CURLM_OK) {
        session->has_new_calls = true;
        return 0;
    }
    ucm_http_stop(session, index);
    return UCM_FAIL(ENOMEM, "libcurl cannot set up a request");
}

/* libcurl's fuller messages may quote a proxy's address, and so its password. */
static void conclude(struct lane *lane, CURLcode result)
{
    struct ucm_http_call *call = lane->call;
    long cause = 0;
    curl.easy_getinfo(lane->easy, CURLINFO_OS_ERRNO, &cause);
    call->rc = result == CURLE_OK ? 0 : -ECONNRESET;
    if (result == CURLE_PEER_FAILED_VERIFICATION || result == CURLE_SSL_CACERT_BADFILE)
        call->rc = -EINVAL;
    else if (result == CURLE_COULDNT_CONNECT || result == CURLE_COULDNT_RESOLVE_HOST)
        call->rc = -EHOSTUNREACH;
    const char *text = call->rc == -EINVAL ? lane->error : curl.easy_strerror(result);
    if (result == CURLE_COULDNT_CONNECT && cause > 0)
        text = ucm_strerror((int)-cause);
    snprintf(call->failure, sizeof call->failure, "%s", text);
}

static int take_ended(struct ucm_http_session *session)
{
    int left;
    const CURLMsg *message = curl.multi_info_read(session->multi, &left);
    for (size_t i = 0; message && i < session->lane_count; i++) {
        if (session->lanes[i].easy == message->easy_handle) {
            conclude(&session->lanes[i], message->data.result);
            return (int)i;
        }
    }
    return -EAGAIN;
}

int ucm_http_wait(struct ucm_http_session *session, int64_t deadline)
{
    int lane = take_ended(session), running;
    if (lane >= 0)
        return lane;
    int64_t wait_ms = (deadline - ucm_now()) / UCM_MILLISECOND + 1;
    CURLMcode code = CURLM_OK;
    if (!session->has_new_calls && wait_ms > 0)
        code =
            curl.multi_poll(session->multi, NULL, 0, (int)ucm_min((uint64_t)wait_ms, 1000), NULL);
    session->has_new_calls = false;
    if (code != CURLM_OK || (code = curl.multi_perform(session->multi, &running)) != CURLM_OK)
        return UCM_FAIL(EIO, "libcurl failed with its multi error %d", (int)code);
    return take_ended(session);
}

void ucm_http_stop(struct ucm_http_session *session, size_t index)
{
    struct lane *lane = &session->lanes[index];
    curl.multi_remove_handle(session->multi, lane->easy);
    curl.slist_free_all(lane->headers);
    lane->headers = NULL;
}

/* TLS takes leave of a peer that may have gone, and this may be the host program's thread. */
void ucm_http_close(struct ucm_http_session *session)
{
    sigset_t broken_pipe, previous;
    UCM_SYS(sigemptyset, &broken_pipe);
    UCM_SYS(sigaddset, &broken_pipe, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &broken_pipe, &previous);
    for (size_t i = 0; i < session->lane_count; i++)
        curl.easy_cleanup(session->lanes[i].easy);
    curl.multi_cleanup(session->multi);
    UCM_SYS(sigtimedwait, &broken_pipe, NULL, &(struct timespec){0});
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    free(session);
}

#else

#pragma GCC diagnostic ignored "-Wunused-parameter"

int ucm_http_load(void)
{
    return UCM_FAIL(EINVAL, "this UCM was built without libcurl's header, which S3 needs: install "
                            "libcurl4-openssl-dev, and build it again");
}

struct ucm_http_session *ucm_http_open(const struct ucm_http_options *options, size_t lanes)
{
    return NULL;
}

int ucm_http_start(struct ucm_http_session *session, size_t index, const char *url,
                   const char *const *header_lines, size_t line_count, struct ucm_http_call *call)
{
    return -ENOSYS;
}

int ucm_http_wait(struct ucm_http_session *session, int64_t deadline)
{
    return -ENOSYS;
}

void ucm_http_stop(struct ucm_http_session *session, size_t index)
{
}

void ucm_http_close(struct ucm_http_session *session)
{
}

#endif
