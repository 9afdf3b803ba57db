/* Guesses a request's next tokens from where its last ones occur in other tokens. */
#include "answers/types.h"
#include "base/util.h"
#include "python_abi.h"

/* A wrong guess costs the engine a token's arithmetic, and short matches are often wrong. */
#define TOKENS_PER_MATCHED 2

struct ucm_draft ucm_private_draft(const int32_t *source, size_t source_count,
                                   const int32_t *context, size_t context_count, size_t shortest,
                                   size_t max_count)
{
    struct ucm_draft best = {0};
    size_t longest = ucm_min(context_count, UCM_DRAFT_CONTEXT);
    for (size_t next = 1; next < source_count && best.matched < longest; next++) {
        size_t matched = 0, reach = ucm_min(longest, next);
        while (matched < reach &&
               source[next - 1 - matched] == context[context_count - 1 - matched])
            matched++;
        if (matched > best.matched && source[next] != UCM_DRAFT_START)
            best = (struct ucm_draft){.first = next, .matched = matched};
    }
    if (best.matched < shortest)
        return (struct ucm_draft){0};
    max_count =
        ucm_min(ucm_min(max_count, TOKENS_PER_MATCHED * best.matched), source_count - best.first);
    while (best.count < max_count && source[best.first + best.count] != UCM_DRAFT_START)
        best.count++;
    return best;
}
