/* Finds the prefix that a prompt shares with earlier ones. A record is found by its last block, so
 * no tier can tell that a prompt shares only part of one. The history therefore has blocks too. */
#include "base/util.h"
#include "store/store.h"

/* Whether the set has the block. With `adds`, it takes the place of the one unused for longest. */
static bool visit(struct ucm_block_set *set, const ucm_id *id, uint32_t tick, bool adds)
{
    uint32_t tag;
    memcpy(&tag, id->bytes + 12, sizeof tag);
    size_t place = 0;
    uint32_t longest = 0;
    bool is_known = false;
    for (size_t way = 0; way < UCM_HISTORY_WAYS && !is_known; way++) {
        uint64_t entry = atomic_load_explicit(&set->entries[way], memory_order_relaxed);
        uint32_t age = entry ? tick - (uint32_t)entry : UINT32_MAX;
        is_known = entry && entry >> 32 == tag;
        if (is_known || age > longest) {
            longest = age;
            place = way;
        }
    }
    if (adds)
        atomic_store_explicit(&set->entries[place], (uint64_t)tag << 32 | tick,
                              memory_order_relaxed);
    return is_known;
}

size_t ucm_private_store_shared_blocks(ucm_store *store, const ucm_id *ids, size_t count,
                                       size_t stride, bool adds)
{
    const struct ucm_history *history = &store->history;
    if (!history->memory || history->set_count == 0 || stride == 0)
        return 0;
    struct ucm_block_set *sets = (void *)(history->memory->sets + history->set_count);
    uint32_t tick = atomic_fetch_add(&history->memory->block_tick, 1);
    size_t shared = 0;
    for (size_t end = stride; end <= count; end += stride) {
        const ucm_id *id = &ids[end - 1];
        if (visit(&sets[ucm_id_bucket(id, history->set_count)], id, tick, adds))
            shared = end; /* an id covers all before it */
    }
    return shared;
}
