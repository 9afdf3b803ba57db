/* A circuit breaker: it keeps calls away from a tier that costs time and gives nothing.
 *
 * A call that hangs cannot be cancelled. While one has hung past the deadline, every new call fails
 * at once with -ETIMEDOUT, until it returns. A kind of call that keeps failing slowly, as on a soft
 * mount, is bypassed for a cooldown. Quick failures cost nothing, so they trip nothing. */
#ifndef UCM_STORE_BREAKER_H
#define UCM_STORE_BREAKER_H

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

enum ucm_call_kind {
    UCM_CALL_LOOKUP,
    UCM_CALL_READ,
    UCM_CALL_WRITE,
    UCM_CALL_OTHER,
    UCM_CALL_KINDS
};

struct ucm_call {
    enum ucm_call_kind kind;
    struct ucm_call *older;
    int64_t started;
};

struct ucm_breaker {
    const char *tier_name;
    int64_t deadline_ns;
    pthread_mutex_t lock;
    struct ucm_call *calls; /* in flight, newest first */
    struct {
        unsigned slow_failures; /* in a row */
        int64_t cooldown_ends;
    } kinds[UCM_CALL_KINDS];
};

void ucm_breaker_init(struct ucm_breaker *breaker, const char *tier_name, int64_t deadline_ns);
void ucm_breaker_destroy(struct ucm_breaker *breaker);
bool ucm_breaker_is_stalled(struct ucm_breaker *breaker);
bool ucm_breaker_is_cooling_down(struct ucm_breaker *breaker);
/* False while a call is slow, which may be the start of a stall. */
bool ucm_breaker_is_responsive(struct ucm_breaker *breaker);

/* False if the call is not to be made. */
bool ucm_breaker_begin(struct ucm_breaker *breaker, enum ucm_call_kind kind, struct ucm_call *call);
void ucm_breaker_end(struct ucm_breaker *breaker, const struct ucm_call *call, bool failed);

#endif
