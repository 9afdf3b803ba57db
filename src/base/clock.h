#ifndef UCM_BASE_CLOCK_H
#define UCM_BASE_CLOCK_H

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

#define UCM_MICROSECOND INT64_C(1000)
#define UCM_MILLISECOND INT64_C(1000000)
#define UCM_SECOND INT64_C(1000000000)
/* A time that is further ahead was read before the wall clock stepped back. */
#define UCM_CLOCK_TOLERANCE (10 * UCM_SECOND)

static inline int64_t ucm_nanoseconds(struct timespec time)
{
    return time.tv_sec * UCM_SECOND + time.tv_nsec;
}

static inline struct timespec ucm_timespec(int64_t ns)
{
    return (struct timespec){.tv_sec = ns / UCM_SECOND, .tv_nsec = ns % UCM_SECOND};
}

static inline int64_t ucm_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return ucm_nanoseconds(now);
}

static inline int64_t ucm_wall_time(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return ucm_nanoseconds(now);
}

static inline void ucm_sleep(int64_t ns)
{
    struct timespec span = ucm_timespec(ns);
    nanosleep(&span, NULL);
}

/* A condition whose deadlines are on the clock of ucm_now. */
static inline void ucm_cond_init(pthread_cond_t *cond)
{
    pthread_condattr_t attr;
    pthread_condattr_init(&attr);
    pthread_condattr_setclock(&attr, CLOCK_MONOTONIC);
    pthread_cond_init(cond, &attr);
    pthread_condattr_destroy(&attr);
}

/* False once the deadline has passed. */
static inline bool ucm_cond_wait_until(pthread_cond_t *cond, pthread_mutex_t *lock,
                                       int64_t deadline)
{
    struct timespec until = ucm_timespec(deadline);
    return pthread_cond_timedwait(cond, lock, &until) == 0;
}

#endif
