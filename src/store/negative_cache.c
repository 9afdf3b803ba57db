#include "store/negative_cache.h"

#include "base/clock.h"
#include "base/util.h"

#define LIFE_SECONDS 600

struct entry {
    uint32_t tag;
    uint32_t note : 2, made_at : 30; /* in seconds */
};
_Static_assert(sizeof(struct entry) == sizeof(uint64_t), "an entry is read and written whole");

struct ucm_notes ucm_notes_on(const struct ucm_tier *tier, struct ucm_tier *cache)
{
    static _Atomic uint64_t own[16384];
    struct ucm_notes notes = {own, UCM_COUNT(own), tier->identity};
    if (cache)
        notes.words = ucm_cache_ops_of(cache)->notes(cache, &notes.count);
    return notes;
}

static _Atomic uint64_t *find(const struct ucm_notes *notes, const ucm_id *key, uint32_t *tag)
{
    ucm_id name;
    for (size_t i = 0; i < sizeof name; i++)
        name.bytes[i] = key->bytes[i] ^ notes->tier.bytes[i];
    memcpy(tag, &name, sizeof *tag);
    return &notes->words[ucm_id_bucket(&name, notes->count)];
}

static uint32_t now(void)
{
    return (uint32_t)(ucm_now() / UCM_SECOND);
}

enum ucm_note ucm_note_get(const struct ucm_notes *notes, const ucm_id *key)
{
    uint32_t tag;
    uint64_t word = atomic_load(find(notes, key, &tag));
    struct entry entry;
    memcpy(&entry, &word, sizeof entry);
    return entry.tag == tag && now() - entry.made_at < LIFE_SECONDS ? entry.note : UCM_NOTE_NONE;
}

void ucm_note_put(const struct ucm_notes *notes, const ucm_id *key, enum ucm_note note)
{
    if (note == UCM_NOTE_NONE && ucm_note_get(notes, key) == UCM_NOTE_NONE)
        return; /* the place may be another record's */
    struct entry entry = {.note = note & 3, .made_at = now() & 0x3FFFFFFF};
    _Atomic uint64_t *place = find(notes, key, &entry.tag);
    uint64_t word;
    memcpy(&word, &entry, sizeof word);
    atomic_store(place, word);
}
