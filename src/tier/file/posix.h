#ifndef UCM_TIER_FILE_POSIX_H
#define UCM_TIER_FILE_POSIX_H

#include "config/config.h"
#include "tier/file/budget.h"

int ucm_posix_open(const struct ucm_config *config, enum ucm_tier_kind kind, struct ucm_tier **out);
/* False if the tier declines the record. Touches no file itself. */
bool ucm_posix_admits(struct ucm_tier *tier, struct ucm_offer offer);

#endif
