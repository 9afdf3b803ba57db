#include "tier/file/credit.h"

#include "base/clock.h"
#include "base/util.h"

#define MINUTE (60 * UCM_SECOND)
#define LIFETIME (MINUTE / 2) /* the ledger remembers it for a minute or more */
#define GROWTH 4

void ucm_credit_init(struct ucm_credit *credit)
{
    *credit = (struct ucm_credit){0};
    pthread_mutex_init(&credit->lock, NULL);
    pthread_cond_init(&credit->renewed, NULL);
}

void ucm_credit_destroy(struct ucm_credit *credit)
{
    pthread_cond_destroy(&credit->renewed);
    pthread_mutex_destroy(&credit->lock);
}

static bool covers(const struct ucm_credit *credit, uint64_t bytes)
{
    return credit->left >= bytes && ucm_now() - credit->renewed_at < LIFETIME;
}

int ucm_credit_spend(struct ucm_credit *credit, uint64_t bytes, int64_t timeout, int64_t *deadline)
{
    int rc = 0;
    pthread_mutex_lock(&credit->lock);
    credit->awaited += bytes;
    while (rc == 0 && !covers(credit, bytes) && credit->is_renewing) {
        pthread_cond_wait(&credit->renewed, &credit->lock);
        if (credit->outcome == 0)
            *deadline = ucm_now() + timeout;
        else if (ucm_now() > *deadline)
            rc = credit->outcome;
    }
    credit->awaited -= bytes;
    if (rc == 0) {
        credit->spent += bytes;
        if (covers(credit, bytes))
            credit->left -= bytes;
        else
            rc = credit->is_renewing = true;
    }
    pthread_mutex_unlock(&credit->lock);
    return rc;
}

bool ucm_credit_begin_renewal(struct ucm_credit *credit, int64_t age)
{
    pthread_mutex_lock(&credit->lock);
    bool is_due = !credit->is_renewing &&
                  (credit->left < credit->granted / 4 || ucm_now() - credit->renewed_at >= age);
    credit->is_renewing |= is_due;
    pthread_mutex_unlock(&credit->lock);
    return is_due;
}

bool ucm_credit_is_held(struct ucm_credit *credit)
{
    pthread_mutex_lock(&credit->lock);
    bool is_held = credit->is_counted;
    pthread_mutex_unlock(&credit->lock);
    return is_held;
}

/* Another host's reading of the clock may be in the next minute already. */
static void move_to_minute(struct ucm_ledger_credit *all, int64_t minute)
{
    if (minute == all->minute || minute + 1 == all->minute)
        return;
    bool is_next = minute - 1 == all->minute;
    all->bytes[1] = is_next ? all->bytes[0] : 0;
    all->writers[1] = is_next ? all->writers[0] : 0;
    all->bytes[0] = all->writers[0] = 0;
    all->minute = minute;
}

static void withdraw(const struct ucm_credit *credit, struct ucm_ledger_credit *all)
{
    int64_t age = all->minute - credit->minute;
    if (!credit->is_counted || age < 0 || age > 1)
        return;
    all->bytes[age] -= ucm_min(all->bytes[age], credit->granted);
    all->writers[age] -= all->writers[age] > 0;
}

uint64_t ucm_credit_renew(struct ucm_credit *credit, struct ucm_ledger *ledger,
                          struct ucm_credit_limits limits, int64_t now)
{
    struct ucm_ledger_credit *all = &ledger->credit;
    pthread_mutex_lock(&credit->lock);
    move_to_minute(all, now / MINUTE);
    withdraw(credit, all);
    uint64_t unclaimed = limits.all - ucm_min(limits.all, all->bytes[0] + all->bytes[1]);
    /* One share is kept for the next writer that comes. */
    uint64_t share = limits.all / ((uint64_t)all->writers[0] + all->writers[1] + 2);
    uint64_t wanted = ucm_max(GROWTH * (credit->spent + credit->awaited), limits.least);
    uint64_t granted = ucm_min(wanted, limits.own);
    credit->is_counted = granted > 0; /* even if it gets none, so that the others leave it some */
    granted = ucm_min(ucm_min(granted, credit->left + limits.growth), ucm_min(share, unclaimed));

    ledger->entry.used += granted;
    if (all->scans == credit->scans) /* or else a scan has taken it off already */
        ledger->entry.used -= ucm_min(ledger->entry.used, credit->left);
    all->bytes[0] += granted;
    all->writers[0] += credit->is_counted;
    credit->left = ucm_min(credit->left, granted);
    credit->spent = 0;
    credit->granted = granted;
    credit->minute = all->minute;
    credit->scans = all->scans;
    credit->renewed_at = ucm_now();
    uint64_t more = granted - credit->left;
    pthread_mutex_unlock(&credit->lock);
    return more;
}

void ucm_credit_add(struct ucm_credit *credit, uint64_t bytes)
{
    pthread_mutex_lock(&credit->lock);
    credit->left += bytes;
    pthread_mutex_unlock(&credit->lock);
}

void ucm_credit_end_renewal(struct ucm_credit *credit, int outcome)
{
    pthread_mutex_lock(&credit->lock);
    credit->is_renewing = false;
    credit->outcome = outcome;
    pthread_cond_broadcast(&credit->renewed);
    pthread_mutex_unlock(&credit->lock);
}
