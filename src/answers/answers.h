/* The answer cache. The file is the truth, so several processes of a host may share it. Any thread
 * may call; a handle does not survive fork(). python/ucm/_native.py mirrors the structs. */
#ifndef UCM_ANSWERS_ANSWERS_H
#define UCM_ANSWERS_ANSWERS_H

#include "ucm/base.h"

#include <stdbool.h>

#define UCM_MAX_DIMENSIONS 4096
#define UCM_MAX_ANSWER_BYTES (UINT64_C(16) << 20)
#define UCM_MAX_NEIGHBOURS 8

typedef struct ucm_answers ucm_answers;

struct ucm_bytes {
    const char *data;
    size_t size;
};

struct ucm_question {
    ucm_id tenant;
    ucm_id partition; /* of the tenant, the model and the embedder: no search leaves it */
    ucm_id scope; /* of the tenant, the model and all else that shapes the answer but the text */
    ucm_id key;   /* of the scope and the text */
    struct ucm_bytes text;
    const float *vector; /* of unit length. Without one, the text is neither needed nor stored */
    uint32_t dimensions;
    int64_t max_age_ns;
};

struct ucm_answer {
    ucm_id key;
    int64_t age_ns;
    float similarity;
    struct ucm_bytes question, text, reply;
};

/* Makes the file if there is none, and evicts down to `capacity` bytes. */
UCM_API int ucm_private_answers_open(const char *path, uint64_t capacity, ucm_answers **out);
UCM_API void ucm_private_answers_close(ucm_answers *answers);

/* Replaces what the key had. `text` is what drafts are made from, and `reply` is opaque. An answer
 * takes UCM_MAX_ANSWER_BYTES and a quarter of the capacity at most. */
UCM_API int ucm_private_answers_put(ucm_answers *answers, const struct ucm_question *question,
                                    const char *text, size_t text_bytes, const char *reply,
                                    size_t reply_bytes, int64_t lifetime_ns);

/* These return how many answers they wrote to `out`, nearest first. Free each. */

UCM_API int ucm_private_answers_exact(ucm_answers *answers, const struct ucm_question *question,
                                      struct ucm_answer **out);
/* The nearest in the scope that passes the guards. If none does, `veto` is the first objection. */
UCM_API int ucm_private_answers_similar(ucm_answers *answers, const struct ucm_question *question,
                                        float least, struct ucm_answer **out, const char **veto);
/* Up to UCM_MAX_NEIGHBOURS from all the partition, unguarded: good for drafts alone. */
UCM_API int ucm_private_answers_near(ucm_answers *answers, const struct ucm_question *question,
                                     float least, struct ucm_answer **out);
UCM_API void ucm_private_answer_free(struct ucm_answer *answer);

/* Removes one of the tenant's answers, or all if `key` is NULL. Returns how many, once no file
 * has their text. After -EBUSY they may be removed while their text is still there. */
UCM_API int64_t ucm_private_answers_remove(ucm_answers *answers, const ucm_id *tenant,
                                           const ucm_id *key);
/* The same for every tenant's answers that were last used before then, and for whatever an earlier
 * release left in the file of those that it removed. Servers may use the file meanwhile. */
UCM_API int64_t ucm_private_answers_purge(const char *path, int64_t used_before_ns);

#endif
