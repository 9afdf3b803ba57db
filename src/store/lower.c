#include "store/lower.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"

struct ucm_lower_call {
    struct ucm_lower_call *older;
    int64_t started;
};

void ucm_lower_init(struct ucm_lower *lower, struct ucm_tier *tier, int64_t deadline_ns)
{
    *lower = (struct ucm_lower){.tier = tier, .deadline_ns = deadline_ns};
    pthread_mutex_init(&lower->lock, NULL);
}

void ucm_lower_close(struct ucm_lower *lower)
{
    lower->tier->ops->close(lower->tier);
    pthread_mutex_destroy(&lower->lock);
}

static const char *name_of(const struct ucm_lower *lower)
{
    return ucm_tier_kind_name(lower->tier->kind);
}

bool ucm_lower_is_stalled(struct ucm_lower *lower)
{
    pthread_mutex_lock(&lower->lock);
    const struct ucm_lower_call *oldest = lower->calls;
    while (oldest && oldest->older)
        oldest = oldest->older;
    bool stalled = oldest && ucm_now() - oldest->started > lower->deadline_ns;
    pthread_mutex_unlock(&lower->lock);
    if (stalled)
        UCM_WARN_LIMITED("%s has not answered within timeout_ms: going without it until it does",
                         name_of(lower));
    return stalled;
}

static bool begin(struct ucm_lower *lower, struct ucm_lower_call *call)
{
    if (ucm_lower_is_stalled(lower))
        return false;
    pthread_mutex_lock(&lower->lock);
    *call = (struct ucm_lower_call){.older = lower->calls, .started = ucm_now()};
    lower->calls = call;
    pthread_mutex_unlock(&lower->lock);
    return true;
}

static int end(struct ucm_lower *lower, const struct ucm_lower_call *call, int rc)
{
    pthread_mutex_lock(&lower->lock);
    struct ucm_lower_call **link = &lower->calls;
    while (*link != call)
        link = &(*link)->older;
    *link = call->older;
    pthread_mutex_unlock(&lower->lock);
    return rc;
}

int ucm_lower_lookup(struct ucm_lower *lower, const struct ucm_record_ref *refs, size_t count,
                     bool *found)
{
    struct ucm_lower_call call;
    if (!begin(lower, &call))
        return -ETIMEDOUT;
    int rc = end(lower, &call, lower->tier->ops->lookup(lower->tier, refs, count, found));
    if (rc < 0)
        UCM_WARN_LIMITED("look up error in %s (%s): counted as a miss", name_of(lower),
                         ucm_describe(rc));
    return rc;
}

int ucm_lower_read(struct ucm_lower *lower, const ucm_id *key, struct ucm_read *read)
{
    struct ucm_lower_call call;
    if (!begin(lower, &call))
        return -ETIMEDOUT;
    return end(lower, &call, lower->tier->ops->read(lower->tier, key, read));
}

int ucm_lower_write(struct ucm_lower *lower, const struct ucm_record_ref *ref,
                    const struct ucm_lease *record)
{
    struct ucm_lower_call call;
    if (!begin(lower, &call))
        return -ETIMEDOUT;
    int rc = end(lower, &call, lower->tier->ops->write(lower->tier, ref, record));
    if (rc < 0)
        UCM_WARN_LIMITED("dump kv cache failed in %s (%s): the record is not kept there",
                         name_of(lower), ucm_describe(rc));
    return rc;
}

int ucm_lower_touch(struct ucm_lower *lower, const struct ucm_record_ref *ref)
{
    struct ucm_lower_call call;
    if (!lower->tier->ops->touch)
        return 0;
    if (!begin(lower, &call))
        return -ETIMEDOUT;
    return end(lower, &call, lower->tier->ops->touch(lower->tier, ref));
}

int ucm_lower_remove(struct ucm_lower *lower, const ucm_id *key)
{
    struct ucm_lower_call call;
    if (!begin(lower, &call))
        return -ETIMEDOUT;
    return end(lower, &call, lower->tier->ops->remove(lower->tier, key));
}
