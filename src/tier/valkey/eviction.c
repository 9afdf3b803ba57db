#include "tier/valkey/eviction.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "base/util.h"
#include "tier/valkey/records.h"

#include <stdlib.h>

#define SETTINGS_LIFETIME (2 * UCM_SECOND)
#define GATHERING_TIME UCM_MILLISECOND
/* INFO gives the host's memory, but not a container's limit. */
#define SAFE_BYTES_WITHOUT_LIMIT (UINT64_C(1) << 30)

static uint64_t number_after(const char *text, const char *label)
{
    const char *line = strstr(text, label);
    return line ? strtoull(line + strlen(label), NULL, 10) : 0;
}

int ucm_valkey_check_evicts(struct ucm_valkey_client *client, unsigned slot, bool room_is_enough)
{
    struct ucm_valkey_node *node = atomic_load(&client->slots[slot]);
    if (ucm_now() < atomic_load(&node->evicts_until))
        return 0;
    struct ucm_valkey_command info = {.words = {"INFO", "memory"}};
    int rc = ucm_valkey_ask(client, node, &info);
    if (rc < 0)
        return rc;
    /* A managed server may keep its settings to itself. */
    const char *text = info.reply->type == REDIS_REPLY_STRING ? info.reply->str : "";
    const char *fault = strstr(text, "\nmaxmemory:0\r")                 ? "no maxmemory"
                        : strstr(text, "\nmaxmemory_policy:noeviction") ? "the policy noeviction"
                                                                        : NULL;
    if (ucm_valkey_is_error(&info, "NOPERM") && atomic_load(&node->evicts_until) == 0)
        UCM_WARN_LIMITED("Valkey refuses INFO, so UCM cannot tell whether it evicts: see that it "
                         "has maxmemory, and a maxmemory-policy such as volatile-lru");
    uint64_t limit = number_after(text, "\nmaxmemory:");
    uint64_t safe = limit ? limit / 2 : SAFE_BYTES_WITHOUT_LIMIT;
    bool has_room = number_after(text, "\nused_memory:") < safe;
    ucm_valkey_free_replies(&info, 1);
    if (fault && has_room && room_is_enough)
        return 0;
    if (fault)
        return UCM_FAIL(ENOSPC,
                        "Valkey at %s:%u has %s, so UCM stores nothing once it uses %llu MiB: "
                        "give it maxmemory, and the maxmemory-policy volatile-lru",
                        node->endpoint.host, node->endpoint.port, fault,
                        (unsigned long long)safe >> 20);
    atomic_store(&node->evicts_until, ucm_now() + SETTINGS_LIFETIME);
    return 0;
}

static _Atomic uint64_t *missing_entry(struct ucm_valkey_touches *touches, const ucm_id *key)
{
    return &touches->missing[ucm_id_bucket(key, UCM_VALKEY_MISSING_KEYS)];
}

static uint64_t start_of(const ucm_id *key)
{
    uint64_t start;
    memcpy(&start, key->bytes, sizeof start);
    return start | 1;
}

static bool take_missing(struct ucm_valkey_touches *touches, const ucm_id *key)
{
    return atomic_compare_exchange_strong(missing_entry(touches, key), &(uint64_t){start_of(key)},
                                          0);
}

void ucm_valkey_note_present(struct ucm_valkey_touches *touches, const ucm_id *key)
{
    take_missing(touches, key);
}

static size_t take_queued(struct ucm_valkey_touches *touches, ucm_id *keys, bool drops_the_rest)
{
    pthread_mutex_lock(&touches->lock);
    size_t count = drops_the_rest ? 0 : ucm_min(touches->count, UCM_MAX_LOOKUP_RECORDS);
    touches->count = drops_the_rest ? 0 : touches->count - count;
    memcpy(keys, touches->queued + touches->count, count * sizeof *keys);
    touches->is_posted = count > 0;
    pthread_mutex_unlock(&touches->lock);
    return count;
}

static void send_touches(struct ucm_job *job)
{
    struct ucm_valkey_touches *touches = UCM_CONTAINER(job, struct ucm_valkey_touches, job);
    ucm_id keys[UCM_MAX_LOOKUP_RECORDS];
    int64_t answers[UCM_MAX_LOOKUP_RECORDS];
    ucm_sleep(GATHERING_TIME);
    int rc = 0;
    for (size_t count; (count = take_queued(touches, keys, rc < 0)) > 0;) {
        rc = ucm_valkey_query(touches->client, "TOUCH", keys, count, answers);
        for (size_t i = 0; i < count; i++)
            if (answers[i] == 0)
                atomic_store(missing_entry(touches, &keys[i]), start_of(&keys[i]));
    }
}

int ucm_valkey_touch(struct ucm_valkey_touches *touches, const ucm_id *key)
{
    if (take_missing(touches, key))
        return -ENOENT;
    pthread_mutex_lock(&touches->lock);
    if (touches->count < UCM_VALKEY_QUEUED_TOUCHES)
        touches->queued[touches->count++] = *key;
    if (!touches->is_posted)
        ucm_thread_pool_post(touches->thread, UCM_PRIORITY_NORMAL, &touches->job);
    touches->is_posted = true;
    pthread_mutex_unlock(&touches->lock);
    return 0;
}

int ucm_valkey_touches_open(struct ucm_valkey_touches *touches, struct ucm_valkey_client *client,
                            const cpu_set_t *cores)
{
    touches->client = client;
    touches->job.run = send_touches;
    pthread_mutex_init(&touches->lock, NULL);
    return ucm_thread_pool_start("ucm-touch", 1, cores, &touches->thread);
}

void ucm_valkey_touches_close(struct ucm_valkey_touches *touches)
{
    ucm_thread_pool_free(touches->thread);
    pthread_mutex_destroy(&touches->lock);
}
