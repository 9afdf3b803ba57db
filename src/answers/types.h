/* The answer cache. All its state is in one file, which the processes of a host may share. Any
 * thread may call; a handle does not survive fork(). python/ucm/_native.py mirrors the structs. */
#ifndef UCM_ANSWERS_TYPES_H
#define UCM_ANSWERS_TYPES_H

#include "python_abi.h"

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
    ucm_id tag;       /* that the request's KV records carry */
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

/* Stands before each answer in a source of draft tokens, and before a request's own first token.
 * So a request that began as an answer did matches one token more. */
#define UCM_DRAFT_START (-1)
#define UCM_DRAFT_CONTEXT 32 /* how many of a request's last tokens are compared, at most */

struct ucm_draft {
    size_t first, count; /* of the source's tokens */
    size_t matched;
};

#endif
