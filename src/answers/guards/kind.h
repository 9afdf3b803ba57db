/* Classifies a question by language and form, which decides the rules that apply to it. */
#ifndef UCM_ANSWERS_GUARDS_KIND_H
#define UCM_ANSWERS_GUARDS_KIND_H

#include "answers/guards/terms.h"

/* Sets english, chinese, foreign, pairs_lists and statement. Call it once the terms are read. */
void ucm_kind_find(struct ucm_parsed_question *question, const char *text, size_t bytes);

#endif
