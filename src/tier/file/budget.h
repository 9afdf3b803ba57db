/* Holds a directory to its budget, whoever writes to it, and keeps some of its disk free. */
#ifndef UCM_TIER_FILE_BUDGET_H
#define UCM_TIER_FILE_BUDGET_H

#include "tier/file/write_budget.h"

struct ucm_budget;

/* A record that the directory may decline. */
struct ucm_offer {
    int64_t rank; /* with no bonus */
    int64_t lease_ns;
    uint64_t bytes;
    uint32_t owner;
    uint8_t chance; /* of another use, in 255ths */
};

/* Touches no file. `directory` must outlive the budget. */
int ucm_budget_open(const struct ucm_directory *directory, const struct ucm_disk_config *disk,
                    double quota, const cpu_set_t *cores, struct ucm_budget **out);
/* Records the capacity in the directory, unless it is UCM_DERIVED and one is there already, or it
 * would lower or lift one that an operator set. Gives the ledger's entry. If this fails, the first
 * write that reaches the ledger does it. */
int ucm_budget_record(struct ucm_budget *budget, struct ucm_ledger_entry *entry);
/* Records a capacity whatever was there, and evicts down to it after any scan under way. */
int ucm_budget_resize(const struct ucm_directory *directory, uint64_t capacity);
/* False if a scan hangs: the budget, and its directory, must then be left as they are. */
bool ucm_budget_close(struct ucm_budget *budget);

/* In bytes, as last seen in the ledger; 0 if there is none, or none is known. Touches no file. */
uint64_t ucm_budget_limit(const struct ucm_budget *budget);

/* The same for the bytes in use. */
uint64_t ucm_budget_used(const struct ucm_budget *budget);

const struct ucm_write_budget *ucm_budget_writes(const struct ucm_budget *budget);

/* Whether to write a record, whose rank is by the server's clock. It may wait briefly for a scan.
 */
bool ucm_budget_admits(struct ucm_budget *budget, struct ucm_offer offer);
/* After a write, for the tenant's quota. */
void ucm_budget_note_write(struct ucm_budget *budget, uint32_t owner, uint64_t bytes);

/* Counts, evicts and clears orphaned files in the background. */
void ucm_budget_scan_soon(struct ucm_budget *budget);

/* Watches the disk's free space, and reports writes, in the background. Call it a few times a
 * second. */
void ucm_budget_maintain(struct ucm_budget *budget);

/* Charges for an empty file and gives it its full size, so that a scan counts all of it. -EDQUOT if
 * eviction cannot make room in time, -ENOSPC if it never could, and -EBUSY if the ledger
 * stays locked. */
int ucm_budget_charge(struct ucm_budget *budget, int fd, uint64_t bytes, bool is_bucket_new);

#endif
