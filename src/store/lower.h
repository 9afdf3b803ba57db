/* A lower tier behind its breaker. A thread that hangs in a tier cannot be called back; but while
 * one has hung past the deadline, every new call fails at once with -ETIMEDOUT. Service resumes
 * when it returns. */
#ifndef UCM_STORE_LOWER_H
#define UCM_STORE_LOWER_H

#include "tier/tier.h"

#include <pthread.h>

struct ucm_lower {
    struct ucm_tier *tier;
    int64_t deadline_ns;
    pthread_mutex_t lock;
    struct ucm_lower_call *calls; /* in flight, newest first */
};

void ucm_lower_init(struct ucm_lower *lower, struct ucm_tier *tier, int64_t deadline_ns);
void ucm_lower_close(struct ucm_lower *lower);
bool ucm_lower_is_stalled(struct ucm_lower *lower);

int ucm_lower_lookup(struct ucm_lower *lower, const struct ucm_record_ref *refs, size_t count,
                     bool *found);
int ucm_lower_read(struct ucm_lower *lower, const ucm_id *key, struct ucm_read *read);
int ucm_lower_write(struct ucm_lower *lower, const struct ucm_record_ref *ref,
                    const struct ucm_lease *record);
int ucm_lower_touch(struct ucm_lower *lower, const struct ucm_record_ref *ref);
int ucm_lower_remove(struct ucm_lower *lower, const ucm_id *key);

#endif
