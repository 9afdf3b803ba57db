#include "base/error.h"
#include "tier/file/posix.h"
#include "tier/s3/s3.h"
#include "tier/tier.h"
#include "tier/valkey/valkey.h"

int ucm_lower_tier_open(const struct ucm_config *config, const struct ucm_stage *stage,
                        struct ucm_tier **out)
{
    switch (stage->kind) {
    case UCM_TIER_POSIX:
    case UCM_TIER_NFS:
    case UCM_TIER_DS3FS:
        return ucm_posix_open(config, stage->kind, out);
    case UCM_TIER_S3:
        return ucm_s3_open(config, out);
    case UCM_TIER_VALKEY:
        return ucm_valkey_open(config, out);
    case UCM_TIER_BRIDGE:
        return ucm_bridge_open(config, stage->name, out);
    case UCM_TIER_MODULE:
        return ucm_module_open(config, stage->name, out);
    default:
        *out = ucm_empty_tier();
        return 0;
    }
}
