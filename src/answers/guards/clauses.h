/* Cuts a compound question into the questions that it joins. English and Chinese. */
#ifndef UCM_ANSWERS_GUARDS_CLAUSES_H
#define UCM_ANSWERS_GUARDS_CLAUSES_H

#include "ucm/base.h"

#define UCM_MAX_CLAUSES 4

/* Writes each clause to `out` as UTF-8 that ends with a NUL, and returns how many there are: 0 for
 * a simple question, one over UCM_MAX_QUESTION_BYTES, or too little room. Any thread may call. */
UCM_API int ucm_private_clauses(const char *question, size_t bytes, char *out, size_t capacity);

#endif
