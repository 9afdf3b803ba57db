#include "answers/guards/order_links.h"

static bool link_covers(const struct ucm_term *a, const struct ucm_term *b)
{
    if (a->link == UCM_LINK_NONE && b->link == UCM_LINK_AND)
        return a->after_pause;
    if (a->link == UCM_LINK_SOFT && a->role == UCM_ROLE_PLATFORM &&
        (b->link == UCM_LINK_IN || b->link == UCM_LINK_WITH))
        return true;
    if (a->link <= UCM_LINK_SOFT)
        return b->link <= UCM_LINK_SOFT;
    if (ucm_link_is_place(a->link) && (ucm_link_is_place(b->link) || b->link == UCM_LINK_WITH))
        return a->role == UCM_ROLE_PLATFORM || (ucm_link_is_place(b->link) && ucm_term_is_name(a));
    if (a->link == UCM_LINK_TO)
        return b->link == UCM_LINK_FOR && b->word->form == UCM_FORM_ING;
    if (a->link == UCM_LINK_OF)
        return b->link == UCM_LINK_IN || b->link == UCM_LINK_FOR;
    return a->link == UCM_LINK_ABOUT && b->link == UCM_LINK_ON;
}

/* In a long statement the other words fix the relation, unless the link gives a direction. */
static bool link_is_implied(enum ucm_link a, enum ucm_link b)
{
    if (a == UCM_LINK_NONE)
        return b != UCM_LINK_BY && b != UCM_LINK_AND && b != UCM_LINK_OR && b != UCM_LINK_FROM;
    if (a == UCM_LINK_OF)
        return b >= UCM_LINK_ABOUT;
    return (ucm_link_is_place(a) &&
            (ucm_link_is_place(b) ||
             (a != UCM_LINK_ON && (b == UCM_LINK_FOR || b == UCM_LINK_WITH)))) ||
           (a == UCM_LINK_FOR && b == UCM_LINK_TO);
}

bool ucm_links_agree(const struct ucm_term *a, const struct ucm_term *b, bool statement)
{
    if (a->link == b->link || link_covers(a, b) || link_covers(b, a))
        return true;
    return statement && (link_is_implied(a->link, b->link) || link_is_implied(b->link, a->link));
}
