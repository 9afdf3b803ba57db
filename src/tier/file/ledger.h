/* The file in which all writers of a directory, on any host, keep its budget and their total. */
#ifndef UCM_TIER_FILE_LEDGER_H
#define UCM_TIER_FILE_LEDGER_H

#include "tier/file/lockfile.h"

/* Where a budget came from. Any but the default counts as set by an operator. */
enum ucm_budget_origin {
    UCM_ORIGIN_UNRECORDED,
    UCM_ORIGIN_DEFAULT,
    UCM_ORIGIN_SETTING,
    UCM_ORIGIN_RESIZE
};

struct ucm_ledger_entry {
    char magic[8];
    ucm_id store_id; /* random: a directory that is emptied becomes another store */
    uint64_t budget; /* 0 is unlimited; UCM_DERIVED until one is chosen */
    uint64_t used;   /* an estimate that includes credit, corrected by each scan */
    uint32_t origin;
    uint32_t checksum;
};
_Static_assert(sizeof(struct ucm_ledger_entry) == 48, "a stored format");

/* Follows the entry, where a writer that does not know of it leaves it alone. Zeros will do. */
struct ucm_ledger_writes {
    int64_t paid_until;  /* write_budget.h */
    int64_t leased_rank; /* about the lowest, if the last scan spared records for their leases */
    int64_t hour;        /* since 1970 */
    uint64_t this_hour, last_hour; /* bytes written */
    uint32_t unused, checksum;
};
_Static_assert(sizeof(struct ucm_ledger_writes) == 48, "a stored format");

/* Follows those, in the same way. */
struct ucm_ledger_credit {
    int64_t minute;      /* since 1970, by the server's clock */
    uint64_t bytes[2];   /* credit.h: granted in that minute and the one before, and still held */
    uint32_t writers[2]; /* that asked for it */
    uint32_t scans;      /* finished so far */
    uint32_t checksum;
};
_Static_assert(sizeof(struct ucm_ledger_credit) == 40, "a stored format");

/* One process at a time has the ledger's entry, and one the right to scan and evict. */
struct ucm_ledger_lock {
    int fd;
    struct ucm_lockfile lockfile;
};

struct ucm_ledger {
    struct ucm_ledger_lock lock;
    struct ucm_ledger_entry entry;
    struct ucm_ledger_writes writes;
    struct ucm_ledger_credit credit;
};

/* -EBADMSG unless the bytes begin with an intact entry. */
int ucm_ledger_parse(const void *bytes, size_t count, struct ucm_ledger_entry *entry);

/* Locks the ledger and reads it. One that is missing or damaged reads as new. */
int ucm_ledger_begin(const struct ucm_directory *directory, struct ucm_ledger *ledger);
/* Writes it back and unlocks it. */
int ucm_ledger_commit(struct ucm_ledger *ledger);
/* Takes no lock, and needs no right to write. `writes` may be NULL. */
int ucm_ledger_peek(const struct ucm_directory *directory, struct ucm_ledger_entry *entry,
                    struct ucm_ledger_writes *writes);

/* The lock for scanning and evicting; -EAGAIN if another has it. Its lockfile needs renewing. */
int ucm_ledger_lock_scan(const struct ucm_directory *directory, struct ucm_ledger_lock *scan_lock);
void ucm_ledger_unlock(const struct ucm_ledger_lock *lock);

#endif
