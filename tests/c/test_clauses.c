#include "answers/guards/guard.h"
#include "python_abi.h"
#include "support.h"

struct split {
    const char *question, *clauses[UCM_MAX_CLAUSES];
};

static void assert_splits(const struct split *splits, size_t count)
{
    for (const struct split *split = splits; split < splits + count; split++) {
        char out[512];
        int found = ucm_private_clauses(split->question, strlen(split->question), out, sizeof out);
        int expected = 0;
        while (expected < UCM_MAX_CLAUSES && split->clauses[expected])
            expected++;
        if (found != expected)
            fail_msg("%s: %d clauses, not %d", split->question, found, expected);
        const char *clause = out;
        for (int i = 0; i < found; i++, clause += strlen(clause) + 1)
            assert_string_equal(clause, split->clauses[i]);
    }
}

static void sentences_are_clauses(void **state)
{
    (void)state;
    static const struct split splits[] = {
        {"What is TCP? And what is UDP?", {"What is TCP?", "what is UDP?"}},
        {"I use Debian. Is it safe?", {"I use Debian.", "Is it safe?"}},
        {"Define mass; define weight", {"Define mass", "define weight"}},
        {"One? Two? Three? Four? Five?", {"One?", "Two?", "Three?", "Four?"}},
        {"什么是熵？另外，它有什么用？", {"什么是熵？", "它有什么用？"}},
    };
    assert_splits(splits, UCM_COUNT(splits));
}

static void joined_questions_are_cut(void **state)
{
    (void)state;
    static const struct split splits[] = {
        {"What is TCP and how does it differ from UDP?",
         {"What is TCP", "how does it differ from UDP?"}},
        {"Who was Euler, and what's he known for?", {"Who was Euler", "what's he known for?"}},
        {"什么是机器学习，以及它与人工智能的关系？", {"什么是机器学习", "它与人工智能的关系？"}},
        {"什么是熵，怎么计算？", {"什么是熵", "怎么计算？"}},
    };
    assert_splits(splits, UCM_COUNT(splits));
}

static void conjuncts_share_what_surrounds_them(void **state)
{
    (void)state;
    static const struct split splits[] = {
        {"How do I install X and Y on Z?",
         {"How do I install X on Z?", "How do I install Y on Z?"}},
        {"How do I feed a cat and a dog?", {"How do I feed a cat?", "How do I feed a dog?"}},
        {"如何安装Git和Vim？", {"如何安装Git？", "如何安装Vim？"}},
    };
    assert_splits(splits, UCM_COUNT(splits));
}

static void simple_questions_stay_whole(void **state)
{
    (void)state;
    static const struct split splits[] = {
        {"", {NULL}},
        {"  ?  ", {NULL}},
        {"What is a sandwich?", {NULL}},
        {"What is the difference between X and Y?", {NULL}},
        {"Is black and white film dear?", {NULL}},
        {"Who sang \"Stop! And why not\"?", {NULL}},
        {"Explain for (i = 0; i < n; i++)", {NULL}},
        {"Did Dr. Lee meet J. Smith?", {NULL}},
        {"TCP和UDP有什么区别？", {NULL}},
        {"在北京，怎么坐地铁？", {NULL}},
    };
    assert_splits(splits, UCM_COUNT(splits));
}

static void what_does_not_fit_gives_no_clauses(void **state)
{
    (void)state;
    char out[2 * UCM_MAX_QUESTION_BYTES], question[UCM_MAX_QUESTION_BYTES + 1] = "Why? How?";
    size_t bytes = strlen(question);
    assert_int_equal(ucm_private_clauses(question, bytes, out, sizeof "Why? How?"), 2);
    assert_int_equal(ucm_private_clauses(question, bytes, out, sizeof "Why? How?" - 1), 0);
    assert_int_equal(ucm_private_clauses(question, bytes, NULL, 0), 0);
    assert_int_equal(ucm_private_clauses(question, bytes + 1, out, sizeof out), 0);
    memset(question + bytes, ' ', sizeof question - bytes);
    assert_int_equal(ucm_private_clauses(question, sizeof question - 1, out, sizeof out), 2);
    assert_int_equal(ucm_private_clauses(question, sizeof question, out, sizeof out), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sentences_are_clauses),
        cmocka_unit_test(joined_questions_are_cut),
        cmocka_unit_test(conjuncts_share_what_surrounds_them),
        cmocka_unit_test(simple_questions_stay_whole),
        cmocka_unit_test(what_does_not_fit_gives_no_clauses),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
