#include "answers/guards/order_swaps.h"

#include "answers/guards/order_links.h"

static bool is_adjunct(const struct ucm_term *term)
{
    return term->link >= UCM_LINK_IN || term->link == UCM_LINK_SOFT ||
           term->role == UCM_ROLE_PREPOSITION;
}

static bool is_one_phrase(const struct ucm_term *terms, size_t count)
{
    for (size_t i = 1; i < count; i++)
        if (terms[i].link > UCM_LINK_OWNED || terms[i].after_pause || is_adjunct(&terms[i]))
            return false;
    return true;
}

static bool has_number(const struct ucm_term *terms, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (terms[i].role == UCM_ROLE_NUMBER)
            return true;
    return false;
}

static const struct ucm_term *term_after(const struct ucm_swap *swap,
                                         const struct ucm_parsed_question *in)
{
    size_t end = swap->start + swap->x_length + swap->y_length;
    return end < in->term_count ? &in->terms[end] : NULL;
}

static bool ends_phrase(const struct ucm_swap *swap, const struct ucm_parsed_question *in)
{
    const struct ucm_term *next = term_after(swap, in);
    return !next ||
           (next->starts_phrase && next->link != UCM_LINK_OWNED && next->link != UCM_LINK_OF);
}

static bool swaps_whole_phrases(const struct ucm_swap *swap)
{
    return is_one_phrase(swap->x, swap->x_length) && is_one_phrase(swap->y, swap->y_length);
}

/* "the capital of France", "France's capital"; but "the cause of X" is not what X causes. */
static bool turns_owner(const struct ucm_swap *swap)
{
    enum ucm_link link = swap->y->link;
    const struct ucm_term *next = term_after(swap, swap->other);
    if ((link != UCM_LINK_OF && link != UCM_LINK_FOR && !ucm_link_is_place(link)) ||
        (next && next->link == UCM_LINK_OWNED) || !swaps_whole_phrases(swap))
        return false;
    if (swap->other_x->link == UCM_LINK_OWNED)
        return link != UCM_LINK_FOR;
    if (swap->question->statement && ucm_link_is_place(link))
        return false;
    return swap->other_x->link == UCM_LINK_NONE && !swap->other_x->starts_phrase &&
           !(swap->other_y->subject && !next) && swap->y[-1].role != UCM_ROLE_CONTAINER &&
           swap->y[-1].role != UCM_ROLE_NUMBER;
}

/* Verbs keep their order, since "wash and dry" is a sequence, and so do operands. */
static bool turns_conjuncts(const struct ucm_swap *swap)
{
    enum ucm_link link = swap->y->link;
    if ((link != UCM_LINK_AND && link != UCM_LINK_OR) || swap->other_x->link != link ||
        !swaps_whole_phrases(swap) || swap->question->pairs_lists ||
        !(swap->x->starts_phrase || ucm_term_is_name(swap->x)) ||
        has_number(swap->x, swap->x_length + swap->y_length))
        return false;
    if (!swap->x->starts_phrase && swap->start > 0 && ucm_term_is_name(swap->x - 1))
        return false;
    if (swap->question->compares)
        return ends_phrase(swap, swap->question);
    bool names = (ucm_term_is_name(swap->x) || ucm_term_is_name(swap->other_x)) &&
                 (ucm_term_is_name(swap->y) || ucm_term_is_name(swap->other_y));
    bool alike = swap->question->statement && swap->x->word->form != UCM_FORM_ED &&
                 swap->y->word->form != UCM_FORM_ED && swap->x_length <= 2 && swap->y_length <= 2;
    return (names || alike || link == UCM_LINK_OR) && ends_phrase(swap, swap->question);
}

/* "5 May", "May 5"; "River Thames", "Thames River". */
static bool turns_label(const struct ucm_swap *swap)
{
    if (swap->x_length != 1 || swap->y->link || swap->other_x->link || swap->y->after_pause ||
        swap->other_x->after_pause)
        return false;
    if (swap->x->role == UCM_ROLE_MONTH)
        return swap->y_length == 1 && swap->y->role == UCM_ROLE_NUMBER;
    return swap->x->role == UCM_ROLE_TITLE &&
           (ucm_term_is_name(swap->y) || swap->y->role == UCM_ROLE_NUMBER) &&
           is_one_phrase(swap->y, swap->y_length);
}

/* "a retired Egyptian actress", "an Egyptian retired actress". */
static bool turns_adjectives(const struct ucm_swap *swap)
{
    const struct ucm_term *noun = term_after(swap, swap->question);
    return swap->question->statement && swap->x_length == 1 && swap->y_length == 1 &&
           swap->x->starts_phrase && !swap->y->starts_phrase && !swap->other_x->starts_phrase &&
           noun && !noun->starts_phrase && !ucm_term_is_name(noun) &&
           ucm_term_is_name(swap->x) != ucm_term_is_name(swap->y) && !has_number(swap->x, 2);
}

/* "In Python, sort a list", and "to Paris from London". */
static bool moves_adjunct(const struct ucm_swap *swap)
{
    if (!is_adjunct(swap->x) || !ends_phrase(swap, swap->question) || !swap->y->starts_phrase)
        return false;
    if (swap->start == 0 && !is_adjunct(swap->y))
        return true;
    bool inside_route = swap->start > 0 && swap->x[-1].link >= UCM_LINK_TO &&
                        (swap->x->link >= UCM_LINK_TO) != (swap->y->link >= UCM_LINK_TO);
    return is_adjunct(swap->y) && (swap->start == 0 || swaps_whole_phrases(swap)) &&
           !inside_route &&
           (swap->x->link != swap->y->link ||
            has_number(swap->x, swap->x_length) != has_number(swap->y, swap->y_length));
}

/* "How is cheese made", "how to make cheese"; 密码怎么重置, 怎么重置密码. */
static bool fronts_object(const struct ucm_swap *swap)
{
    bool names_method = swap->y->link == UCM_LINK_OWNED && swap->question->chinese &&
                        swap->question->asks_way && !term_after(swap, swap->question) &&
                        swap->other_y->word > swap->other->words;
    if (swap->start > 0 || (swap->y->link && !names_method) || swap->other_x->link ||
        !is_one_phrase(swap->x, swap->x_length))
        return false;
    bool marked_object = swap->x->link == UCM_LINK_SOFT && swap->x->words > 0 &&
                         swap->x->word > swap->question->words && swap->x->word[-1].first == U'把';
    return swap->y->after_topic || names_method || marked_object ||
           (swap->y_length == 1 && swap->y->voice == UCM_PASSIVE &&
            swap->other_y->voice == UCM_ACTIVE);
}

bool ucm_swap_allow(const struct ucm_swap *swap)
{
    if (turns_owner(swap) || turns_conjuncts(swap) || turns_label(swap) || turns_adjectives(swap)) {
        swap->y->link = swap->x->link;
        swap->x->link = swap->other_x->link;
        return true;
    }
    if (fronts_object(swap)) {
        swap->y->voice = swap->other_y->voice;
        return true;
    }
    return moves_adjunct(swap);
}
