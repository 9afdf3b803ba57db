#include "base/log.h"

#include "base/clock.h"
#include "base/log_file.h"
#include "base/util.h"

#include <stdarg.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#define LINE_BYTES 16384
#define LONGEST_END 16

static enum ucm_log_level threshold = UCM_LOG_INFO;
static bool is_json;

static void read_variables(void)
{
    const char *format = getenv("UCM_LOG_FORMAT");
    is_json = format && strcasecmp(format, "json") == 0;
    const char *name = getenv("UCM_LOG_LEVEL");
    if (!name || !*name)
        name = getenv("UC_LOGGER_LEVEL");
    if (!name || !*name)
        name = getenv("UNIFIED_CACHE_LOG_LEVEL");
    if (!name)
        return;
    if (strcasecmp(name, "debug") == 0)
        threshold = UCM_LOG_DEBUG;
    else if (strcasecmp(name, "warning") == 0 || strcasecmp(name, "warn") == 0)
        threshold = UCM_LOG_WARNING;
    else if (strcasecmp(name, "error") == 0 || strcasecmp(name, "critical") == 0)
        threshold = UCM_LOG_ERROR;
}

bool ucm_private_log_wants(enum ucm_log_level level)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_variables);
    return level >= threshold;
}

/* The bytes of the character that starts the text, or 0 if it is not UTF-8. */
static size_t character_bytes(const unsigned char *text)
{
    unsigned lead = text[0], second = text[1];
    size_t bytes = lead < 0x80 ? 1 : lead < 0xC2 ? 0 : lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
    if (lead > 0xF4 || (lead == 0xE0 && second < 0xA0) || (lead == 0xED && second >= 0xA0) ||
        (lead == 0xF0 && second < 0x90) || (lead == 0xF4 && second >= 0x90))
        return 0;
    for (size_t i = 1; i < bytes; i++)
        if ((text[i] & 0xC0) != 0x80)
            return 0;
    return bytes;
}

/* Cuts a message that does not fit, and leaves room for a line's end. */
static size_t append_message(char *line, size_t length, const char *message)
{
    for (const unsigned char *at = (const unsigned char *)message;
         *at && length < LINE_BYTES - LONGEST_END;) {
        size_t bytes = character_bytes(at);
        if (is_json && (bytes == 0 || *at < ' ' || *at == '"' || *at == '\\')) {
            length += (size_t)snprintf(line + length, LONGEST_END, "\\u%04x", bytes ? *at : 0xFFFD);
            at++;
            continue;
        }
        bytes = ucm_max(bytes, 1);
        memcpy(line + length, at, bytes);
        length += bytes;
        at += bytes;
    }
    return length;
}

static size_t compose(char *line, enum ucm_log_level level, const char *message)
{
    static const char *const names[] = {"debug", "info", "warning", "error"};
    struct timespec now = ucm_timespec(ucm_wall_time());
    long milliseconds = now.tv_nsec / UCM_MILLISECOND;
    struct tm local;
    char date[32], zone[8];
    strftime(date, sizeof date, is_json ? "%FT%T" : "%F %T", localtime_r(&now.tv_sec, &local));
    strftime(zone, sizeof zone, "%z", &local);
    int start =
        is_json
            ? snprintf(line, LINE_BYTES,
                       "{\"time\":\"%s.%03ld%.3s:%s\",\"level\":\"%s\",\"pid\":%d,\"message\":\"",
                       date, milliseconds, zone, zone + 3, names[level], (int)getpid())
            : snprintf(line, LINE_BYTES, "[%s.%03ld][UC][%c] ", date, milliseconds, "DIWE"[level]);
    size_t length = append_message(line, (size_t)start, message);
    return length + (size_t)snprintf(line + length, LINE_BYTES - length, is_json ? "\"}\n" : "\n");
}

void ucm_private_log(enum ucm_log_level level, const char *message)
{
    char line[LINE_BYTES];
    size_t length = compose(line, level, message);
    fprintf(stderr, "%.*s", (int)length, line);
    int rc = ucm_log_file_append(line, length);
    if (rc < 0) {
        char warning[256];
        snprintf(warning, sizeof warning, "cannot write the log under UCM_LOG_PATH (%s)",
                 strerror_r(-rc, line, sizeof line));
        length = compose(line, UCM_LOG_WARNING, warning);
        fprintf(stderr, "%.*s", (int)length, line);
    }
}

void ucm_log(enum ucm_log_level level, const char *format, ...)
{
    if (!ucm_private_log_wants(level))
        return;
    char message[2048];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    ucm_private_log(level, message);
}

static _Atomic int64_t limits_reset_at;

void ucm_log_reset_limits(void)
{
    atomic_store(&limits_reset_at, ucm_now());
}

bool ucm_log_is_due(_Atomic int64_t *last)
{
    int64_t now = ucm_now();
    int64_t previous = atomic_load(last);
    if (previous > atomic_load(&limits_reset_at) && now - previous < 10 * UCM_SECOND)
        return false;
    return atomic_compare_exchange_strong(last, &previous, now);
}
