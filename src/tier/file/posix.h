#ifndef UCM_TIER_FILE_POSIX_H
#define UCM_TIER_FILE_POSIX_H

#include "config/config.h"
#include "ucm/tier.h"

int ucm_posix_open(const struct ucm_config *config, enum ucm_tier_kind kind, struct ucm_tier **out);

#endif
