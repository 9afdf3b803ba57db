/* Which of a layout's splits a store looks for, and the keys that it has for them. */
#ifndef UCM_STORE_SPLITS_H
#define UCM_STORE_SPLITS_H

#include "record/record.h"
#include "store/store.h"

/* Format 1 is never encrypted, and does not say how old it is. */
static inline bool ucm_store_reads(const struct ucm_store *store, const struct ucm_layout *split)
{
    if (split->format == 1)
        return store->keyring.count == 0 && store->max_age_ns == 0;
    return split->secret == 0 || split->secret < store->keyring.count;
}

/* The next that the store reads, or NULL. */
static inline const struct ucm_layout *ucm_next_split(const struct ucm_store *store,
                                                      const struct ucm_layout *split)
{
    do
        split = split->next_split;
    while (split && !ucm_store_reads(store, split));
    return split;
}

static inline struct ucm_naming ucm_naming_of(const struct ucm_store *store,
                                              const struct ucm_layout *split)
{
    return (struct ucm_naming){split->format, store->compression,
                               store->keyring.secrets[split->secret].mask};
}

#endif
