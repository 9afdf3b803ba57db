/* Holds each tenant to its share of a directory's budget.
 *
 * Only a record's header names its tenant, so use is known only at a scan. A writer asks for one
 * whenever it has written a tenth of the quota for one tenant, and a scan evicts a tenant that is
 * over it down to nine tenths. */
#ifndef UCM_TIER_FILE_QUOTA_H
#define UCM_TIER_FILE_QUOTA_H

#include "tier/file/dir_scan.h"

#include <stdatomic.h>

#define UCM_QUOTA_COUNTERS 1024

struct ucm_owned_file {
    ucm_id key;
    int64_t order;
    uint32_t bytes, owner;
};

struct ucm_owned_files {
    struct ucm_owned_file *files;
    size_t count, room;
};

/* Zeros are no quota. */
struct ucm_quota {
    double share;                                 /* 0: there is no quota */
    _Atomic uint64_t written[UCM_QUOTA_COUNTERS]; /* since a scan began; tenants may share one */
    /* For the threads that scan. */
    uint64_t written_before[UCM_QUOTA_COUNTERS];
    pthread_mutex_t lock;                /* for `found` */
    struct ucm_owned_files found, known; /* by the last scan, and sorted: no header is read twice */
};

void ucm_quota_init(struct ucm_quota *quota, double share);

/* How many tenths of its quota this writer has written for the tenant, unseen by any scan. */
uint64_t ucm_quota_unseen_tenths(struct ucm_quota *quota, uint32_t owner, uint64_t limit);
void ucm_quota_note_write(struct ucm_quota *quota, uint32_t owner, uint64_t bytes);

/* Around a scan, even one that another process makes. */
void ucm_quota_begin_scan(struct ucm_quota *quota);
void ucm_quota_end_scan(struct ucm_quota *quota);
/* A ucm_dir_scan's visitor. */
int ucm_quota_visit(void *state, int bucket, const struct ucm_candidate *file, int64_t order);
/* After a run of that scan. Takes what it evicts out of the scan's total and candidates. */
void ucm_quota_evict(struct ucm_quota *quota, struct ucm_dir_scan *scan, uint64_t limit);
void ucm_quota_free(struct ucm_quota *quota);

#endif
