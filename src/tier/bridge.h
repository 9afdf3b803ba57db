/* A tier that is served from Python. Its calls queue requests, and Python's threads take them in
 * batches and answer them.  */
#ifndef UCM_TIER_BRIDGE_H
#define UCM_TIER_BRIDGE_H

#include "python_abi.h"
#include "ucm/tier.h"

enum ucm_bridge_kind {
    UCM_BRIDGE_CONNECT = 1,
    UCM_BRIDGE_LOOKUP = 2,
    UCM_BRIDGE_READ = 4,
    UCM_BRIDGE_WRITE = 8,
    UCM_BRIDGE_REMOVE = 16,
};

/* The request and its memory belong to the thread that took it, until that thread answers. */
struct ucm_bridge_request {
    uint32_t kind;
    uint32_t replace;
    const ucm_id *keys;
    size_t key_count;
    const struct iovec *runs;
    size_t run_count;
    uint64_t offset;

    /* The answer. */
    bool *found;
    uint64_t filled_bytes; /* of a read's runs: fewer than all if the record ends early */
    int32_t result;
    char reason[512]; /* of a failure to connect */
};

#endif
