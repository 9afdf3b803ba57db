/* Takes answers out of the file and out of its log, which keeps their text until it is truncated.
 * It has a connection of its own, so that no lookup waits for it. Each second it removes what has
 * expired and truncates the log, which also covers what any process has replaced or evicted. */
#ifndef UCM_ANSWERS_SWEEPER_H
#define UCM_ANSWERS_SWEEPER_H

#include "ucm/base.h"

struct ucm_sweeper;

int ucm_sweeper_start(const char *path, uint64_t capacity, struct ucm_sweeper **out);
void ucm_sweeper_stop(struct ucm_sweeper *sweeper);

/* As ucm_private_answers_remove. Any thread may call. */
int64_t ucm_sweeper_remove(struct ucm_sweeper *sweeper, const ucm_id *tenant, const ucm_id *key);

#endif
