#include "base/error.h"
#include "tier/tier.h"

int ucm_bridge_open(const struct ucm_config *config, const char *name, struct ucm_tier **out)
{
    (void)config, (void)out, (void)name;
    return UCM_FAIL(EINVAL, "this build has no bridge tier");
}
