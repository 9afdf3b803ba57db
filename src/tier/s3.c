#include "base/error.h"
#include "tier/tier.h"

int ucm_s3_open(const struct ucm_config *config, struct ucm_tier **out)
{
    (void)config, (void)out;
    return UCM_FAIL(EINVAL, "this build has no s3 tier");
}
