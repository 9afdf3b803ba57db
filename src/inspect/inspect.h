/* Lists, checks and removes what a store holds, without opening it: for the `ucm` command.
 *
 * Only resizing and an errand that removes change anything. Servers may use the store meanwhile.
 */
#ifndef UCM_INSPECT_INSPECT_H
#define UCM_INSPECT_INSPECT_H

#include "base/config.h"

#define UCM_LISTED_DAMAGE 100

struct ucm_inspection;

enum ucm_medium { UCM_MEDIUM_POOL, UCM_MEDIUM_DIRECTORY, UCM_MEDIUM_BUCKET, UCM_MEDIUM_OTHER };

enum ucm_place_state {
    UCM_PLACE_UNLISTED, /* not reached yet, or a medium that cannot be listed */
    UCM_PLACE_ABSENT,
    UCM_PLACE_FAILED,
    UCM_PLACE_PRESENT,
    UCM_PLACE_LEFT_OVER, /* a pool that no process uses */
};

/* A tier that keeps records. After those come the other pools on this host that may hold some: a
 * pool that is unlisted cannot be read, and the rest have served one of the same lower tiers. */
struct ucm_place {
    const char *tier;
    /* Its directories or its bucket, as given. Cache has its directory, and once that is reached,
     * also its pool. */
    const char *paths[UCM_MAX_DIRECTORIES];
    uint32_t path_count, medium, state, steps;
    uint64_t budget; /* as set; once reached, as recorded. 0 is unlimited, UCM_DERIVED unknown */
    uint32_t origin; /* of a directory's budget, once it is reached: enum ucm_origin */
    char failure[1024];
};

/* Which records to take, and what to do with them. A record whose header is damaged may belong to
 * any namespace. */
struct ucm_errand {
    const ucm_id *namespaces;
    size_t namespace_count;
    int64_t used_before_ns; /* INT64_MAX: of any age */
    bool by_namespace;
    bool verifies;     /* every sum, and not only the header's */
    bool only_damaged; /* are removed */
    bool removes;      /* from Cache too, or they would still hit */
};

struct ucm_tally {
    ucm_id name_space;
    uint64_t records, blocks, bytes;
    int64_t oldest_ns, newest_ns;
};

struct ucm_findings {
    struct ucm_tally *tallies; /* of sound records; valid until the next walk begins */
    size_t tally_count;
    uint64_t damaged, damaged_bytes;
    uint64_t newer;    /* of a newer format: never removed by namespace, or as damaged */
    uint64_t failures; /* records and buckets that could not be read or removed */
    ucm_id damaged_keys[UCM_LISTED_DAMAGE];
    char first_failure[1024];
};

/* Only reads the settings, which must outlive it. */
UCM_API int ucm_private_inspection_open(const struct ucm_setting *settings, size_t count,
                                        struct ucm_inspection **out);
/* Finds each place's state, once. Fails only for a mistake in the settings. May hang in a mount. */
UCM_API int ucm_private_inspection_reach(struct ucm_inspection *inspection);
/* NULL past the last. */
UCM_API const struct ucm_place *
ucm_private_inspection_place(const struct ucm_inspection *inspection, size_t index);
/* Begins a walk through a place that is there. Both structs must outlive the walk. */
UCM_API int ucm_private_inspection_begin(struct ucm_inspection *inspection, size_t index,
                                         const struct ucm_errand *errand,
                                         struct ucm_findings *findings);
/* Takes one of the place's steps. They may run in any order, on many threads at once. */
UCM_API void ucm_private_inspection_step(struct ucm_inspection *inspection, uint32_t step);
/* After a walk that removes from every place: overwrites what a pool has left of any record that it
 * no longer holds. A pool that cannot be read is removed instead. */
UCM_API int ucm_private_inspection_erase(struct ucm_inspection *inspection, size_t index);
/* Sets the budget of a directory that is there, and evicts down to it. */
UCM_API int ucm_private_inspection_resize(struct ucm_inspection *inspection, size_t index,
                                          uint64_t budget);
UCM_API void ucm_private_inspection_close(struct ucm_inspection *inspection);

/* As ucm_available_memory, by which Cache is sized. */
UCM_API uint64_t ucm_private_available_memory(void);

#endif
