/* The tier that takes every record and keeps none. */
#include "tier/tier.h"

#include <errno.h>

// NOLINTBEGIN(misc-unused-parameters, readability-non-const-parameter)
#pragma GCC diagnostic ignored "-Wunused-parameter"

static int empty_lookup(struct ucm_tier *tier, const struct ucm_record_ref *refs, size_t count,
                        bool *found)
{
    return 0;
}

static int empty_read(struct ucm_tier *tier, const ucm_id *key, struct ucm_read *read)
{
    return -ENOENT;
}

static int empty_write(struct ucm_tier *tier, const struct ucm_record_ref *ref,
                       const struct ucm_record *record, bool replace)
{
    return 0;
}

static int empty_remove(struct ucm_tier *tier, const ucm_id *key)
{
    return 0;
}

static void empty_close(struct ucm_tier *tier)
{
}

// NOLINTEND(misc-unused-parameters, readability-non-const-parameter)

struct ucm_tier *ucm_empty_tier(void)
{
    static const struct ucm_tier_ops ops = {.size = sizeof ops,
                                            .lookup = empty_lookup,
                                            .read = empty_read,
                                            .write = empty_write,
                                            .remove = empty_remove,
                                            .close = empty_close};
    static struct ucm_tier tier = {.ops = &ops};
    return &tier;
}
