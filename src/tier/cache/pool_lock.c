/* The pool's lock is a word that names the member that owns it. A robust mutex would name a thread
 * id, which two containers can share: a waiter's death would then free a living owner's lock. */
#include "base/clock.h"
#include "base/log.h"
#include "base/sys.h"
#include "tier/cache/pool.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#define HAS_WAITERS (UINT32_C(1) << 31)
#define DEATH_CHECK_PERIOD (2 * UCM_MILLISECOND)

/* Holds the dead owner's member lock meanwhile, so that no new member can lock under its number. */
static bool take_from_dead_owner(struct ucm_pool *pool, uint32_t seen)
{
    unsigned owner = (seen & ~HAS_WAITERS) - 1;
    bool is_our_number = owner == pool->member; /* then it was the member before us */
    if (!is_our_number && ucm_lock_byte(pool->fd, ucm_member_lock_byte(owner), 0) < 0)
        return false;
    bool taken = atomic_compare_exchange_strong(&pool->header->lock, &seen,
                                                (pool->member + 1) | HAS_WAITERS);
    if (!is_our_number)
        ucm_unlock_byte(pool->fd, ucm_member_lock_byte(owner));
    if (taken)
        ucm_pool_rebuild(pool);
    return taken;
}

static bool take_word(struct ucm_pool *pool, int64_t timeout)
{
    _Atomic uint32_t *word = &pool->header->lock;
    uint32_t seen = 0;
    if (atomic_compare_exchange_strong(word, &seen, pool->member + 1))
        return true;
    for (int64_t deadline = ucm_now() + timeout; ucm_now() < deadline;) {
        seen = atomic_load(word);
        uint32_t wanted = (seen ? seen : pool->member + 1) | HAS_WAITERS;
        if (!atomic_compare_exchange_strong(word, &seen, wanted))
            continue;
        if (seen == 0)
            return true;
        struct timespec period = ucm_timespec(DEATH_CHECK_PERIOD);
        int rc = UCM_SYS(syscall, SYS_futex, word, FUTEX_WAIT, wanted, &period, NULL, 0);
        if (rc < 0 && rc != -EAGAIN && take_from_dead_owner(pool, wanted))
            return true;
    }
    return false;
}

/* Gives up the pins whose buffers were released while the lock could not be had. */
static void drop_stale_pins(struct ucm_pool *pool)
{
    for (uint32_t slot = 0; slot < pool->header->fresh; slot++)
        if (atomic_load(&pool->pin_counts[slot]) == 0)
            ucm_pool_unpin(pool, slot, pool->member);
}

int ucm_pool_lock(struct ucm_pool *pool)
{
    pthread_mutex_lock(&pool->thread_lock);
    bool taken = take_word(pool, atomic_load(&pool->lock_is_stuck) ? UCM_MILLISECOND : UCM_SECOND);
    atomic_store(&pool->lock_is_stuck, !taken);
    if (!taken) {
        pthread_mutex_unlock(&pool->thread_lock);
        UCM_WARN_LIMITED("a stopped process holds the lock of %s: Cache misses until it goes on",
                         pool->path);
        return -ETIMEDOUT;
    }
    if (atomic_exchange(&pool->has_stale_pins, false))
        drop_stale_pins(pool);
    return 0;
}

void ucm_pool_unlock(struct ucm_pool *pool)
{
    if (atomic_exchange(&pool->header->lock, 0) & HAS_WAITERS)
        UCM_SYS(syscall, SYS_futex, &pool->header->lock, FUTEX_WAKE, 1, NULL, NULL, 0);
    pthread_mutex_unlock(&pool->thread_lock);
}
