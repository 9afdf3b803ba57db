/* Valkey and Redis: one server, or a cluster. */
#include "tier/valkey/valkey.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "base/sys.h"
#include "base/util.h"
#include "record/header.h"
#include "tier/valkey/eviction.h"
#include "tier/valkey/records.h"

#include <stdlib.h>

/* Without max_age. The volatile policies evict only keys that expire. */
#define DEFAULT_LIFETIME (UCM_SECOND * 86400 * 30)
/* A pipeline has no limit. With this much, a lookup asks about all that it can at once. */
#define LOOKUP_WIDTH (16 * UCM_MAX_LOOKUP_RECORDS)

struct valkey {
    struct ucm_tier tier;
    struct ucm_valkey_client *client;
    int64_t max_age_ns;
    enum ucm_log_level start_up_level;
    struct ucm_valkey_touches touches;
};

static struct valkey *as_valkey(struct ucm_tier *tier)
{
    return UCM_CONTAINER(tier, struct valkey, tier);
}

/* The store logs only the errno. */
static int logged(int rc)
{
    if (rc < 0)
        UCM_WARN_LIMITED("%s", ucm_last_error());
    return rc;
}

static int valkey_lookup(struct ucm_tier *tier, const struct ucm_record_ref *refs, size_t count,
                         bool *found)
{
    struct valkey *valkey = as_valkey(tier);
    ucm_id keys[UCM_MAX_LOOKUP_RECORDS];
    int64_t answers[UCM_MAX_LOOKUP_RECORDS];
    size_t places[UCM_MAX_LOOKUP_RECORDS], asked = 0;
    for (size_t i = 0; i < count; i++) {
        if (!found[i]) {
            keys[asked] = refs[i].key;
            places[asked++] = i;
        }
    }
    if (asked == 0)
        return 0;
    int rc = ucm_valkey_query(valkey->client, "EXISTS", keys, asked, answers);
    for (size_t i = 0; i < asked; i++) {
        found[places[i]] = answers[i] > 0;
        if (answers[i] > 0)
            ucm_valkey_note_present(&valkey->touches, &keys[i]);
    }
    return logged(rc);
}

static int valkey_read(struct ucm_tier *tier, const ucm_id *key, struct ucm_read *read)
{
    int rc = ucm_valkey_read(as_valkey(tier)->client, key, read);
    return read->refused || rc == -ENOENT || rc == -ENODATA ? rc : logged(rc);
}

static int check_evicts(struct valkey *valkey, const char *name, bool room_is_enough)
{
    struct ucm_valkey_key key = ucm_valkey_key(&valkey->client->address, name);
    return ucm_valkey_check_evicts(valkey->client, ucm_valkey_slot(key.text), room_is_enough);
}

/* A record that is stored again, from a tier above, has used up some of max_age. */
static int64_t lifetime_of(const struct valkey *valkey, const struct ucm_record *record)
{
    if (valkey->max_age_ns == 0)
        return DEFAULT_LIFETIME;
    int64_t now = ucm_wall_time(), created = ucm_header_created_at(record->runs->iov_base);
    int64_t left = valkey->max_age_ns - (created > 0 && created < now ? now - created : 0);
    return left > UCM_MILLISECOND ? left : UCM_MILLISECOND;
}

/* Asking first saves the upload of a record that another host has stored. */
static int valkey_write(struct ucm_tier *tier, const struct ucm_record_ref *ref,
                        const struct ucm_record *record, bool replace)
{
    struct valkey *valkey = as_valkey(tier);
    int64_t is_there = 0;
    int rc = ucm_valkey_query(valkey->client, "EXISTS", &ref->key, 1, &is_there);
    if (rc == 0 && (replace || !is_there)) {
        if (tier->read_only)
            return -EROFS;
        if ((rc = check_evicts(valkey, ucm_id_hex(&ref->key).text, true)) == 0)
            rc = ucm_valkey_write(valkey->client, &ref->key, record, replace,
                                  lifetime_of(valkey, record));
    }
    if (rc == 0)
        ucm_valkey_note_present(&valkey->touches, &ref->key);
    return logged(rc);
}

