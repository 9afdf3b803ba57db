/* Cuts a compound question into the questions that it joins. English and Chinese. */
#include "answers/guards/guard.h"
#include "base/util.h"
#include "python_abi.h"

struct span {
    const char *start, *end;
};

struct output {
    char *next;
    size_t room;
    int count;
    bool overflowed;
};

/* Each choice in a list ends with a bar. */
static const char stops[] = "?|!|;|？|！|；|。|";
static const char commas[] = ",|，|";
static const char joiners[] = "and also|and then|and|but|also|";
static const char chinese_joiners[] = "以及|并且|而且|另外|还有|同时|然后|此外|并|";
static const char openers[] = "what|which|who|when|where|why|how|is|are|does|do|did|can|could|"
                              "should|will|would|explain|describe|tell|give|show|list|";
static const char chinese_question_words[] = "什么|怎么|怎样|如何|为何|哪|谁|多少|吗|";
static const char abbreviations[] = "mr|mrs|ms|dr|st|vs|etc|jr|prof|";
static const char articles[] = "a|an|the|my|";
static const char conjunct_ends[] = "on|in|at|for|with|to|from|of|using|";
static const char takes_both[] = "between|both|compare|differ|different|difference|differences|"
                                 "together|combine|mix|merge|same|similar|related|common|sum|pros|";
static const char chinese_takes_both[] = "区别|差别|差异|不同|关系|比较|对比|之间|一起|哪个|";

static bool is_letter(char c)
{
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
}

static bool is_in_word(char c)
{
    return is_letter(c) || (c >= '0' && c <= '9') || c == '_' || c == '+' || c == '#' || c == '-';
}

static bool is_space(char c)
{
    return c == ' ' || (c >= '\t' && c <= '\r');
}

/* The bytes of the choice that `text` starts with, or 0. English choices match whole words. */
static size_t starts_with(struct span text, const char *choices)
{
    size_t left = (size_t)(text.end - text.start);
    for (size_t bytes; *choices; choices += bytes + 1) {
        bytes = strcspn(choices, "|");
        size_t same = 0;
        while (same < bytes && same < left &&
               (text.start[same] | (is_letter(text.start[same]) ? ' ' : 0)) == choices[same])
            same++;
        if (same == bytes &&
            !(is_letter(*choices) && bytes < left && is_in_word(text.start[bytes])))
            return bytes;
    }
    return 0;
}

static struct span from(struct span text, const char *start)
{
    return (struct span){start, text.end};
}

static const char *find(struct span text, const char *choices)
{
    for (const char *at = text.start; at < text.end; at++)
        if ((at == text.start || !is_in_word(at[-1]) || !is_in_word(*at)) &&
            starts_with(from(text, at), choices))
            return at;
    return NULL;
}

static struct span trimmed(struct span text)
{
    while (text.start < text.end && is_space(*text.start))
        text.start++;
    while (text.start < text.end && is_space(text.end[-1]))
        text.end--;
    return text;
}

static struct span after(struct span text, const char *choices)
{
    return trimmed(from(text, text.start + starts_with(text, choices)));
}

static const char *word_start(struct span text, const char *end)
{
    while (end > text.start && is_in_word(end[-1]))
        end--;
    return end;
}

static void append(struct output *output, const char *start, const char *end)
{
    size_t bytes = (size_t)(end - start);
    output->overflowed |= bytes > output->room;
    if (output->overflowed)
        return;
    memcpy(output->next, start, bytes);
    output->next += bytes;
    output->room -= bytes;
}

static void finish_clause(struct output *output, struct span last_part)
{
    static const char terminator = '\0';
    append(output, last_part.start, last_part.end);
    append(output, &terminator, &terminator + 1);
    output->count++;
}

static bool is_full_stop(struct span text, const char *at)
{
    if (*at != '.' || at + 1 == text.end || !is_space(at[1]))
        return false;
    struct span word = {word_start(text, at), at};
    return word.end - word.start > 1 && !starts_with(word, abbreviations);
}

