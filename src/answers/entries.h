/* The answers in the file: their checksums, their expiry and the budget. Any thread may call. */
#ifndef UCM_ANSWERS_ENTRIES_H
#define UCM_ANSWERS_ENTRIES_H

#include "answers/types.h"
#include "answers/vectors.h"

struct ucm_entries;

int ucm_entries_open(const char *path, uint64_t capacity, struct ucm_entries **out);
void ucm_entries_close(struct ucm_entries *entries);

int ucm_entries_put(struct ucm_entries *entries, const struct ucm_question *question,
                    struct ucm_bytes text, struct ucm_bytes reply, int64_t lifetime_ns);
int64_t ucm_entries_remove(struct ucm_entries *entries, const ucm_id *tenant, const ucm_id *key);
/* Removes all that have expired. */
int ucm_entries_expire(struct ucm_entries *entries);
/* Until this succeeds, the text of a removed entry may still be in the file or its log. */
int ucm_entries_truncate_log(struct ucm_entries *entries, int64_t timeout_ns);

struct ucm_entry {
    struct ucm_answer answer; /* first, so that freeing it frees the entry */
    int64_t number;
    ucm_id scope;
};

/* Each gives -ENOENT for an entry that is gone, expired or damaged. The second measures the
 * entry's similarity, and takes only one of the question's partition. */
int ucm_entries_by_key(struct ucm_entries *entries, const struct ucm_question *question,
                       struct ucm_entry **out);
int ucm_entries_by_number(struct ucm_entries *entries, const struct ucm_question *question,
                          int64_t number, struct ucm_entry **out);

/* Delays the entry's eviction. Uses are written with the next put, so that a hit only reads. */
void ucm_entries_use(struct ucm_entries *entries, int64_t number);

/* Adds to `vectors` those of the question's partition that it has not seen. */
int ucm_entries_catch_up(struct ucm_entries *entries, const struct ucm_question *question,
                         struct ucm_vectors *vectors);

#endif
