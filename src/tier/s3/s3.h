#ifndef UCM_TIER_S3_S3_H
#define UCM_TIER_S3_S3_H

#include "config/config.h"
#include "ucm/tier.h"

int ucm_s3_open(const struct ucm_config *config, struct ucm_tier **out);

#endif
