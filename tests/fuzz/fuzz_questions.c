/* The guards and the clause splitter, which read whatever a client sends. */
#include "answers/guards/guard.h"
#include "fuzz.h"
#include "python_abi.h"

enum { LONGEST = 32, MOST_WORDS = 8 };

/* Random bytes seldom get as far as the rules of grammar and order; these words do. */
static const char *const words[] = {
    "how do I ", "what ", "is ",  "was ", "does ",   "has ", "can you ",     "the ",   "a ",
    "of ",       "and ",  "in ",  "by ",  "to ",     "'s ",  ", ",           "not ",   "my ",
    "turn ",     "off ",  "Ann ", "Bob ", "Python ", "May ", "5 ",           "moved ", "slowly ",
    "cat ",      "怎么",  "把",   "用",   "的",      "能否", "differs from "};

static void check_clauses(const char *text, size_t bytes)
{
    size_t capacity = bytes + bytes % 8 + 1;
    char *out = malloc(capacity);
    REQUIRE(out != NULL);
    int count = ucm_private_clauses(text, bytes, out, capacity);
    REQUIRE(count == 0 || (count >= 2 && count <= UCM_MAX_CLAUSES));
    for (const char *clause = out; count-- > 0; clause += strlen(clause) + 1)
        REQUIRE(*clause != '\0');
    free(out);
}

static size_t spell(const uint8_t *choices, size_t count, size_t first, char *text)
{
    char *end = text;
    for (size_t i = 0; i < count; i++)
        end = stpcpy(
            end, words[choices[i < count / 4 ? i : count / 4 + (i + first) % (count - count / 4)] %
                       UCM_COUNT(words)]);
    return (size_t)(end - text);
}

static void check_reordered(const uint8_t *data, size_t size)
{
    char a[MOST_WORDS * 16], b[sizeof a];
    size_t count = ucm_min(size - 1, MOST_WORDS);
    size_t bytes = spell(data + 1, count, 0, a);
    REQUIRE(spell(data + 1, count, data[0], b) == bytes);
    ucm_guard(a, bytes, b, bytes, 1);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size == 0)
        return 0;
    size = ucm_min(size, LONGEST);
    const char *text = (const char *)data;
    size_t cut = data[0] / 3 % size;
    if (data[0] % 3 == 0)
        check_reordered(data, size);
    else if (data[0] % 3 == 1)
        check_clauses(text + 1, size - 1);
    else
        ucm_guard(text + 1, cut, text + 1 + cut, size - 1 - cut, 1);
    return 0;
}
