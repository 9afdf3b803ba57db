/* Finds where a store's records are, as opening it would, but makes and claims nothing. */
#include "base/clock.h"
#include "base/error.h"
#include "base/sys.h"
#include "inspect/scan.h"
#include "python_abi.h"
#include "tier/cache/cache.h"
#include "tier/cache/headroom.h"
#include "tier/file/budget.h"
#include "tier/s3/list.h"
#include "tier/s3/notes.h"
#include "tier/s3/s3.h"
#include "tier/tier.h"
#include "tier/valkey/eviction.h"
#include "tier/valkey/records.h"

#include <stdlib.h>
#include <unistd.h>

#define MAX_LISTED 64

struct ucm_inspection {
    struct ucm_config config;
    size_t configured; /* the pipeline's tiers; other pools follow them */
    size_t count, current;
    struct ucm_tier_info tiers[MAX_LISTED];
    struct ucm_directory directories[UCM_MAX_TIERS];
    ucm_id locations[UCM_MAX_TIERS];
    struct ucm_pool pools[MAX_LISTED];
    struct ucm_s3_source objects;
    struct ucm_valkey_source values;
    bool has_discovered_valkey;
    struct ucm_scan scan;
};

static int describe(struct ucm_inspection *inspection, size_t index)
{
    const struct ucm_config *config = &inspection->config;
    const struct ucm_stage *stage = &config->pipeline.stages[index];
    struct ucm_tier_info *info = &inspection->tiers[index];
    *info = (struct ucm_tier_info){
        .name = stage->name, .medium = UCM_MEDIUM_OTHER, .budget = UCM_DERIVED};
    if (stage->kind == UCM_TIER_S3) {
        info->medium = UCM_MEDIUM_BUCKET;
        info->paths[info->path_count++] = config->s3.url;
    }
    if (stage->kind == UCM_TIER_VALKEY) {
        info->medium = UCM_MEDIUM_VALKEY;
        info->paths[info->path_count++] = config->valkey.url;
        info->paths[info->path_count++] = config->valkey.prefix;
        /* So that a URL with a password is never shown. */
        return ucm_valkey_address_parse(&config->valkey, &(struct ucm_valkey_address){0});
    }
    if (stage->kind == UCM_TIER_CACHE) {
        info->medium = UCM_MEDIUM_POOL;
        info->budget = config->cache_capacity;
        info->paths[info->path_count++] = config->cache_directory;
    }
    if (stage->kind >= UCM_DISK_KINDS)
        return 0;
    const struct ucm_disk_config *disk = &config->disks[stage->kind];
    struct ucm_directory *directory = &inspection->directories[index];
    int rc = ucm_directory_init(directory, &disk->directories, config->share_with_group);
    info->medium = UCM_MEDIUM_DIRECTORY;
    info->budget = disk->capacity;
    info->daily_write_budget = disk->daily_writes;
    for (; info->path_count < directory->root_count; info->path_count++)
        info->paths[info->path_count] = directory->given[info->path_count];
    return rc < 0 ? rc
                  : ucm_directory_identify(directory->given, directory->root_count, &(ucm_id){{0}},
                                           true, &inspection->locations[index]);
}

int ucm_private_inspection_open(const struct ucm_setting *settings, size_t count,
                                struct ucm_inspection **out)
{
    struct ucm_inspection *inspection = UCM_SYS_POINTER(calloc, 1, sizeof *inspection);
    if (!inspection)
        return UCM_OUT_OF_MEMORY();
    pthread_mutex_init(&inspection->scan.lock, NULL);
    pthread_mutex_init(&inspection->values.listing_lock, NULL);
    int rc = ucm_config_parse(settings, count, &inspection->config);
    const struct ucm_pipeline *pipeline = &inspection->config.pipeline;
    for (size_t i = 0; rc == 0 && i < pipeline->count; i++)
        if (pipeline->stages[i].kind != UCM_TIER_EMPTY)
            rc = describe(inspection, inspection->configured++);
    inspection->count = inspection->configured;
    if (rc < 0)
        ucm_private_inspection_close(inspection);
    else
        *out = inspection;
    return rc;
}

