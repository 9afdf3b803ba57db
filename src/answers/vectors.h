/* Each partition's vectors as an array of 8-bit codes, scanned whole. It is a hint: what it names
 * may have left the file. One thread at a time. */
#ifndef UCM_ANSWERS_VECTORS_H
#define UCM_ANSWERS_VECTORS_H

#include "answers/types.h"

#define UCM_PARTITION_BUCKETS 1024

/* All zeros is an empty one. */
struct ucm_vectors {
    struct ucm_partition *buckets[UCM_PARTITION_BUCKETS];
    uint64_t bytes;
};

struct ucm_vector_label {
    int64_t number, expires_at;
    ucm_id scope;
};

void ucm_vectors_clear(struct ucm_vectors *vectors);

/* The functions below work in the question's partition. */

/* The highest number that was added, or 0. */
int64_t ucm_vectors_newest(struct ucm_vectors *vectors, const struct ucm_question *question);
int ucm_vectors_add(struct ucm_vectors *vectors, const struct ucm_question *question,
                    const struct ucm_vector_label *label, const float *values);
void ucm_vectors_drop(struct ucm_vectors *vectors, const struct ucm_question *question,
                      int64_t number);

/* Writes the numbers of those that may have a cosine of `min_similarity` or more, nearest first and
 * UCM_MAX_NEIGHBOURS at most. Returns how many. */
size_t ucm_vectors_nearest(struct ucm_vectors *vectors, const struct ucm_question *question,
                           bool within_scope, float min_similarity, int64_t *numbers);

#endif
