#include "answers/guards/order.h"

#include "answers/guards/order_links.h"
#include "answers/guards/order_swaps.h"

enum { MAX_MOVES = 5, LONGEST_MOVE = 48, SHARED_START = 3 };

static bool same_terms(const struct ucm_term *a, const struct ucm_term *b, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (a[i].key != b[i].key)
            return false;
    return true;
}

static void reverse(struct ucm_term *terms, size_t count)
{
    for (size_t i = 0; i < count / 2; i++) {
        struct ucm_term kept = terms[i];
        terms[i] = terms[count - 1 - i];
        terms[count - 1 - i] = kept;
    }
}

static void rotate(struct ucm_term *terms, size_t first, size_t second)
{
    reverse(terms, first);
    reverse(terms + first, second);
    reverse(terms, first + second);
}

static bool swap_at(struct ucm_parsed_question *a, struct ucm_parsed_question *b, size_t start,
                    size_t mismatch)
{
    struct ucm_term *ours = a->terms + start, *theirs = b->terms + start;
    size_t room = ucm_min(a->term_count - start, LONGEST_MOVE);
    for (size_t x = 1; x < room; x++)
        for (size_t y = 1; x + y <= room && ours[x + y - 1].key == theirs[y - 1].key; y++) {
            if (start + x + y <= mismatch || !same_terms(ours, theirs + y, x))
                continue;
            struct ucm_swap forward = {a, b, start, x, y, ours, ours + x, theirs + y, theirs};
            struct ucm_swap backward = {b, a, start, y, x, theirs, theirs + y, ours + x, ours};
            const struct ucm_swap *swap = &forward;
            if (!ucm_swap_allow(swap))
                swap = ucm_swap_allow(&backward) ? &backward : NULL;
            if (swap) {
                rotate(swap->x, swap->x_length, swap->y_length);
                return true;
            }
        }
    return false;
}

static bool starts_item(const struct ucm_term *term)
{
    return term->link == UCM_LINK_AND || term->link == UCM_LINK_OR ||
           (term->after_pause && !term->link);
}

static bool continues_name(const struct ucm_term *term)
{
    return ucm_term_is_name(term) && !term->link && !term->starts_phrase;
}

static size_t item_length(const struct ucm_parsed_question *question, size_t start)
{
    size_t end = start + 1;
    while (end < question->term_count && continues_name(&question->terms[end]))
        end++;
    return end - start;
}

/* Where a list of names such as "A, B and C" ends, or 0 if none starts at `start`. */
static size_t list_end(const struct ucm_parsed_question *question, size_t start)
{
    const struct ucm_term *terms = question->terms;
    size_t at = start + item_length(question, start);
    for (; at < question->term_count && starts_item(&terms[at]) && ucm_term_is_name(&terms[at]);
         at += item_length(question, at))
        if (terms[at].link)
            return at + item_length(question, at);
    return 0;
}

/* Gives a list of names in `a` the order that it has in `b`. */
static bool reorder_list(struct ucm_parsed_question *a, const struct ucm_parsed_question *b,
                         size_t mismatch)
{
    size_t start = mismatch;
    while (start > 0 && continues_name(&a->terms[start]) && ucm_term_is_name(&a->terms[start - 1]))
        start--;
    size_t end = list_end(a, start);
    if (end == 0 || a->pairs_lists || end != list_end(b, start) ||
        !ucm_term_is_name(&a->terms[mismatch]) || !ucm_term_is_name(&b->terms[mismatch]) ||
        !ucm_links_agree(&a->terms[start], &b->terms[start], true))
        return false;
    for (size_t at = start, length; at < end; at += length) {
        length = item_length(b, at);
        size_t from = at;
        while (from < end && (item_length(a, from) != length ||
                              !same_terms(a->terms + from, b->terms + at, length)))
            from += item_length(a, from);
        if (from >= end)
            return false;
        a->terms[at].starts_phrase = true;
        rotate(a->terms + at, from - at, length);
        a->terms[at].link = b->terms[at].link;
    }
    return true;
}

static bool is_in_date(const struct ucm_term *term)
{
    return term->role == UCM_ROLE_NUMBER || term->role == UCM_ROLE_MONTH;
}

static size_t date_length(const struct ucm_parsed_question *question, size_t start)
{
    size_t end = start;
    while (end < question->term_count && is_in_date(&question->terms[end]) &&
           (end == start || !question->terms[end].link))
        end++;
    return end - start;
}

/* Brings the next date of `a` to where `b` has one, whatever else has moved in between. */
static bool pull_date(struct ucm_parsed_question *a, const struct ucm_parsed_question *b, size_t at)
{
    size_t length = date_length(b, at), from = at;
    while (from < a->term_count && !is_in_date(&a->terms[from]))
        from++;
    if (length == 0 || from == at || length != date_length(a, from) ||
        !(ucm_link_is_place(a->terms[from].link) || ucm_link_is_place(b->terms[at].link)))
        return false;
    rotate(a->terms + at, from - at, length);
    return true;
}

/* "B was beaten by A", "A beat B"; "what is eaten by A", "what does A eat". */
static bool undo_passive(struct ucm_parsed_question *a, const struct ucm_parsed_question *b,
                         size_t at)
{
    struct ucm_term *terms = a->terms + at;
    size_t room = ucm_min(a->term_count - at, LONGEST_MOVE), agent = 1;
    size_t verb = at == 0 && b->terms->subject && terms->after_be && !terms->link ? 0 : 1;
    while (verb < room && terms[verb].voice != UCM_PASSIVE)
        verb++;
    if (verb + 1 >= room || terms[verb + 1].link != UCM_LINK_BY)
        return false;
    while (verb + agent + 1 < room && b->terms[at + agent].key != terms[verb].key)
        agent++;
    const struct ucm_term *active = &b->terms[at + agent];
    if (active->key != terms[verb].key || active->voice != UCM_ACTIVE ||
        (verb > 0 ? active[1].link : at + agent + 1 < b->term_count) ||
        !same_terms(terms + verb + 1, b->terms + at, agent))
        return false;
    terms[verb].voice = UCM_ACTIVE;
    terms[verb + 1].link = terms->link;
    terms->link = UCM_LINK_NONE;
    rotate(terms, verb, 1);
    rotate(terms, verb + 1, agent);
    return true;
}

static bool rearrange(struct ucm_parsed_question *a, struct ucm_parsed_question *b, size_t at)
{
    for (size_t back = 0; back <= ucm_min(at, SHARED_START); back++)
        if (swap_at(a, b, at - back, at))
            return true;
    if (undo_passive(a, b, at) || undo_passive(b, a, at))
        return true;
    return a->statement && (reorder_list(a, b, at) || pull_date(a, b, at) || pull_date(b, a, at));
}

bool ucm_order_align(struct ucm_parsed_question *a, struct ucm_parsed_question *b)
{
    size_t moves = 0;
    for (size_t at = 0; at < a->term_count; at++)
        while (a->terms[at].key != b->terms[at].key)
            if (++moves > MAX_MOVES || !rearrange(a, b, at))
                return false;
    return true;
}
