#include "answers/guards/verbatim.h"

static void mark(struct ucm_word *words, size_t start, size_t end)
{
    for (size_t i = start; i < end; i++)
        if (words[i].verbatim == UCM_PROSE)
            words[i].verbatim = UCM_PASSAGE;
}

static bool shows_code(const struct ucm_word *words, size_t at, size_t count)
{
    if (ucm_word_is_sign(&words[at], "("))
        return at > 0 && !words[at].gap &&
               (words[at - 1].kind == UCM_WORD_LETTERS ||
                words[at - 1].kind == UCM_WORD_IDENTIFIER) &&
               at + 1 < count && words[at + 1].kind != UCM_WORD_HAN;
    return ucm_word_is_sign(&words[at], "{}[]<>|\\") ||
           (ucm_word_is_sign(&words[at], "=") && at + 1 < count);
}

static void mark_code(struct ucm_word *words, size_t count)
{
    size_t start = count, end = 0;
    for (size_t i = 0; i < count; i++) {
        if (start == count && !words[i].verbatim && shows_code(words, i, count))
            start = i > 0 && words[i - 1].kind != UCM_WORD_HAN ? i - 1 : i;
        if (words[i].kind == UCM_WORD_SIGN)
            end = ucm_word_is_sign(&words[i], ")]}") ? i + 1 : ucm_min(i + 2, count);
    }
    mark(words, start, end);
}

/* "Translate X to French" names its language last, and Chinese may put X before the verb. */
static void mark_task(struct ucm_word *words, size_t at, size_t count)
{
    if (words[at].kind == UCM_WORD_HAN) {
        mark(words, 0, count);
        return;
    }
    bool names_language = count > at + 3 && ucm_role_at(words + count - 2, 2) == UCM_ROLE_LINK;
    mark(words, at + 1, names_language ? count - 2 : count);
}

static void mark_passage(struct ucm_word *words, size_t count)
{
    size_t task = count;
    bool quotes = false;
    for (size_t i = 0; i < count; i++) {
        quotes |= words[i].verbatim == UCM_QUOTED;
        if (words[i].verbatim)
            continue;
        bool after_colon = i > 0 && ucm_word_is_sign(&words[i - 1], ":");
        if (words[i].gap >= UCM_GAP_LINE ||
            (after_colon &&
             (task < count || i > 3 || !ucm_role_asks(ucm_role_at(words + i, count - i))))) {
            mark(words, i, count);
            return;
        }
        if (task == count && ucm_role_at(words + i, count - i) == UCM_ROLE_TEXT_TASK)
            task = i;
    }
    if (task < count && !quotes)
        mark_task(words, task, count);
}

void ucm_verbatim_mark(struct ucm_word *words, size_t count)
{
    mark_passage(words, count);
    mark_code(words, count);
}

static bool same_run(const struct ucm_word *run, const struct ucm_word *other, size_t length)
{
    for (size_t i = 0; i < length; i++) {
        bool gap_matters =
            run[i].verbatim == UCM_QUOTED || ucm_max(run[i].gap, other[i].gap) >= UCM_GAP_LINE;
        if (run[i].spelling != other[i].spelling ||
            (i > 0 && (other[i].opens_quote || (gap_matters && run[i].gap != other[i].gap))))
            return false;
    }
    return run->verbatim != UCM_QUOTED || other->verbatim != UCM_QUOTED ||
           (other->opens_quote && (run->gap == other->gap || run->length > 1));
}

bool ucm_verbatim_kept(const struct ucm_parsed_question *question,
                       const struct ucm_parsed_question *other)
{
    size_t found = 0;
    for (size_t start = 0, end = 1; start < question->word_count; start = end++) {
        const struct ucm_word *run = &question->words[start];
        if (!run->verbatim)
            continue;
        while (end < question->word_count && question->words[end].verbatim == run->verbatim &&
               !question->words[end].opens_quote)
            end++;
        size_t length = end - start;
        while (found + length <= other->word_count && !same_run(run, &other->words[found], length))
            found++;
        found += length;
        if (found > other->word_count)
            return false;
    }
    return true;
}
