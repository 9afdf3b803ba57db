#include "tier/bridge.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/runs.h"
#include "base/sys.h"
#include "base/util.h"
#include "tier/tier.h"

#include <stdlib.h>
#include <strings.h>

enum progress { QUEUED, TAKEN, ANSWERED };

/* On its caller's stack. */
struct call {
    struct ucm_bridge_request request;
    enum progress progress;
    pthread_cond_t answered;
    struct call *next;
};

/* A thread that waits for requests, on its own stack. */
struct taker {
    uint32_t kinds;
    pthread_cond_t woken;
    struct taker *next;
};

struct ucm_bridge {
    struct ucm_tier tier;
    char id[64], name[UCM_TIER_NAME_BYTES];
    struct ucm_bridge *next_unclaimed;
    atomic_uint references; /* Python's, and the store's */
    int64_t timeout_ns;

    pthread_mutex_t lock;
    struct call *queue; /* oldest first */
    struct taker *takers;
    bool ended;
};

static pthread_mutex_t unclaimed_lock = PTHREAD_MUTEX_INITIALIZER;
static struct ucm_bridge *unclaimed;

/* The link that points to the call; for NULL, the queue's end. */
static struct call **link_to(struct ucm_bridge *bridge, const struct call *call)
{
    struct call **link = &bridge->queue;
    while (*link != call)
        link = &(*link)->next;
    return link;
}

static void wake_takers(const struct ucm_bridge *bridge, uint32_t kinds)
{
    for (struct taker *taker = bridge->takers; taker; taker = taker->next)
        if (taker->kinds & kinds)
            pthread_cond_signal(&taker->woken);
}

static int ask(struct ucm_tier *tier, struct call *call)
{
    struct ucm_bridge *bridge = UCM_CONTAINER(tier, struct ucm_bridge, tier);
    int64_t deadline = ucm_now() + bridge->timeout_ns;
    ucm_cond_init(&call->answered);
    pthread_mutex_lock(&bridge->lock);
    *link_to(bridge, NULL) = call;
    wake_takers(bridge, call->request.kind);
    for (bool early = true; early && call->progress == QUEUED && !bridge->ended;)
        early = ucm_cond_wait_until(&call->answered, &bridge->lock, deadline);
    if (call->progress == QUEUED) {
        *link_to(bridge, call) = call->next;
        call->request.result = bridge->ended ? -ESHUTDOWN : -ETIMEDOUT;
    }
    while (call->progress == TAKEN)
        pthread_cond_wait(&call->answered, &bridge->lock);
    pthread_mutex_unlock(&bridge->lock);
    pthread_cond_destroy(&call->answered);
    return call->request.result;
}

static int bridge_connect(struct ucm_tier *tier, ucm_id *identity)
{
    (void)identity;
    struct call call = {.request = {.kind = UCM_BRIDGE_CONNECT, .reason = "Python is busy"}};
    int rc = ask(tier, &call);
    return rc < 0 ? UCM_FAIL(-rc, "%.*s", (int)sizeof call.request.reason, call.request.reason) : 0;
}

static int bridge_lookup(struct ucm_tier *tier, const struct ucm_record_ref *refs, size_t count,
                         bool *found)
{
    ucm_id keys[UCM_MAX_LOOKUP_RECORDS];
    bool answers[UCM_MAX_LOOKUP_RECORDS] = {0};
    struct call call = {.request = {.kind = UCM_BRIDGE_LOOKUP, .keys = keys, .found = answers}};
    for (size_t i = 0; i < count; i++)
        if (!found[i])
            keys[call.request.key_count++] = refs[i].key;
    int rc = call.request.key_count > 0 ? ask(tier, &call) : 0;
    for (size_t i = 0, asked = 0; i < count && rc == 0; i++)
        if (!found[i])
            found[i] = answers[asked++];
    return rc;
}

static int bridge_read(struct ucm_tier *tier, const ucm_id *key, struct ucm_read *read)
{
    struct call call = {.request = {.kind = UCM_BRIDGE_READ,
                                    .keys = key,
                                    .key_count = 1,
                                    .runs = read->runs,
                                    .run_count = read->run_count,
                                    .offset = read->offset}};
    int rc = ask(tier, &call);
    if (rc < 0)
        return rc;
    uint64_t wanted = ucm_runs_bytes(read->runs, read->run_count),
             filled = call.request.filled_bytes;
    /* Even a short record is shown: its header tells another shape from damage. */
    rc = read->landed(read, read->offset + ucm_min(filled, wanted));
    return rc == 0 && filled < wanted ? -ENODATA : rc;
}

static int bridge_write(struct ucm_tier *tier, const struct ucm_record_ref *ref,
                        const struct ucm_record *record, bool replace)
{
    struct call call = {.request = {.kind = UCM_BRIDGE_WRITE,
                                    .replace = replace,
                                    .keys = &ref->key,
                                    .key_count = 1,
                                    .runs = record->runs,
                                    .run_count = record->run_count}};
    return ask(tier, &call);
}

static int bridge_remove(struct ucm_tier *tier, const ucm_id *key)
{
    struct call call = {.request = {.kind = UCM_BRIDGE_REMOVE, .keys = key, .key_count = 1}};
    return ask(tier, &call);
}

