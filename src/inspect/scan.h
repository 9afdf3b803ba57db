/* One scan of one tier. */
#ifndef UCM_INSPECT_SCAN_H
#define UCM_INSPECT_SCAN_H

#include "inspect/types.h"
#include "record/record.h"
#include "tier/cache/pool.h"
#include "tier/file/directory.h"

#define UCM_SLOTS_A_STEP 1024

struct ucm_walk {
    const struct ucm_scan_options *options;
    struct ucm_pool *pool; /* NULL if there is none */
    pthread_mutex_t lock;  /* for the rest */
    struct ucm_findings *findings;
    struct ucm_tally *tallies;
    size_t tally_room;
};

/* ---- walk.c ---- */

/* Counts a record, and removes it, if the options say so. `outcome` is its audit's. */
void ucm_walk_take(struct ucm_walk *walk, struct ucm_source *source,
                   const struct ucm_record_info *header, int outcome, const char *place);
/* Takes a record out of Cache, if there is one and it has it. */
int ucm_walk_uncache(const struct ucm_walk *walk, const ucm_id *key);
/* -EBADMSG if the file ends first. */
int ucm_read_exactly(int fd, void *to, size_t bytes, uint64_t offset);
uint64_t ucm_walk_failures(struct ucm_walk *walk);
/* As in "cannot `action` `place`/`name`"; the name may be empty. */
void ucm_walk_fail(struct ucm_walk *walk, const char *action, const char *place, const char *name,
                   int rc);

/* ---- walk_pool.c ---- */

void ucm_walk_slots(struct ucm_walk *walk, uint32_t step);

/* ---- walk_files.c ---- */

void ucm_walk_bucket(struct ucm_walk *walk, const struct ucm_directory *directory, unsigned bucket);

/* ---- walk_objects.c ---- */

struct ucm_objects {
    const char *url;
    struct ucm_tier *tier;
    struct ucm_s3_client *client;
    int64_t timeout_ns;
};

void ucm_walk_objects(struct ucm_walk *walk, const struct ucm_objects *objects, uint8_t first_byte);

#endif
