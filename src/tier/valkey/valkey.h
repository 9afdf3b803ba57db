#ifndef UCM_TIER_VALKEY_VALKEY_H
#define UCM_TIER_VALKEY_VALKEY_H

#include "config/config.h"
#include "ucm/tier.h"

int ucm_valkey_open(const struct ucm_config *config, struct ucm_tier **out);

#endif
