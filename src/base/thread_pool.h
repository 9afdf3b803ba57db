/* A fixed set of threads behind a queue. */
#ifndef UCM_BASE_THREAD_POOL_H
#define UCM_BASE_THREAD_POOL_H

#include <sched.h>
#include <stdbool.h>
#include <stdint.h>

struct ucm_thread_pool;

/* Embedded in the poster's own object, which lives at least until `run` is entered. */
struct ucm_job {
    struct ucm_job *next;
    void (*run)(struct ucm_job *job);
};

enum ucm_priority { UCM_PRIORITY_URGENT, UCM_PRIORITY_NORMAL, UCM_PRIORITY_IDLE, UCM_PRIORITIES };

/* With no core in `cores`, the threads run wherever their creator may. */
int ucm_thread_pool_start(const char *name, unsigned threads, const cpu_set_t *cores,
                          struct ucm_thread_pool **out);

/* Queues a list of jobs, linked by `next`. */
void ucm_thread_pool_post(struct ucm_thread_pool *pool, enum ucm_priority priority,
                          struct ucm_job *jobs);

/* Turns one extra thread on or off, for when the others may all hang. Only one thread may call
 * this, and the extra thread inherits its signal mask and cores. */
void ucm_thread_pool_use_spare(struct ucm_thread_pool *pool, bool wanted);

/* Waits until no job is queued or running. False if some still are at the deadline. */
bool ucm_thread_pool_drain(struct ucm_thread_pool *pool, int64_t deadline);

/* Waits for the jobs that run, and forgets those that are queued. */
void ucm_thread_pool_free(struct ucm_thread_pool *pool);

#endif
