#include "store/lower.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "base/metrics.h"
#include "base/sys.h"
#include "base/util.h"
#include "record/compress.h"
#include "record/encryption.h"
#include "tier/tier.h"

#include <stdlib.h>

#define MIN_CONNECT_TIMEOUT (2 * UCM_SECOND) /* at start, so that a config error shows */

/* The key of the entry that says that the tier's latest read failed. */
static const ucm_id any_record;

static void run_connection(struct ucm_job *job)
{
    struct ucm_lower *lower = UCM_CONTAINER(job, struct ucm_lower, connection);
    struct ucm_call call;
    ucm_breaker_begin(&lower->breaker, UCM_CALL_OTHER, &call);
    lower->outcome = lower->tier->ops->connect(lower->tier, &lower->identity);
    ucm_breaker_end(&lower->breaker, &call, false);
    snprintf(lower->failure, sizeof lower->failure, "%s", ucm_last_error());
    atomic_store(&lower->connected, lower->outcome == 0);
}

static void warn_unreachable(const struct ucm_lower *lower)
{
    UCM_WARN_LIMITED("going without %s until it can be reached: %s", lower->stage.name,
                     lower->failure);
}

int ucm_lower_open(struct ucm_lower *lower, struct ucm_tier *tier, const struct ucm_stage *stage,
                   const struct ucm_config *config)
{
    int64_t deadline_ns = config->timeout_ms * UCM_MILLISECOND;
    *lower = (struct ucm_lower){.tier = tier,
                                .stage = *stage,
                                .identity = tier->identity,
                                .connection.run = run_connection};
    ucm_breaker_init(&lower->breaker, lower->stage.name, deadline_ns);
    atomic_store(&lower->connected, !tier->ops->connect);
    if (!tier->ops->connect)
        return 0;
    int rc = ucm_thread_pool_start("ucm-connect", 1, &config->cores, &lower->connector);
    if (rc < 0)
        return rc;
    ucm_thread_pool_post(lower->connector, UCM_PRIORITY_NORMAL, &lower->connection);
    int64_t timeout = deadline_ns > MIN_CONNECT_TIMEOUT ? deadline_ns : MIN_CONNECT_TIMEOUT;
    if (!ucm_thread_pool_drain(lower->connector, ucm_now() + timeout))
        return 0; /* the breaker will say so */
    if (ucm_is_config_error(lower->outcome))
        return UCM_FAIL(-lower->outcome, "%s", lower->failure);
    if (lower->outcome < 0) {
        warn_unreachable(lower);
        return 0;
    }
    tier->identity = lower->identity;
    ucm_thread_pool_free(lower->connector);
    lower->connector = NULL;
    return 0;
}

void ucm_lower_maintain(struct ucm_lower *lower)
{
    if (lower->tier->ops->maintain && atomic_load(&lower->connected))
        lower->tier->ops->maintain(lower->tier);
    if (!ucm_thread_pool_drain(lower->connector, 0) || atomic_load(&lower->connected))
        return;
    warn_unreachable(lower);
    ucm_thread_pool_post(lower->connector, UCM_PRIORITY_NORMAL, &lower->connection);
}

bool ucm_lower_drain(struct ucm_lower *lower, int64_t deadline)
{
    return ucm_thread_pool_drain(lower->connector, deadline);
}

void ucm_lower_close(struct ucm_lower *lower)
{
    ucm_thread_pool_free(lower->connector);
    lower->tier->ops->close(lower->tier);
    ucm_breaker_destroy(&lower->breaker);
}

bool ucm_lower_is_up(struct ucm_lower *lower)
{
    return !ucm_breaker_is_stalled(&lower->breaker) && atomic_load(&lower->connected);
}

bool ucm_lower_is_bypassed(struct ucm_lower *lower)
{
    return !ucm_lower_is_up(lower) || ucm_breaker_is_cooling_down(&lower->breaker);
}

static bool begin(struct ucm_lower *lower, enum ucm_call_kind kind, struct ucm_call *call)
{
    return atomic_load(&lower->connected) && ucm_breaker_begin(&lower->breaker, kind, call);
}

