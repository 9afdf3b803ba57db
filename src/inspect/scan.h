/* One scan of one tier. */
#ifndef UCM_INSPECT_SCAN_H
#define UCM_INSPECT_SCAN_H

#include "base/util.h"
#include "inspect/types.h"
#include "record/audit.h"
#include "tier/cache/pool.h"
#include "tier/file/directory.h"
#include "tier/valkey/list.h"

#define UCM_SLOTS_PER_STEP 1024
#define UCM_VALKEY_STEPS 256
#define UCM_FAILURES_TO_GIVE_UP 32 /* on a remote tier, each may have waited out `timeout_ms` */

struct ucm_scan {
    const struct ucm_scan_options *options;
    int (*remove_below)(const struct ucm_scan *scan, const ucm_id *key);
    struct ucm_keyring keyring; /* empty unless it verifies */
    struct ucm_pool *pool;      /* NULL if there is none */
    pthread_mutex_t lock;       /* for the rest */
    struct ucm_scan_result *result;
    struct ucm_namespace_totals *namespaces;
    size_t namespace_room;
    struct ucm_tenant_totals tenants[UCM_COUNTED_TENANTS]; /* sorted */
};

static inline bool ucm_scan_is_purge(const struct ucm_scan *scan)
{
    return scan->options->removes && !scan->options->only_damaged;
}

/* ---- scan.c ---- */

/* Counts a record, and removes it if the options say so. `outcome` is from ucm_record_audit. */
void ucm_scan_record(struct ucm_scan *scan, struct ucm_record_source *source,
                     const struct ucm_record_info *header, int outcome, const char *location);
/* Takes a record out of Cache, if there is one and it has it. */
int ucm_scan_uncache(const struct ucm_scan *scan, const ucm_id *key);
uint64_t ucm_scan_failures(struct ucm_scan *scan);
/* As in "cannot `action` `location`/`name`"; the name may be empty. */
void ucm_scan_fail(struct ucm_scan *scan, const char *action, const char *location,
                   const char *name, int rc);
void ucm_scan_fail_with(struct ucm_scan *scan, const char *message);

/* The part of a remote record that was fetched last. */
struct ucm_scan_window {
    int (*fetch)(struct ucm_record_source *source, struct ucm_read *read); /* as a tier's read */
    uint8_t *buffer;
    size_t room;
    uint64_t first, end;
};

/* The least has most headers. */
static inline size_t ucm_scan_window_bytes(const struct ucm_scan *scan)
{
    return scan->options->verifies ? 8 * UCM_MIB : 16 * UCM_KIB;
}

/* A source's `read`, in few round trips. */
int ucm_scan_read(struct ucm_scan_window *window, struct ucm_record_source *source, void *to,
                  size_t bytes, uint64_t offset);

/* ---- scan_pool.c ---- */

void ucm_scan_slots(struct ucm_scan *scan, uint32_t step);

/* ---- scan_files.c ---- */

void ucm_scan_bucket(struct ucm_scan *scan, const struct ucm_directory *directory, unsigned bucket);

int ucm_remove_record_file(const struct ucm_directory *directory, const ucm_id *key);

/* ---- scan_objects.c ---- */

struct ucm_s3_source {
    const char *url;
    struct ucm_tier *tier;
    struct ucm_s3_client *client;
    int64_t timeout_ns;
};

void ucm_scan_objects(struct ucm_scan *scan, const struct ucm_s3_source *objects,
                      uint8_t first_byte);

/* ---- scan_valkey.c ---- */

struct ucm_valkey_source {
    const char *url;
    struct ucm_valkey_client *client;
    pthread_mutex_t listing_lock;
    bool is_listed; /* in this scan */
    struct ucm_valkey_listing listing;
};

void ucm_scan_values(struct ucm_scan *scan, struct ucm_valkey_source *values, uint32_t step);

#endif
