#ifndef UCM_BASE_LOG_H
#define UCM_BASE_LOG_H

#include "python_abi.h"

#include <stdatomic.h>

void ucm_log(enum ucm_log_level level, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

bool ucm_log_is_due(_Atomic int64_t *last);
/* Resets the rate limit of every call site, for tests that count lines. */
void ucm_log_reset_limits(void);

#define UCM_INFO(...) ucm_log(UCM_LOG_INFO, __VA_ARGS__)
#define UCM_WARN(...) ucm_log(UCM_LOG_WARNING, __VA_ARGS__)

/* For faults that can hit every record: each call site logs once in ten seconds. */
#define UCM_WARN_LIMITED(...)         \
    do {                              \
        static _Atomic int64_t last_; \
        if (ucm_log_is_due(&last_))   \
            UCM_WARN(__VA_ARGS__);    \
    } while (0)

#endif