static void note_outcome(struct ucm_tier_info *info, int rc)
{
    info->state = rc >= 0 ? UCM_TIER_STATE_PRESENT : UCM_TIER_STATE_FAILED;
    if (rc == -ENOENT)
        info->state = UCM_TIER_STATE_ABSENT;
    else if (rc < 0)
        snprintf(info->failure, sizeof info->failure, "%s", ucm_last_error());
}

/* Gives its identity as a store that writes sees it, and as one that may only read does. */
static int reach_directory(struct ucm_tier_info *info, struct ucm_directory *directory,
                           ucm_id *for_writers, ucm_id *for_readers)
{
    struct ucm_ledger_entry entry = {0};
    struct ucm_ledger_writes writes = {0};
    int found = ucm_directory_find(directory);
    int rc = found < 0 ? found : ucm_ledger_peek(directory, &entry, &writes);
    info->daily_writes = ucm_daily_writes(writes);
    if (rc == 0) {
        info->budget = entry.budget;
        info->origin = entry.origin;
    } else {
        entry.store_id = (ucm_id){{0}};
        info->origin = UCM_ORIGIN_SETTING;
    }
    /* Without the store's id, its pool would be taken for absent. */
    if (found == 0 && rc < 0 && rc != -ENOENT && rc != -EBADMSG)
        found = UCM_FAIL(-rc, "cannot read the ledger in %s (%s): run this as the server's user",
                         directory->roots[0], ucm_strerror(rc));
    note_outcome(info, found);
    info->steps = UCM_FAN_OUT;

    char *const *paths = found < 0 ? directory->given : directory->roots;
    size_t count = directory->root_count;
    rc = ucm_directory_identify(paths, count, &entry.store_id, true, for_writers);
    return rc < 0 ? rc : ucm_directory_identify(paths, count, &entry.store_id, false, for_readers);
}

static int stop_at_first(const struct ucm_s3_object *object, void *state)
{
    (void)object, (void)state;
    return -EEXIST;
}

static int open_client(struct ucm_inspection *inspection)
{
    struct ucm_s3_source *objects = &inspection->objects;
    return objects->client ? 0 : ucm_s3_client_open(&inspection->config, &objects->client);
}

static int reach_bucket(struct ucm_inspection *inspection, struct ucm_tier_info *info,
                        ucm_id *for_writers, ucm_id *for_readers)
{
    const struct ucm_config *config = &inspection->config;
    struct ucm_s3_source *objects = &inspection->objects;
    objects->url = config->s3.url;
    objects->timeout_ns = config->timeout_ms * UCM_MILLISECOND;
    int rc = ucm_s3_open(config, &objects->tier);
    if (rc < 0 || (rc = open_client(inspection)) < 0)
        return rc;
    /* In less time than the caller gives the whole of reaching. */
    rc = ucm_s3_list(objects->client, 0, objects->timeout_ns / 2, stop_at_first, NULL);
    note_outcome(info, rc == 0 || rc == -EEXIST ? 0 : -EIO);
    info->steps = UINT8_MAX + 1;
    *for_writers = objects->tier->identity;
    return ucm_s3_identify(ucm_s3_client_address(objects->client), true, for_readers);
}

static int open_valkey(struct ucm_inspection *inspection)
{
    struct ucm_valkey_source *values = &inspection->values;
    values->url = inspection->config.valkey.url;
    return values->client ? 0 : ucm_valkey_client_open(&inspection->config, &values->client);
}

static int discover_valkey(struct ucm_inspection *inspection)
{
    int rc = open_valkey(inspection);
    if (rc == 0 && !inspection->has_discovered_valkey)
        rc = ucm_valkey_discover(inspection->values.client);
    inspection->has_discovered_valkey = rc == 0;
    return rc;
}

static int reach_valkey(struct ucm_inspection *inspection, struct ucm_tier_info *info,
                        ucm_id *for_writers, ucm_id *for_readers)
{
    int rc = open_valkey(inspection);
    if (rc < 0)
        return rc;
    struct ucm_valkey_client *client = inspection->values.client;
    client->is_observer = true;
    note_outcome(info, discover_valkey(inspection) == 0 ? 0 : -EIO);
    info->steps = UCM_VALKEY_STEPS;
    rc = ucm_valkey_identify(&client->address, false, for_writers);
    return rc < 0 ? rc : ucm_valkey_identify(&client->address, true, for_readers);
}

