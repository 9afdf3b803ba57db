/* Counts the bytes written to a directory, and holds them to a limit for each day.
 *
 * The ledger has the time until which the writes so far use up the limit. The likelier a record is
 * to hit, the further ahead that time may be when it is written. So when writes are scarce, it
 * stays just too far ahead for the records that are not worth one. Times are by the server's clock.
 */
#ifndef UCM_TIER_FILE_WRITE_BUDGET_H
#define UCM_TIER_FILE_WRITE_BUDGET_H

#include "tier/file/ledger.h"

/* One writer's view. It starts as zeros, and touches no file. */
struct ucm_write_budget {
    uint64_t daily_bytes;        /* 0 is unlimited */
    _Atomic uint64_t unreported; /* written, but not yet in the ledger */
    _Atomic int64_t offered_at;
    /* As last seen in the ledger. */
    _Atomic int64_t paid_until, hour;
    _Atomic uint64_t this_hour, last_hour;
};

/* For a record that was used at this time, and has this chance in 255ths of another use. */
bool ucm_write_budget_admits(struct ucm_write_budget *budget, int64_t used_at_ns, uint8_t chance);
/* The bytes that it allows in this time. */
uint64_t ucm_write_budget_share(const struct ucm_write_budget *budget, int64_t time);
/* With the ledger's lock. */
void ucm_write_budget_report(struct ucm_write_budget *budget, struct ucm_ledger_writes *writes);

/* What a day would add up to, at the rate of the last hour. */
uint64_t ucm_daily_writes(struct ucm_ledger_writes writes);
uint64_t ucm_write_budget_rate(const struct ucm_write_budget *budget);

#endif
