/* The profile and the keys that the Python package has found for a store, and keeps fresh. */
#ifndef UCM_TIER_S3_SUPPLIED_H
#define UCM_TIER_S3_SUPPLIED_H

#include "tier/s3/profile.h"

/* False if there is none for this store. The keys may still be empty. */
bool ucm_s3_supplied_profile(const char *bridge_id, struct ucm_s3_profile *profile);
/* Gives the latest keys. It never waits for Python. */
int ucm_s3_supplied_keys(const char *bridge_id, struct ucm_s3_keys *keys);

#endif