/* Without connecting, which may write. */
static int identify_other(const struct ucm_config *config, size_t index, ucm_id *identity)
{
    struct ucm_tier *tier = NULL;
    int rc = ucm_lower_tier_open(config, &config->pipeline.stages[index], &tier);
    if (rc < 0)
        return rc;
    *identity = tier->identity;
    tier->ops->close(tier);
    return 0;
}

/* Each bit of `readers` stands for a lower tier that the pool's members may only read. */
static int observe_pool(struct ucm_inspection *inspection, ucm_id (*identities)[2],
                        struct ucm_pool_header *header)
{
    size_t lowers = inspection->configured - 1;
    int rc = -ENOENT;
    for (unsigned readers = 0; readers < 1U << lowers && rc == -ENOENT; readers++) {
        ucm_id below[UCM_MAX_TIERS], name;
        for (size_t i = 0; i < lowers; i++)
            below[i] = identities[1 + i][readers >> i & 1];
        if ((rc = ucm_cache_name(&inspection->config, below, lowers, &name)) < 0)
            break;
        ucm_pool_set_path(inspection->pools, &inspection->config, &name);
        rc = ucm_pool_observe(inspection->pools, header);
    }
    return rc;
}

static void note_pool(struct ucm_tier_info *info, const struct ucm_pool *pool,
                      const struct ucm_pool_header *header, int users)
{
    note_outcome(info, users);
    if (users < 0)
        return;
    if (users == 0)
        info->state = UCM_TIER_STATE_LEFT_OVER;
    info->paths[info->path_count++] = pool->path;
    info->budget = header->budget;
    info->steps = (uint32_t)ucm_divide_up(pool->extents, UCM_SLOTS_PER_STEP);
}

static bool shares_a_location(const struct ucm_inspection *inspection,
                              const struct ucm_pool_header *header)
{
    for (size_t ours = 0; ours < inspection->configured; ours++)
        for (size_t theirs = 0; theirs < UCM_MAX_TIERS; theirs++)
            if (inspection->tiers[ours].medium != UCM_MEDIUM_POOL &&
                ucm_id_equal(&inspection->locations[ours], &header->locations[theirs]))
                return true;
    return false;
}

static int reach_other_pool(int directory, const char *name, void *state)
{
    (void)directory;
    struct ucm_inspection *inspection = state;
    const char *parent = inspection->config.cache_directory;
    if (!ucm_is_pool_name(name))
        return 0;
    if (inspection->count == MAX_LISTED)
        return UCM_FAIL(E2BIG, "%s has too many pools: remove those that are not in use", parent);
    struct ucm_pool *pool = &inspection->pools[inspection->count];
    snprintf(pool->path, sizeof pool->path, "%s/%s", parent, name);
    if (strcmp(pool->path, inspection->pools->path) == 0)
        return 0;
    struct ucm_pool_header header = {0};
    int users = ucm_pool_has_our_layout(name) ? ucm_pool_observe(pool, &header) : -EBADMSG;
    if (users >= 0 && !shares_a_location(inspection, &header)) {
        ucm_pool_stop_observing(pool);
        return 0;
    }
    /* Another user's pool is not part of this store: that user could not have shared its ledger. */
    if (users < 0 && UCM_SYS(access, pool->path, R_OK) < 0)
        return 0;
    struct ucm_tier_info *info = &inspection->tiers[inspection->count++];
    *info =
        (struct ucm_tier_info){"Other Cache", {parent}, 1, UCM_MEDIUM_POOL, .budget = UCM_DERIVED};
    if (users >= 0)
        note_pool(info, pool, &header, users);
    else
        info->paths[info->path_count++] = pool->path;
    return 0;
}

static bool is_observed_pool(const struct ucm_tier_info *info)
{
    return info->medium == UCM_MEDIUM_POOL && info->state >= UCM_TIER_STATE_PRESENT;
}

