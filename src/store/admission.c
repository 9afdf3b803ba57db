#include "store/admission.h"

#include "store/metrics.h"
#include "tier/file/posix.h"

static bool admits(struct ucm_store *store, size_t index, const struct ucm_record_ref *ref,
                   size_t bytes)
{
    struct ucm_lower *lower = &store->lowers[index];
    if (lower->stage.kind >= UCM_DISK_KINDS || !ucm_lower_is_up(lower))
        return true;
    struct ucm_offer offer = {.rank = ref->rank, .bytes = bytes, .owner = ref->owner};
    if (store->history.memory) {
        offer.lease_ns =
            ucm_history_lease_ns(&store->history, (size_t)ucm_tier_index(store, index), &ref->key);
        offer.chance = ucm_history_chance(&store->history, &ref->key);
    }
    return ucm_posix_admits(lower->tier, offer);
}

int ucm_offer_lower(struct ucm_store *store, size_t index, const struct ucm_record_ref *ref,
                    const struct ucm_record_buffer *record)
{
    struct ucm_lower *lower = &store->lowers[index];
    if (admits(store, index, ref, record->bytes))
        return ucm_lower_write(lower, ref, record);
    if (ucm_lower_touch(lower, ref) < 0) /* or else it has the record already */
        ucm_count_declined(lower->stage.name);
    return 0;
}

unsigned ucm_dump_purpose(const struct ucm_task *task)
{
    if (task->batch.flags & UCM_HAND_OFF)
        return UCM_FOR_DUMP;
    return UCM_FOR_DUMP | (ucm_has_lower_storage(task->store) ? UCM_MAY_PASS : UCM_MAY_DECLINE);
}