/* Where the next clause starts if a conjunction or a comma at `at` joins two, or NULL. */
static const char *past_joint(struct span text, const char *at)
{
    bool comma = starts_with(from(text, at), commas) > 0;
    if (!comma && (*at != ' ' || is_space(at[-1])))
        return NULL;
    struct span rest = after(from(text, at), commas);
    if (starts_with(rest, joiners) && starts_with(after(rest, joiners), openers))
        return after(rest, joiners).start;
    if (comma && starts_with(rest, chinese_joiners))
        return after(after(rest, chinese_joiners), commas).start;
    if (comma && find((struct span){text.start, at}, chinese_question_words) &&
        find(rest, chinese_question_words))
        return rest.start;
    return NULL;
}

/* Takes the first clause off `text`, which is trimmed. Nothing quoted or bracketed is cut. */
static struct span take_clause(struct span *text)
{
    struct span whole = *text;
    int depth = 0;
    bool quoted = false;
    for (const char *at = whole.start; at < whole.end; at++) {
        struct span rest = from(whole, at);
        quoted ^= *at == '"' || *at == '`';
        depth += starts_with(rest, "(|[|{|（|“|《|") > 0;
        depth -= depth > 0 && starts_with(rest, ")|]|}|）|”|》|");
        if (quoted || depth > 0 || at == whole.start)
            continue;
        size_t stop = is_full_stop(whole, at) ? 1 : starts_with(rest, stops);
        if (stop > 1 || (stop == 1 && (at + 1 == whole.end || is_space(at[1]) || at[1] & 0x80))) {
            *text = trimmed(from(whole, at + stop));
            while (starts_with(*text, stops))
                *text = after(*text, stops);
            *text = after(after(after(*text, joiners), chinese_joiners), commas);
            return trimmed((struct span){whole.start, starts_with(rest, ";|；|") ? at : at + stop});
        }
        const char *next = past_joint(whole, at);
        if (next) {
            text->start = next;
            return trimmed((struct span){whole.start, at});
        }
    }
    text->start = text->end;
    return whole;
}

/* Only conjuncts of one word are tried: without a parser, longer ones have no visible edges. */
static void distribute(struct span text, struct output *output)
{
    static const char conjunctions[] = "and|和|与|";
    const char *joint = find(text, conjunctions);
    if (!joint || find(text, takes_both) || find(text, chinese_takes_both) || find(text, "\"|`|"))
        return;
    struct span first = trimmed((struct span){text.start, joint});
    first.start = word_start(text, first.end);
    struct span second = after(after(from(text, joint), conjunctions), articles);
    struct span tail = second;
    while (tail.start < tail.end && is_in_word(*tail.start))
        tail.start++;
    second.end = tail.start;
    struct span next = trimmed(tail);
    bool goes_on = next.start < next.end && is_in_word(*next.start);
    if (first.start == first.end || first.start == text.start || second.start == second.end ||
        (goes_on && !starts_with(next, conjunct_ends)))
        return;
    append(output, text.start, first.end);
    finish_clause(output, tail);
    append(output, text.start, first.start);
    append(output, second.start, second.end);
    finish_clause(output, tail);
}

int ucm_private_clauses(const char *question, size_t bytes, char *out, size_t capacity)
{
    if (bytes == 0 || bytes > UCM_MAX_QUESTION_BYTES || memchr(question, '\0', bytes))
        return 0;
    struct span whole = trimmed((struct span){question, question + bytes}), rest = whole;
    struct span clauses[UCM_MAX_CLAUSES];
    size_t count = 0;
    while (count < UCM_MAX_CLAUSES && rest.start < rest.end)
        clauses[count++] = take_clause(&rest);

    struct output output = {.room = capacity};
    output.next = out;
    if (count == 1)
        distribute(whole, &output);
    else
        for (size_t i = 0; i < count; i++)
            finish_clause(&output, clauses[i]);
    return output.overflowed ? 0 : output.count;
}