int ucm_lower_read(struct ucm_lower *lower, const ucm_id *key, struct ucm_read *read)
{
    struct ucm_call call;
    if (!begin(lower, UCM_CALL_READ, &call))
        return -ETIMEDOUT;
    read->refused = false;
    int rc = lower->tier->ops->read(lower->tier, key, read);
    bool failed = rc < 0 && !read->refused && rc != -ENOENT && rc != -ENODATA && rc != -EBADMSG;
    ucm_breaker_end(&lower->breaker, &call, failed);
    ucm_negative_cache_put(&lower->negative_cache, &any_record,
                           failed ? UCM_FAULT_READ_FAILED : UCM_FAULT_NONE);
    if (!failed)
        return rc;
    if (ucm_negative_cache_get(&lower->negative_cache, key) == UCM_FAULT_NONE)
        ucm_negative_cache_put(&lower->negative_cache, key, UCM_FAULT_READ_FAILED);
    UCM_WARN_LIMITED("load kv cache failed: record %s in %s (%s)", ucm_id_hex(key).text,
                     lower->stage.name, ucm_strerror(rc));
    return rc;
}

/* A tier that lists its records but cannot read them would have every hit fail. So after a failed
 * read, a hit counts only once a trial has passed. */
static bool can_read(struct ucm_lower *lower, const ucm_id *key)
{
    if (ucm_negative_cache_get(&lower->negative_cache, &any_record) == UCM_FAULT_NONE)
        return true;
    _Alignas(UCM_IO_ALIGNMENT) uint8_t page[UCM_IO_ALIGNMENT];
    struct ucm_read trial = {.runs = &(struct iovec){page, sizeof page},
                             .run_count = 1,
                             .step_bytes = sizeof page,
                             .landed = ucm_ignore_landed};
    return ucm_lower_read(lower, key, &trial) == 0;
}

/* A lookup that meets a hang gives up far sooner than a load does. */
static bool is_index_trusted(struct ucm_lower *lower)
{
    return atomic_load(&lower->connected) && ucm_breaker_is_responsive(&lower->breaker) &&
           ucm_negative_cache_get(&lower->negative_cache, &any_record) == UCM_FAULT_NONE;
}

void ucm_lower_recall(struct ucm_lower *lower, const struct ucm_record_ref *refs, size_t count,
                      bool *found)
{
    if (!lower->tier->ops->recall || !is_index_trusted(lower))
        return;
    bool found_above[UCM_MAX_LOOKUP_RECORDS];
    memcpy(found_above, found, count * sizeof *found);
    lower->tier->ops->recall(lower->tier, refs, count, found);
    for (size_t i = 0; i < count; i++)
        if (found[i] && !found_above[i])
            found[i] =
                ucm_negative_cache_get(&lower->negative_cache, &refs[i].key) != UCM_FAULT_HIDDEN;
}

int ucm_lower_lookup(struct ucm_lower *lower, const struct ucm_record_ref *refs, size_t count,
                     bool *found)
{
    ucm_lower_recall(lower, refs, count, found);
    struct ucm_call call;
    if (!begin(lower, UCM_CALL_LOOKUP, &call))
        return -ETIMEDOUT;
    bool found_above[UCM_MAX_LOOKUP_RECORDS];
    memcpy(found_above, found, count * sizeof *found);
    int rc = lower->tier->ops->lookup(lower->tier, refs, count, found);
    ucm_breaker_end(&lower->breaker, &call, rc < 0);
    atomic_store(&lower->last_lookup_failed, rc < 0);
    if (rc < 0)
        UCM_WARN_LIMITED("look up error in %s (%s): counted as a miss", lower->stage.name,
                         ucm_strerror(rc));
    for (size_t i = 0; i < count; i++)
        if (found[i] && !found_above[i])
            found[i] =
                ucm_negative_cache_get(&lower->negative_cache, &refs[i].key) != UCM_FAULT_HIDDEN &&
                can_read(lower, &refs[i].key);
    return rc;
}

static struct ucm_record_ref with_bonus(const struct ucm_lower *lower, struct ucm_record_ref ref)
{
    if (lower->bonus)
        ref.rank = ucm_bonus_add(lower->bonus, ref.rank, ref.level);
    return ref;
}

