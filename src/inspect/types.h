/* Lists, checks and removes what a store holds, without opening it: for the `ucm` command.
 *
 * Only resizing, erasing and a scan that removes change anything. Servers may run meanwhile. */
#ifndef UCM_INSPECT_TYPES_H
#define UCM_INSPECT_TYPES_H

#include "config/config.h"

#define UCM_LISTED_DAMAGE 100
#define UCM_COUNTED_TENANTS 65536

enum ucm_medium {
    UCM_MEDIUM_POOL,
    UCM_MEDIUM_DIRECTORY,
    UCM_MEDIUM_BUCKET,
    UCM_MEDIUM_VALKEY,
    UCM_MEDIUM_OTHER
};

enum ucm_tier_state {
    UCM_TIER_STATE_UNLISTED, /* not reached yet, or a medium that cannot be listed */
    UCM_TIER_STATE_ABSENT,
    UCM_TIER_STATE_FAILED,
    UCM_TIER_STATE_PRESENT,
    UCM_TIER_STATE_LEFT_OVER, /* a pool that no process uses */
};

/* A tier that keeps records, or another pool on this host that may hold copies of them: one that
 * has served one of the same lower tiers, or one that cannot be read, which stays unlisted. */
struct ucm_tier_info {
    const char *name;
    /* Its directories or its URL, as given. Cache has its directory, and once that is reached,
     * also its pool. */
    const char *paths[UCM_MAX_DIRECTORIES];
    uint32_t path_count, medium, state, steps;
    uint64_t budget; /* as set; once reached, as recorded. 0 is unlimited, UCM_DERIVED unknown */
    uint64_t daily_writes, daily_write_budget; /* a directory's rate, and its limit as set */
    uint32_t origin; /* of a directory's budget, once it is reached: enum ucm_budget_origin */
    char failure[1024];
};

struct ucm_tenant_choice {
    ucm_id tenant;
    int64_t
        before_ns; /* its records were created by then, or last used by a request that had come */
};

/* Which records to take, and what to do with them. A record whose header is damaged may belong to
 * any namespace and tenant. One that does not say when it was created goes by its last use. */
struct ucm_scan_options {
    const ucm_id *namespaces;
    size_t namespace_count;
    const struct ucm_tenant_choice *tenants; /* sorted; none: of any tenant */
    size_t tenant_count;
    int64_t used_before_ns, created_before_ns; /* INT64_MAX: of any age */
    bool by_namespace;
    bool only_format_1;
    bool verifies;      /* every checksum, and not only the header's */
    bool only_damaged;  /* removes only the damaged records */
    bool removes;       /* also from Cache, or they would still hit */
    bool removes_below; /* also from the tiers below the one that is scanned */
};

struct ucm_tenant_totals {
    ucm_id tenant;
    uint64_t records, bytes;
};

struct ucm_namespace_totals {
    ucm_id name_space;
    uint64_t records, blocks, bytes;
    int64_t oldest_ns, newest_ns;
};

struct ucm_scan_result {
    struct ucm_namespace_totals *namespaces; /* of intact records; valid until the next scan */
    size_t namespace_count;
    struct ucm_tenant_totals *tenants; /* the same, for the first UCM_COUNTED_TENANTS that it met */
    size_t tenant_count;
    uint64_t format_1; /* taken or not: they name no tenant */
    uint64_t damaged, damaged_bytes;
    uint64_t newer;    /* of a newer format: removed only by last use */
    uint64_t failures; /* records and buckets that could not be read or removed */
    ucm_id damaged_keys[UCM_LISTED_DAMAGE];
    char first_failure[1024];
};

#endif
