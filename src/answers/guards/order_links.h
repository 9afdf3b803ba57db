/* Which prepositions and conjunctions may stand for each other. */
#ifndef UCM_ANSWERS_GUARDS_ORDER_LINKS_H
#define UCM_ANSWERS_GUARDS_ORDER_LINKS_H

#include "answers/guards/terms.h"

static inline bool ucm_term_is_name(const struct ucm_term *term)
{
    return term->word->capital || term->role == UCM_ROLE_PLATFORM || term->role == UCM_ROLE_ALIAS;
}

static inline bool ucm_link_is_place(enum ucm_link link)
{
    return link == UCM_LINK_IN || link == UCM_LINK_ON || link == UCM_LINK_AT;
}

/* Whether two links, each before the same term, say the same. */
bool ucm_links_agree(const struct ucm_term *a, const struct ucm_term *b, bool statement);

#endif
