#include "tier/file/write_budget.h"

#include "base/clock.h"
#include "base/util.h"

#define HOUR (3600 * UCM_SECOND)
#define DAY (24 * HOUR)
#define MOST_SAVED (HOUR / 2)
#define LEAST_AHEAD (60 * UCM_SECOND) /* for a record that will not hit */
#define MOST_AHEAD (HOUR / 2)         /* for one that is sure to */

bool ucm_write_budget_admits(struct ucm_write_budget *budget, int64_t used_at_ns, uint8_t chance)
{
    atomic_store(&budget->offered_at, used_at_ns);
    int64_t ahead = LEAST_AHEAD + (MOST_AHEAD - LEAST_AHEAD) / UINT8_MAX * chance;
    int64_t paid_until = atomic_load(&budget->paid_until);
    return budget->daily_bytes == 0 || paid_until <= used_at_ns + ahead ||
           paid_until > ucm_wall_time() + 2 * DAY; /* the clock stepped back: a write mends it */
}

uint64_t ucm_write_budget_share(const struct ucm_write_budget *budget, int64_t time)
{
    return budget->daily_bytes ? budget->daily_bytes / (uint64_t)(DAY / time) : UINT64_MAX;
}

/* Hand-offs may run up any debt, and the clock may step back: neither counts for more than a day.
 */
static int64_t pay(const struct ucm_write_budget *budget, int64_t paid_until, uint64_t bytes)
{
    int64_t wall = ucm_wall_time(), offered_at = atomic_load(&budget->offered_at);
    int64_t now = offered_at > 0 ? offered_at : wall, latest = (now > wall ? now : wall) + DAY;
    if (paid_until == 0)
        paid_until = now;
    if (paid_until < now - MOST_SAVED)
        paid_until = now - MOST_SAVED;
    double days = (double)bytes / (double)budget->daily_bytes;
    paid_until += days < 1 ? (int64_t)(days * DAY) : DAY;
    return paid_until < latest ? paid_until : latest;
}

/* Another host's clock may be in the next hour already. */
static void move_to_hour(struct ucm_ledger_writes *writes, int64_t hour)
{
    if (hour == writes->hour || hour + 1 == writes->hour)
        return;
    writes->last_hour = hour - 1 == writes->hour ? writes->this_hour : 0;
    writes->this_hour = 0;
    writes->hour = hour;
}

void ucm_write_budget_report(struct ucm_write_budget *budget, struct ucm_ledger_writes *writes)
{
    uint64_t bytes = atomic_exchange(&budget->unreported, 0);
    if (writes->paid_until == 0) /* a ledger that was lost */
        writes->paid_until = atomic_load(&budget->paid_until);
    if (budget->daily_bytes > 0 && bytes > 0)
        writes->paid_until = pay(budget, writes->paid_until, bytes);
    move_to_hour(writes, ucm_wall_time() / HOUR);
    writes->this_hour += bytes;
    atomic_store(&budget->paid_until, writes->paid_until);
    atomic_store(&budget->hour, writes->hour);
    atomic_store(&budget->this_hour, writes->this_hour);
    atomic_store(&budget->last_hour, writes->last_hour);
}

uint64_t ucm_daily_writes(struct ucm_ledger_writes writes)
{
    int64_t now = ucm_wall_time();
    move_to_hour(&writes, now / HOUR);
    double still_within = writes.hour > now / HOUR ? 1 : 1 - (double)(now % HOUR) / HOUR;
    return (writes.this_hour + (uint64_t)((double)writes.last_hour * still_within)) * (DAY / HOUR);
}

uint64_t ucm_write_budget_rate(const struct ucm_write_budget *budget)
{
    return ucm_daily_writes((struct ucm_ledger_writes){
        .hour = atomic_load(&budget->hour),
        .this_hour = atomic_load(&budget->this_hour),
        .last_hour = atomic_load(&budget->last_hour),
    });
}
