/* What went wrong lately with a lower tier's records. The handle that reads a record is seldom the
 * one that looks it up, so the notes lie in Cache's pool, or without one are the whole process's.
 * A newer note may push out an older one, which costs one more failed load. */
#ifndef UCM_STORE_NEGATIVE_CACHE_H
#define UCM_STORE_NEGATIVE_CACHE_H

#include "tier/tier.h"

enum ucm_note {
    UCM_NOTE_NONE,
    UCM_NOTE_UNREAD, /* its read failed: the next write replaces it */
    UCM_NOTE_HIDDEN, /* that too, and it could not be got rid of: lookups miss */
};

struct ucm_notes {
    _Atomic uint64_t *words;
    uint32_t count;
    ucm_id tier;
};

/* `cache` may be NULL. */
struct ucm_notes ucm_notes_on(const struct ucm_tier *tier, struct ucm_tier *cache);

/* A note lasts ten minutes, since another host may have mended the record. */
enum ucm_note ucm_note_get(const struct ucm_notes *notes, const ucm_id *key);
void ucm_note_put(const struct ucm_notes *notes, const ucm_id *key, enum ucm_note note);

#endif
