/* Decides whether one question's answer may be served for another. English and Chinese. */
#ifndef UCM_ANSWERS_GUARDS_GUARD_H
#define UCM_ANSWERS_GUARDS_GUARD_H

#include "ucm/base.h"

/* A longer question is vetoed. */
#define UCM_MAX_QUESTION_BYTES 4096

/* NULL if the two ask the same; otherwise a static word that names the guard that objects. The
 * texts are any bytes, with no terminator; `similarity` is the cosine of their vectors. Whatever is
 * in doubt is vetoed. Any thread may call. */
const char *ucm_guard(const char *asked, size_t asked_bytes, const char *stored,
                      size_t stored_bytes, float similarity);

#endif