static int write_stored(struct ucm_lower *lower, const struct ucm_record_ref *ref,
                        const struct ucm_record *record)
{
    struct ucm_call call;
    if (!begin(lower, UCM_CALL_WRITE, &call))
        return -ETIMEDOUT;
    bool replace = ucm_negative_cache_get(&lower->negative_cache, &ref->key) != UCM_FAULT_NONE;
    struct ucm_record_ref ranked = with_bonus(lower, *ref);
    int rc = lower->tier->ops->write(lower->tier, &ranked, record, replace);
    ucm_breaker_end(&lower->breaker, &call, rc < 0);
    if (rc == 0 && lower->stage.kind != UCM_TIER_EMPTY)
        ucm_update_metric(UCM_COUNTER, "saved_bytes", lower->stage.name, (double)record->bytes);
    if (replace && (rc == 0 || ucm_is_denial(rc)))
        ucm_negative_cache_put(&lower->negative_cache, &ref->key,
                               rc == 0 ? UCM_FAULT_NONE : UCM_FAULT_HIDDEN);
    if (rc < 0 && !lower->tier->read_only) /* which it said at start */
        UCM_WARN_LIMITED("dump kv cache failed in %s (%s): the record is not kept there",
                         lower->stage.name, ucm_strerror(rc));
    return rc;
}

/* The last step that gives any bytes has those to store. */
static int pack(const struct ucm_lower *lower, const ucm_id *key, struct ucm_record_buffer *record,
                struct iovec steps[2])
{
    int rc = ucm_record_compress(record, key, &steps[0]);
    if (steps[0].iov_base)
        *record =
            (struct ucm_record_buffer){.runs = steps, .run_count = 1, .bytes = steps->iov_len};
    if (rc < 0 || lower->keyring->count == 0)
        return rc;
    rc = ucm_record_encrypt(record, key, lower->keyring, &steps[1]);
    *record =
        (struct ucm_record_buffer){.runs = &steps[1], .run_count = 1, .bytes = steps[1].iov_len};
    return rc;
}

int ucm_lower_write(struct ucm_lower *lower, const struct ucm_record_ref *ref,
                    const struct ucm_record_buffer *raw)
{
    if (!ucm_lower_is_up(lower))
        return -ETIMEDOUT;
    struct iovec steps[2] = {0};
    struct ucm_record_buffer record = *raw;
    int rc = lower->stage.kind == UCM_TIER_EMPTY ? 0 : pack(lower, &ref->key, &record, steps);
    if (rc == 0)
        rc = write_stored(lower, ref,
                          &(struct ucm_record){record.runs, record.run_count, record.bytes});
    else
        UCM_WARN_LIMITED("record %s cannot be compressed or encrypted (%s): it is not kept in %s",
                         ucm_id_hex(&ref->key).text, ucm_strerror(rc), lower->stage.name);
    free(steps[0].iov_base);
    free(steps[1].iov_base);
    return rc;
}

int ucm_lower_touch(struct ucm_lower *lower, const struct ucm_record_ref *ref)
{
    struct ucm_call call;
    if (!lower->tier->ops->touch)
        return 0;
    if (!begin(lower, UCM_CALL_OTHER, &call))
        return -ETIMEDOUT;
    struct ucm_record_ref ranked = with_bonus(lower, *ref);
    int rc = lower->tier->ops->touch(lower->tier, &ranked);
    ucm_breaker_end(&lower->breaker, &call, rc < 0 && rc != -ENOENT);
    return rc;
}

int ucm_lower_remove(struct ucm_lower *lower, const ucm_id *key)
{
    struct ucm_call call;
    int rc = -ETIMEDOUT;
    if (begin(lower, UCM_CALL_OTHER, &call)) {
        rc = lower->tier->ops->remove(lower->tier, key);
        ucm_breaker_end(&lower->breaker, &call, rc < 0);
    }
    ucm_negative_cache_put(&lower->negative_cache, key, rc < 0 ? UCM_FAULT_HIDDEN : UCM_FAULT_NONE);
    return rc;
}
