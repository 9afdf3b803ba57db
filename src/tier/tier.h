/* The tiers below Cache. They may hang, so the store calls them only from I/O threads. */
#ifndef UCM_TIER_TIER_H
#define UCM_TIER_TIER_H

#include "config/config.h"
#include "ucm/tier.h"

/* Opens any stage but Cache. */
int ucm_lower_tier_open(const struct ucm_config *config, const struct ucm_stage *stage,
                        struct ucm_tier **out);
int ucm_bridge_open(const struct ucm_config *config, const char *name, struct ucm_tier **out);
int ucm_module_open(const struct ucm_config *config, const char *name, struct ucm_tier **out);
struct ucm_tier *ucm_empty_tier(void);

/* A read's `landed`, for a caller that looks at the bytes only once the read has returned. */
static inline int ucm_ignore_landed(struct ucm_read *read, uint64_t end)
{
    (void)read, (void)end;
    return 0;
}

#endif