int ucm_private_inspection_reach(struct ucm_inspection *inspection)
{
    ucm_id identities[UCM_MAX_TIERS][2] = {0};
    int rc = 0;
    for (size_t i = 0; i < inspection->count && rc == 0; i++) {
        struct ucm_tier_info *info = &inspection->tiers[i];
        if (info->medium == UCM_MEDIUM_DIRECTORY) {
            rc = reach_directory(info, &inspection->directories[i], &identities[i][0],
                                 &identities[i][1]);
        } else if (info->medium == UCM_MEDIUM_BUCKET) {
            rc = reach_bucket(inspection, info, &identities[i][0], &identities[i][1]);
        } else if (info->medium == UCM_MEDIUM_VALKEY) {
            rc = reach_valkey(inspection, info, &identities[i][0], &identities[i][1]);
        } else if (info->medium == UCM_MEDIUM_OTHER) {
            rc = identify_other(&inspection->config, i, &identities[i][0]);
            identities[i][1] = identities[i][0];
        }
        if (info->medium != UCM_MEDIUM_DIRECTORY)
            inspection->locations[i] = identities[i][0];
    }
    if (rc < 0)
        return rc;
    if (inspection->configured > 0 && inspection->tiers->medium == UCM_MEDIUM_POOL) {
        struct ucm_pool_header header = {0};
        int users = observe_pool(inspection, identities, &header);
        note_pool(inspection->tiers, inspection->pools, &header, users);
    }
    const char *parent = inspection->config.cache_directory;
    rc = ucm_list_directory(parent, reach_other_pool, inspection);
    if (rc < 0 && rc != -ENOENT && rc != -E2BIG)
        ucm_set_error("cannot list %s (%s): run this as the server's user", parent,
                      ucm_strerror(rc));
    return rc == -ENOENT ? 0 : rc;
}

const struct ucm_tier_info *ucm_private_inspection_tier(const struct ucm_inspection *inspection,
                                                        size_t index)
{
    return index < inspection->count ? &inspection->tiers[index] : NULL;
}

static int remove_below(const struct ucm_scan *scan, const ucm_id *key)
{
    const struct ucm_inspection *inspection = UCM_CONTAINER(scan, struct ucm_inspection, scan);
    bool is_other_pool = inspection->current >= inspection->configured;
    int rc = 0;
    for (size_t i = is_other_pool ? 0 : inspection->current + 1;
         i < inspection->configured && rc == 0; i++) {
        const struct ucm_tier_info *info = &inspection->tiers[i];
        struct ucm_tier *bucket = inspection->objects.tier;
        if (info->state == UCM_TIER_STATE_PRESENT && info->medium == UCM_MEDIUM_DIRECTORY)
            rc = ucm_remove_record_file(&inspection->directories[i], key);
        if (info->state == UCM_TIER_STATE_PRESENT && info->medium == UCM_MEDIUM_BUCKET)
            rc = bucket->ops->remove(bucket, key);
        if (info->state == UCM_TIER_STATE_PRESENT && info->medium == UCM_MEDIUM_VALKEY)
            rc = ucm_valkey_remove(inspection->values.client, key);
    }
    return rc;
}

int ucm_private_inspection_begin(struct ucm_inspection *inspection, size_t index,
                                 const struct ucm_scan_options *options,
                                 struct ucm_scan_result *result)
{
    if (index >= inspection->count || inspection->tiers[index].state < UCM_TIER_STATE_PRESENT)
        return UCM_FAIL(EINVAL, "tier %zu has not been found, so it cannot be scanned", index);
    struct ucm_scan *scan = &inspection->scan;
    int rc = ucm_keyring_read(options->verifies ? inspection->config.encryption_key_file : "",
                              &scan->keyring);
    if (rc < 0)
        return rc;
    inspection->current = index;
    inspection->values.is_listed = false;
    scan->options = options;
    scan->result = result;
    scan->remove_below = remove_below;
    *result = (struct ucm_scan_result){.tenants = scan->tenants};
    size_t cache = inspection->tiers[index].medium == UCM_MEDIUM_POOL ? index : 0;
    scan->pool = is_observed_pool(&inspection->tiers[cache]) ? &inspection->pools[cache] : NULL;
    return options->removes && scan->pool ? ucm_pool_become_member(scan->pool) : 0;
}

void ucm_private_inspection_step(struct ucm_inspection *inspection, uint32_t step)
{
    uint32_t medium = inspection->tiers[inspection->current].medium;
    if (medium == UCM_MEDIUM_POOL)
        ucm_scan_slots(&inspection->scan, step);
    else if (medium == UCM_MEDIUM_BUCKET)
        ucm_scan_objects(&inspection->scan, &inspection->objects, (uint8_t)step);
    else if (medium == UCM_MEDIUM_VALKEY)
        ucm_scan_values(&inspection->scan, &inspection->values, step);
    else
        ucm_scan_bucket(&inspection->scan, &inspection->directories[inspection->current], step);
}