void ucm_private_bridge_free(struct ucm_bridge *bridge)
{
    if (atomic_fetch_sub(&bridge->references, 1) != 1)
        return;
    pthread_mutex_destroy(&bridge->lock);
    free(bridge);
}

static void bridge_close(struct ucm_tier *tier)
{
    ucm_private_bridge_free(UCM_CONTAINER(tier, struct ucm_bridge, tier));
}

static struct ucm_bridge *claim(const char *id, const char *name)
{
    pthread_mutex_lock(&unclaimed_lock);
    struct ucm_bridge **link = &unclaimed;
    while (*link && (strcmp((*link)->id, id) != 0 || strcasecmp((*link)->name, name) != 0))
        link = &(*link)->next_unclaimed;
    struct ucm_bridge *bridge = *link;
    if (bridge)
        *link = bridge->next_unclaimed;
    pthread_mutex_unlock(&unclaimed_lock);
    return bridge;
}

int ucm_bridge_open(const struct ucm_config *config, const char *name, struct ucm_tier **out)
{
    struct ucm_bridge *bridge = claim(config->bridge_id, name);
    if (!bridge)
        return UCM_FAIL(EINVAL,
                        "%s has only a Python client: open this store through the Python package "
                        "ucm, or take %s out of store_pipeline",
                        name, name);
    atomic_fetch_add(&bridge->references, 1);
    bridge->timeout_ns = config->timeout_ms * UCM_MILLISECOND;
    *out = &bridge->tier;
    return 0;
}

int ucm_private_bridge_create(const char *id, const char *name, const ucm_id *identity,
                              struct ucm_bridge **out)
{
    static const struct ucm_tier_ops ops = {.size = sizeof ops,
                                            .lookup_width = UCM_MAX_LOOKUP_RECORDS,
                                            .reads_in_any_order = true,
                                            .connect = bridge_connect,
                                            .lookup = bridge_lookup,
                                            .read = bridge_read,
                                            .write = bridge_write,
                                            .remove = bridge_remove,
                                            .close = bridge_close};
    struct ucm_bridge *bridge = UCM_SYS_POINTER(calloc, 1, sizeof *bridge);
    if (!bridge)
        return UCM_OUT_OF_MEMORY();
    bridge->tier = (struct ucm_tier){.ops = &ops, .identity = *identity};
    snprintf(bridge->id, sizeof bridge->id, "%s", id);
    snprintf(bridge->name, sizeof bridge->name, "%s", name);
    atomic_init(&bridge->references, 1);
    pthread_mutex_init(&bridge->lock, NULL);
    pthread_mutex_lock(&unclaimed_lock);
    bridge->next_unclaimed = unclaimed;
    unclaimed = bridge;
    pthread_mutex_unlock(&unclaimed_lock);
    *out = bridge;
    return 0;
}

static size_t take_queued(struct ucm_bridge *bridge, uint32_t kinds,
                          struct ucm_bridge_request **requests, size_t max_count)
{
    size_t count = 0;
    for (struct call **link = &bridge->queue; *link && count < max_count;) {
        struct call *call = *link;
        if (call->request.kind & kinds) {
            kinds = call->request.kind;
            call->progress = TAKEN;
            requests[count++] = &call->request;
            *link = call->next;
        } else {
            link = &call->next;
        }
    }
    return count;
}

size_t ucm_private_bridge_take(struct ucm_bridge *bridge, uint32_t kinds,
                               struct ucm_bridge_request **requests, size_t max_count)
{
    struct taker self = {.kinds = kinds};
    ucm_cond_init(&self.woken);
    pthread_mutex_lock(&bridge->lock);
    self.next = bridge->takers;
    bridge->takers = &self;
    size_t count = 0;
    while (!bridge->ended && (count = take_queued(bridge, kinds, requests, max_count)) == 0)
        pthread_cond_wait(&self.woken, &bridge->lock);
    struct taker **link = &bridge->takers;
    while (*link != &self)
        link = &(*link)->next;
    *link = self.next;
    pthread_mutex_unlock(&bridge->lock);
    pthread_cond_destroy(&self.woken);
    return count;
}

void ucm_private_bridge_answer(struct ucm_bridge *bridge,
                               struct ucm_bridge_request *const *requests, size_t count)
{
    pthread_mutex_lock(&bridge->lock);
    for (size_t i = 0; i < count; i++) {
        struct call *call = UCM_CONTAINER(requests[i], struct call, request);
        call->progress = ANSWERED;
        pthread_cond_signal(&call->answered);
    }
    pthread_mutex_unlock(&bridge->lock);
}

void ucm_private_bridge_end(struct ucm_bridge *bridge)
{
    claim(bridge->id, bridge->name); /* if its store failed before it did */
    pthread_mutex_lock(&bridge->lock);
    bridge->ended = true;
    for (struct call *call = bridge->queue; call; call = call->next)
        pthread_cond_signal(&call->answered);
    wake_takers(bridge, UINT32_MAX);
    pthread_mutex_unlock(&bridge->lock);
}
