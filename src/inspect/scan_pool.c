/* Looking takes no lock, so that a command that is suspended cannot hold up a server. It reads the
 * file instead of the mapping, which only tells where things lie, and trusts nothing that it reads:
 * a record may be evicted, and its extents reused, at any moment. */
#include "inspect/scan.h"

#define AUDITS 3 /* that must all fail while the slot stays the record's */

struct chain {
    struct ucm_record_source source;
    const struct ucm_scan *scan;
    uint32_t extent;
    uint64_t extent_offset; /* within the record */
};

static int peek(const struct ucm_pool *pool, void *to, const void *mapped, size_t bytes)
{
    return ucm_read_exactly(pool->fd, to, bytes,
                            (uint64_t)((const char *)mapped - (const char *)pool->header));
}

static int read_chain(struct ucm_record_source *source, void *to, size_t bytes, uint64_t offset)
{
    struct chain *chain = UCM_CONTAINER(source, struct chain, source);
    const struct ucm_pool *pool = chain->scan->pool;
    int rc = 0;
    for (size_t done = 0; done < bytes && rc == 0;) {
        uint64_t within = offset + done - chain->extent_offset;
        if (within >= pool->extent_bytes) {
            chain->extent_offset += pool->extent_bytes;
            rc = peek(pool, &chain->extent, &pool->next_extent[chain->extent], sizeof(uint32_t));
            if (rc == 0 && chain->extent >= pool->extents)
                rc = -EBADMSG;
            continue;
        }
        size_t piece = ucm_min(bytes - done, pool->extent_bytes - within);
        rc = peek(pool, (char *)to + done, pool->data + chain->extent * pool->extent_bytes + within,
                  piece);
        done += piece;
    }
    return rc;
}

static int remove_chain(struct ucm_record_source *source)
{
    return ucm_scan_uncache(UCM_CONTAINER(source, struct chain, source)->scan, &source->key);
}

/* -ENOENT if the slot holds no record, or no longer the one that it did. */
static int audit_slot(const struct ucm_scan *scan, uint32_t index, struct chain *chain,
                      struct ucm_record_info *header)
{
    const struct ucm_pool *pool = scan->pool;
    for (int audits = 0;; audits++) {
        struct ucm_slot slot = {0};
        int rc = peek(pool, &slot, &pool->slots[index], sizeof slot);
        if (rc < 0)
            return rc == -EBADMSG ? -ENOENT : rc;
        if (slot.state != UCM_SLOT_READY ||
            (audits > 0 && !ucm_id_equal(&slot.key, &chain->source.key)))
            return -ENOENT;
        if (audits == AUDITS)
            return -EBADMSG;
        *chain = (struct chain){
            {slot.key, slot.bytes, slot.rank, read_chain, remove_chain}, scan, index, 0};
        if ((rc = ucm_record_audit(&chain->source, scan->options->verifies, &scan->keyring,
                                   header)) == -EBADMSG)
            continue;
        /* Nothing can ask for an offloaded record once its request has let go of it. */
        if (header->label.created_at_ns == UCM_NEVER_EXPIRES && !ucm_slot_is_pinned(&slot))
            header->label.created_at_ns = 0;
        return rc;
    }
}

static void take_slot(struct ucm_scan *scan, uint32_t index)
{
    struct chain chain = {0};
    struct ucm_record_info header = {0};
    int outcome = audit_slot(scan, index, &chain, &header);
    ucm_scan_record(scan, &chain.source, &header, outcome, scan->pool->path);
}

void ucm_scan_slots(struct ucm_scan *scan, uint32_t step)
{
    const struct ucm_pool *pool = scan->pool;
    uint32_t fresh = 0;
    int rc = peek(pool, &fresh, &pool->header->fresh, sizeof fresh);
    if (rc < 0)
        ucm_scan_fail(scan, "read", pool->path, "", rc);
    uint64_t first = (uint64_t)step * UCM_SLOTS_PER_STEP;
    uint64_t end = ucm_min(first + UCM_SLOTS_PER_STEP, ucm_min(fresh, pool->extents));
    for (uint64_t index = first; index < end; index++)
        take_slot(scan, (uint32_t)index);
}
