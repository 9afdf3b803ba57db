/* Guesses a request's next tokens from where its last ones occur in other tokens. */
#ifndef UCM_ANSWERS_DRAFTS_H
#define UCM_ANSWERS_DRAFTS_H

#include "python_abi.h"

/* Stands before each answer in a source, and before the first token of a request's own. So a
 * request that began as an answer did matches one token more. */
#define UCM_DRAFT_START (-1)
/* No more of a request's last tokens than this are compared. */
#define UCM_DRAFT_CONTEXT 32

struct ucm_guess {
    size_t first, count; /* of the source's tokens */
    size_t matched;
};

#endif