static int valkey_touch(struct ucm_tier *tier, const struct ucm_record_ref *ref)
{
    return tier->read_only ? 0 : ucm_valkey_touch(&as_valkey(tier)->touches, &ref->key);
}

static int valkey_remove(struct ucm_tier *tier, const ucm_id *key)
{
    int rc = ucm_valkey_remove(as_valkey(tier)->client, key);
    return tier->read_only ? rc : logged(rc);
}

/* With XX, the SET stores nothing. A server that refuses writes still serves hits. */
static int probe_permissions(struct valkey *valkey)
{
    struct ucm_valkey_key key = ucm_valkey_key(&valkey->client->address, "probe");
    struct ucm_valkey_command probes[] = {{.words = {"SET", key.text, "", "XX"}},
                                          {.words = {"EXISTS", key.text}},
                                          {.words = {"STRLEN", key.text}},
                                          {.words = {"GET", key.text}},
                                          {.words = {"GETRANGE", key.text, "0", "0"}}};
    int rc = ucm_valkey_run(valkey->client, probes, UCM_COUNT(probes));
    valkey->tier.read_only = ucm_valkey_is_error(probes, "NOPERM");
    for (size_t i = 1; i < UCM_COUNT(probes) && rc == 0; i++)
        if (ucm_valkey_is_error(&probes[i], ""))
            rc = ucm_valkey_expect(&probes[i], REDIS_REPLY_NIL);
    ucm_valkey_free_replies(probes, UCM_COUNT(probes));
    return rc;
}

static int valkey_connect(struct ucm_tier *tier, ucm_id *identity)
{
    struct valkey *valkey = as_valkey(tier);
    const struct ucm_valkey_address *address = &valkey->client->address;
    int rc = ucm_valkey_discover(valkey->client);
    if (rc < 0 || (rc = probe_permissions(valkey)) < 0)
        return rc;
    ucm_log(tier->read_only ? UCM_LOG_WARNING : valkey->start_up_level,
            "Valkey: %s* in the %s at %s:%u%s%s", address->prefix,
            atomic_load(&valkey->client->is_cluster) ? "cluster" : "server", address->seed.host,
            address->seed.port, address->uses_tls ? ", over TLS" : "",
            tier->read_only ? " is read-only: it serves hits and stores nothing" : "");
    if (!tier->read_only)
        logged(check_evicts(valkey, "probe", false));
    return ucm_valkey_identify(address, tier->read_only, identity);
}

static void valkey_close(struct ucm_tier *tier)
{
    struct valkey *valkey = as_valkey(tier);
    ucm_valkey_touches_close(&valkey->touches);
    ucm_valkey_client_close(valkey->client);
    free(valkey);
}

int ucm_valkey_open(const struct ucm_config *config, struct ucm_tier **out)
{
    static const struct ucm_tier_ops ops = {.size = sizeof ops,
                                            .lookup_width = LOOKUP_WIDTH,
                                            .connect = valkey_connect,
                                            .lookup = valkey_lookup,
                                            .read = valkey_read,
                                            .write = valkey_write,
                                            .touch = valkey_touch,
                                            .remove = valkey_remove,
                                            .close = valkey_close};
    struct valkey *valkey = UCM_SYS_POINTER(calloc, 1, sizeof *valkey);
    if (!valkey)
        return UCM_OUT_OF_MEMORY();
    valkey->tier.ops = &ops;
    valkey->max_age_ns = config->max_age_ns;
    valkey->start_up_level = ucm_start_up_level(config);
    int rc = ucm_valkey_client_open(config, &valkey->client);
    if (rc < 0) {
        free(valkey);
        return rc;
    }
    rc = ucm_valkey_touches_open(&valkey->touches, valkey->client, &config->cores);
    if (rc == 0)
        rc = ucm_valkey_identify(&valkey->client->address, false, &valkey->tier.identity);
    if (rc < 0)
        valkey_close(&valkey->tier);
    else
        *out = &valkey->tier;
    return rc;
}
