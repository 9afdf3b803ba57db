#include "store/negative_cache.h"

#include "base/clock.h"
#include "base/util.h"

#define LIFE_SECONDS 600

struct entry {
    uint32_t tag;
    uint32_t fault : 2, made_at : 30; /* in seconds */
};
_Static_assert(sizeof(struct entry) == sizeof(uint64_t), "an entry is read and written whole");

struct ucm_negative_cache ucm_negative_cache_of(const struct ucm_tier *tier, struct ucm_tier *cache)
{
    static _Atomic uint64_t own[16384];
    struct ucm_negative_cache table = {own, UCM_COUNT(own), tier->identity};
    if (cache)
        table.words = ucm_cache_negative_cache(cache, &table.count);
    return table;
}

static _Atomic uint64_t *find(const struct ucm_negative_cache *table, const ucm_id *key,
                              uint32_t *tag)
{
    ucm_id name;
    for (size_t i = 0; i < sizeof name; i++)
        name.bytes[i] = key->bytes[i] ^ table->tier.bytes[i];
    memcpy(tag, &name, sizeof *tag);
    return &table->words[ucm_id_bucket(&name, table->count)];
}

static uint32_t now(void)
{
    return (uint32_t)(ucm_now() / UCM_SECOND);
}

enum ucm_fault ucm_negative_cache_get(const struct ucm_negative_cache *table, const ucm_id *key)
{
    uint32_t tag;
    uint64_t word = atomic_load(find(table, key, &tag));
    struct entry entry;
    memcpy(&entry, &word, sizeof entry);
    return entry.tag == tag && now() - entry.made_at < LIFE_SECONDS ? entry.fault : UCM_FAULT_NONE;
}

void ucm_negative_cache_put(const struct ucm_negative_cache *table, const ucm_id *key,
                            enum ucm_fault fault)
{
    if (fault == UCM_FAULT_NONE && ucm_negative_cache_get(table, key) == UCM_FAULT_NONE)
        return; /* the place may be another record's */
    struct entry entry = {.fault = fault & 3, .made_at = now() & 0x3FFFFFFF};
    _Atomic uint64_t *place = find(table, key, &entry.tag);
    uint64_t word;
    memcpy(&word, &entry, sizeof word);
    atomic_store(place, word);
}
