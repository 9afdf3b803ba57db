/* A tier that is served from Python. Its calls queue requests, and Python's threads take them in
 * batches and answer them. All this is exported for the Python package alone.
 */
#ifndef UCM_TIER_BRIDGE_H
#define UCM_TIER_BRIDGE_H

#include "ucm/tier.h"

struct ucm_bridge;

enum ucm_bridge_kind {
    UCM_BRIDGE_CONNECT = 1,
    UCM_BRIDGE_LOOKUP = 2,
    UCM_BRIDGE_READ = 4,
    UCM_BRIDGE_WRITE = 8,
    UCM_BRIDGE_REMOVE = 16,
};

/* It and all that it points to are the taker's until they are answered, however long that takes. */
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

/* The first store to open with this `bridge_id` and a stage of this name gets the bridge. */
UCM_API int ucm_private_bridge_create(const char *id, const char *name, const ucm_id *identity,
                                      struct ucm_bridge **out);
/* Waits for a request of one of the `kinds`, and gives the oldest with others of its kind.
 * Returns their number, or 0 once the bridge has ended. */
UCM_API size_t ucm_private_bridge_take(struct ucm_bridge *bridge, uint32_t kinds,
                                       struct ucm_bridge_request **requests, size_t most);
UCM_API void ucm_private_bridge_answer(struct ucm_bridge *bridge,
                                       struct ucm_bridge_request *const *requests, size_t count);
/* Fails the requests that are not taken yet, and all later ones. */
UCM_API void ucm_private_bridge_end(struct ucm_bridge *bridge);
/* After the end and the last answer. The store may outlive this. */
UCM_API void ucm_private_bridge_free(struct ucm_bridge *bridge);

#endif
