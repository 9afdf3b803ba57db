/* Holds a directory to its budget, whoever writes to it, and keeps some of its disk free. */
#ifndef UCM_TIER_FILE_BUDGET_H
#define UCM_TIER_FILE_BUDGET_H

#include "tier/file/ledger.h"

struct ucm_budget;

/* Touches no file. `directory` must outlive the budget. */
int ucm_budget_open(const struct ucm_directory *directory, uint64_t capacity,
                    const cpu_set_t *cores, struct ucm_budget **out);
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

/* Counts, evicts and clears orphaned files in the background. */
void ucm_budget_scan_soon(struct ucm_budget *budget);

/* Watches the disk's free space in the background. Call it a few times a second. */
void ucm_budget_maintain(struct ucm_budget *budget);

/* Charges for an empty file and gives it its full size, so that a scan counts all of it. -EDQUOT if
 * eviction cannot make room in time, and -ENOSPC if it never could. */
int ucm_budget_charge(struct ucm_budget *budget, int fd, uint64_t bytes);

#endif
