#include "base/log.h"

#include "base/clock.h"
#include "base/util.h"

#include <stdarg.h>
#include <stdlib.h>
#include <strings.h>

static enum ucm_log_level threshold = UCM_LOG_INFO;

static void read_threshold(void)
{
    const char *name = getenv("UC_LOGGER_LEVEL");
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

void ucm_log(enum ucm_log_level level, const char *format, ...)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_threshold);
    if (level < threshold)
        return;

    char message[2048];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);

    struct timespec now = ucm_timespec(ucm_wall_time());
    struct tm local;
    char date[32];
    strftime(date, sizeof date, "%F %T", localtime_r(&now.tv_sec, &local));
    fprintf(stderr, "[%s.%03ld][UC][%c] %s\n", date, now.tv_nsec / UCM_MILLISECOND, "DIWE"[level],
            message);
}

static _Atomic int64_t forgotten_until;

void ucm_log_forget_limits(void)
{
    atomic_store(&forgotten_until, ucm_now());
}

bool ucm_log_is_due(_Atomic int64_t *last)
{
    int64_t now = ucm_now();
    int64_t previous = atomic_load(last);
    if (previous > atomic_load(&forgotten_until) && now - previous < 10 * UCM_SECOND)
        return false;
    return atomic_compare_exchange_strong(last, &previous, now);
}