int ucm_private_inspection_erase(struct ucm_inspection *inspection, size_t index,
                                 bool drops_unfinished)
{
    if (index >= inspection->count || inspection->tiers[index].medium != UCM_MEDIUM_POOL)
        return UCM_FAIL(EINVAL, "tier %zu is not a pool", index);
    struct ucm_pool *pool = &inspection->pools[index];
    if (!is_observed_pool(&inspection->tiers[index]))
        return ucm_pool_discard(pool->path);
    int rc = ucm_pool_become_member(pool);
    return rc < 0 ? rc : ucm_pool_erase_unused(pool, drops_unfinished);
}

int ucm_private_inspection_resize(struct ucm_inspection *inspection, size_t index, uint64_t budget)
{
    if (index >= inspection->count || inspection->tiers[index].medium != UCM_MEDIUM_DIRECTORY ||
        inspection->tiers[index].state != UCM_TIER_STATE_PRESENT)
        return UCM_FAIL(EINVAL, "tier %zu is not a directory that has been found", index);
    struct ucm_directory *directory = &inspection->directories[index];
    int rc = ucm_directory_connect(directory);
    if (rc == 0 && (rc = ucm_budget_resize(directory, budget)) < 0)
        ucm_set_error("cannot write the ledger in %s (%s): run this as the server's user",
                      directory->roots[0], ucm_strerror(rc));
    return rc;
}

static bool is_valkey(const struct ucm_inspection *inspection, size_t index)
{
    return index < inspection->count && inspection->tiers[index].medium == UCM_MEDIUM_VALKEY;
}

int ucm_private_inspection_check_valkey(struct ucm_inspection *inspection)
{
    int rc = discover_valkey(inspection);
    for (unsigned slot = 0; slot < UCM_VALKEY_SLOTS && rc == 0; slot++)
        rc = ucm_valkey_check_evicts(inspection->values.client, slot, false);
    return rc;
}

int ucm_private_inspection_get(struct ucm_inspection *inspection, size_t index, const char *name,
                               char *content, size_t room)
{
    if (is_valkey(inspection, index)) {
        int rc = discover_valkey(inspection);
        return rc < 0 ? rc : ucm_valkey_get_note(inspection->values.client, name, content, room);
    }
    int rc = open_client(inspection);
    int64_t deadline = ucm_now() + inspection->config.timeout_ms * UCM_MILLISECOND;
    return rc < 0 ? rc : ucm_s3_get_note(inspection->objects.client, name, content, room, deadline);
}

int ucm_private_inspection_put(struct ucm_inspection *inspection, size_t index, const char *name,
                               const char *content, size_t bytes)
{
    if (is_valkey(inspection, index)) {
        int rc = discover_valkey(inspection);
        return rc < 0 ? rc : ucm_valkey_put_note(inspection->values.client, name, content, bytes);
    }
    int rc = open_client(inspection);
    int64_t deadline = ucm_now() + inspection->config.timeout_ms * UCM_MILLISECOND;
    return rc < 0 ? rc
                  : ucm_s3_put_note(inspection->objects.client, name, content, bytes, deadline);
}

void ucm_private_inspection_close(struct ucm_inspection *inspection)
{
    for (size_t i = 0; i < inspection->count; i++)
        if (is_observed_pool(&inspection->tiers[i]))
            ucm_pool_stop_observing(&inspection->pools[i]);
    for (size_t i = 0; i < inspection->configured; i++)
        ucm_directory_close(&inspection->directories[i]);
    if (inspection->objects.tier)
        inspection->objects.tier->ops->close(inspection->objects.tier);
    if (inspection->objects.client)
        ucm_s3_client_close(inspection->objects.client);
    if (inspection->values.client)
        ucm_valkey_client_close(inspection->values.client);
    free(inspection->values.listing.keys);
    pthread_mutex_destroy(&inspection->values.listing_lock);
    ucm_keyring_erase(&inspection->scan.keyring);
    pthread_mutex_destroy(&inspection->scan.lock);
    free(inspection->scan.namespaces);
    free(inspection);
}
