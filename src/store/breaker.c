#include "store/breaker.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/metrics.h"

#define SLOW (250 * UCM_MILLISECOND)
#define SLOW_FAILURES_TO_TRIP 3
#define COOLDOWN_PER_FAILURE_TIME 4

void ucm_breaker_init(struct ucm_breaker *breaker, const char *tier_name, int64_t deadline_ns)
{
    *breaker = (struct ucm_breaker){.tier_name = tier_name, .deadline_ns = deadline_ns};
    pthread_mutex_init(&breaker->lock, NULL);
    ucm_private_metric(UCM_COUNTER, "failed_calls", tier_name);
}

void ucm_breaker_destroy(struct ucm_breaker *breaker)
{
    pthread_mutex_destroy(&breaker->lock);
}

static int64_t longest_wait(struct ucm_breaker *breaker)
{
    pthread_mutex_lock(&breaker->lock);
    const struct ucm_call *oldest = breaker->calls;
    while (oldest && oldest->older)
        oldest = oldest->older;
    int64_t wait = oldest ? ucm_now() - oldest->started : 0;
    pthread_mutex_unlock(&breaker->lock);
    return wait;
}

bool ucm_breaker_is_responsive(struct ucm_breaker *breaker)
{
    int64_t wait = longest_wait(breaker);
    return wait < SLOW && wait <= breaker->deadline_ns;
}

bool ucm_breaker_is_stalled(struct ucm_breaker *breaker)
{
    bool stalled = longest_wait(breaker) > breaker->deadline_ns;
    if (stalled)
        UCM_WARN_LIMITED("%s has not answered within timeout_ms: going without it until it does",
                         breaker->tier_name);
    return stalled;
}

bool ucm_breaker_is_cooling_down(struct ucm_breaker *breaker)
{
    int64_t now = ucm_now();
    bool is_cooling_down = false;
    pthread_mutex_lock(&breaker->lock);
    for (size_t kind = 0; kind < UCM_CALL_KINDS; kind++)
        is_cooling_down |= now < breaker->kinds[kind].cooldown_ends;
    pthread_mutex_unlock(&breaker->lock);
    return is_cooling_down;
}

bool ucm_breaker_begin(struct ucm_breaker *breaker, enum ucm_call_kind kind, struct ucm_call *call)
{
    if (ucm_breaker_is_stalled(breaker))
        return false;
    pthread_mutex_lock(&breaker->lock);
    *call = (struct ucm_call){.kind = kind, .older = breaker->calls, .started = ucm_now()};
    bool allowed = call->started >= breaker->kinds[kind].cooldown_ends;
    if (allowed)
        breaker->calls = call;
    pthread_mutex_unlock(&breaker->lock);
    return allowed;
}

void ucm_breaker_end(struct ucm_breaker *breaker, const struct ucm_call *call, bool failed)
{
    if (failed)
        ucm_update_metric(UCM_COUNTER, "failed_calls", breaker->tier_name, 1);
    pthread_mutex_lock(&breaker->lock);
    struct ucm_call **link = &breaker->calls;
    while (*link != call)
        link = &(*link)->older;
    *link = call->older;

    int64_t now = ucm_now(), took = now - call->started,
            cooldown = COOLDOWN_PER_FAILURE_TIME * took;
    unsigned *failures = &breaker->kinds[call->kind].slow_failures;
    *failures = failed && took >= SLOW ? *failures + 1 : 0;
    if (cooldown > breaker->deadline_ns)
        cooldown = breaker->deadline_ns;
    breaker->kinds[call->kind].cooldown_ends =
        *failures >= SLOW_FAILURES_TO_TRIP ? now + cooldown : 0;
    pthread_mutex_unlock(&breaker->lock);
}
