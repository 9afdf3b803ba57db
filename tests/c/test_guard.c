#include "answers/guards/guard.h"
#include "support.h"

#include <stdlib.h>

#define NEAR 0.95F
#define ASSERT_PAIRS(veto, pairs) assert_pairs(veto, pairs, UCM_COUNT(pairs), NEAR)

struct pair {
    const char *a, *b;
};

/* The copies have no terminator, so that a sanitizer sees a read past the end. */
static const char *guard(const char *a, size_t a_bytes, const char *b, size_t b_bytes,
                         float similarity)
{
    char *asked = malloc(ucm_max(a_bytes, 1)), *stored = malloc(ucm_max(b_bytes, 1));
    assert_non_null(asked);
    assert_non_null(stored);
    memcpy(asked, a, a_bytes);
    memcpy(stored, b, b_bytes);
    const char *veto = ucm_guard(asked, a_bytes, stored, b_bytes, similarity);
    free(asked);
    free(stored);
    return veto ? veto : "none";
}

static void assert_pairs(const char *veto, const struct pair *pairs, size_t count, float similarity)
{
    size_t wrong = 0;
    for (const struct pair *pair = pairs; pair < pairs + count; pair++) {
        const char *forward = guard(pair->a, strlen(pair->a), pair->b, strlen(pair->b), similarity);
        const char *backward =
            guard(pair->b, strlen(pair->b), pair->a, strlen(pair->a), similarity);
        if (strcmp(forward, veto) != 0 || strcmp(backward, veto) != 0) {
            print_error("%s | %s: %s and %s, not %s\n", pair->a, pair->b, forward, backward, veto);
            wrong++;
        }
    }
    assert_int_equal(wrong, 0);
}

static void frames_and_politeness_do_not_matter(void **state)
{
    (void)state;
    static const struct pair pairs[] = {
        {"How do I reset my password?", "how can i reset my password"},
        {"How do I reset my password?", "What's the way to reset my password?"},
        {"How do I reset my password?", "Hi, could you show me how to reset a password? Thanks!"},
        {"What is the capital of France?", "Tell me the capital of France"},
        {"How do you clean your oven?", "How do I clean my oven?"},
        {"Is Pluto a planet?", "Do you know if Pluto is a planet?"},
        {"When did the war end?", "In which year did the war end?"},
        {"How tall is Everest?", "What is the height of Everest?"},
        {"How much does a piano cost?", "What is the price of a piano?"},
        {"Who wrote Emma?", "Who is the author of Emma?"},
        {"What causes tides?", "Why do tides happen?"},
        {"Why won't my car start?", "Why is my car not starting?"},
        {"How many seeds are in a melon?", "How many seeds does a melon have?"},
        {"Convert 5 miles to km", "What is 5 miles in kilometres?"},
        {"Can I freeze soup?", "Can you freeze soup?"},
        {"What should I do if my key breaks?", "My key breaks. What do I do?"},
        {"什么是人工智能？", "人工智能是什么？"},
        {"什么是人工智能？", "请介绍一下人工智能"},
        {"什么是人工智能？", "能解释一下什么是人工智能吗？"},
        {"狗能吃葡萄吗？", "狗可不可以吃葡萄"},
        {"天空为什么是蓝色的？", "为何天空是蓝色的"},
        {"糖尿病有哪些症状？", "糖尿病的症状是什么？"},
    };
    ASSERT_PAIRS("none", pairs);
}

static void synonyms_and_inflections_do_not_matter(void **state)
{
    (void)state;
    static const struct pair pairs[] = {
        {"Where can I buy a cheap sofa?", "Where do I purchase inexpensive couches?"},
        {"How does a fridge work?", "How do refrigerators work?"},
        {"How do I turn the alarm off?", "How do I disable the alarm?"},
        {"Who leads the USA?", "Who leads the United States?"},
        {"How many ounces are in a pound?", "How many ounces make up one pound?"},
        {"What is 25 + 1,000?", "What is twenty-five plus one thousand?"},
        {"Who was the 3rd king?", "Who was the third king?"},
        {"How do I add a footnote?", "How do I insert a footnote?"},
        {"How do I keep bread from molding?", "How do I stop bread from molding?"},
        {"How do I plan a 4-day hike?", "How do I plan a four-day hike?"},
        {"怎么打开蓝牙？", "如何开启蓝牙"},
        {"玛丽·雪莱是谁？", "谁是玛莉·雪莱？"},
        {"三十五加二等于几？", "35+2等于多少"},
    };
    ASSERT_PAIRS("none", pairs);
}

static void known_moves_keep_the_meaning(void **state)
{
    (void)state;
    static const struct pair pairs[] = {
        {"What is the capital of France?", "Which city is France's capital?"},
        {"How do I sort a list in Python?", "In Python, how do I sort a list?"},
        {"How do I sort a list in Python?", "How do I sort a Python list?"},
        {"Flights from London to Paris", "Flights to Paris from London"},
        {"What is the difference between TCP and UDP?", "How do UDP and TCP differ?"},
        {"Should I learn Python or Java?", "Should I learn Java or Python?"},
        {"How is cheese made?", "How do you make cheese?"},
        {"Was Carthage destroyed by Rome?", "Did Rome destroy Carthage?"},
        {"What happened on 5 May 1821?", "What happened on May 5, 1821?"},
        {"What do owls eat?", "What is eaten by owls?"},
        {"How do I sort a list in Python?", "python how to sort a list"},
        {"Excel怎么冻结首行？", "在Excel里如何冻结首行？"},
        {"Python怎么安装？", "怎么安装Python？"},
        {"怎么重置密码？", "密码怎么重置？"},
        {"谁发明了电话？", "电话是谁发明的？"},
        {"TCP和UDP有什么区别？", "UDP与TCP的区别是什么？"},
        {"如何在Python中对列表排序？", "怎么用Python对列表排序"},
    };
    ASSERT_PAIRS("none", pairs);
}

static void statements_allow_more_than_questions(void **state)
{
    (void)state;
    static const struct pair same[] = {
        {"The mill opened in 1902 in a town near Leeds.",
         "In 1902, the mill opened in a city near Leeds."},
        {"The choir toured Spain, Italy and Malta by bus.",
         "The choir toured Malta, Spain and Italy by bus."},
        {"The old barge sank in the River Trent, and it was raised.",
         "The old barge sank in the Trent River and was raised."},
        {"该工厂于1958年建造，并且生产钢铁。", "工厂在1958年修建，生产钢铁。"},
    };
    static const struct pair other_word[] = {
        {"Which town is the oldest?", "Which city is the oldest?"},
        {"The mill opened in 1902 near the old canal.",
         "The mill closed in 1902 near the old canal."},
        {"The mill opened in 1902 near the old canal.", "The mill opened in 1902 near the canal."},
    };
    static const struct pair other_order[] = {
        {"The guard was attacked near the old bridge.", "The guard attacked near the old bridge."},
        {"The prizes went respectively to Ann and Bob.",
         "The prizes went respectively to Bob and Ann."},
        {"他出生于北京，在上海去世。", "他在上海出生，在北京去世。"},
        {"The senator voted for the new farm bill.", "The senator voted on the new farm bill."},
    };
    ASSERT_PAIRS("none", same);
    ASSERT_PAIRS("word", other_word);
    ASSERT_PAIRS("order", other_order);
}

static void a_move_that_may_change_what_a_phrase_modifies_is_vetoed(void **state)
{
    (void)state;
    static const struct pair pairs[] = {
        {"The clerk wrote to the mayor and spoke of the flood with alarm.",
         "The clerk wrote with alarm to the mayor and spoke of the flood."},
        {"The crew quickly raised the mast and left the bay.",
         "The crew raised the mast and quickly left the bay."},
        {"The firm still owns the mine and runs the port.",
         "The firm owns the mine and still runs the port."},
        {"The museum owns a house on a boat and two maps.",
         "The museum owns a boat house and two maps."},
        {"The farm sells milk and chocolate to local shops.",
         "The farm sells milk chocolate to local shops."},
    };
    ASSERT_PAIRS("order", pairs);
}

static void negation_is_vetoed(void **state)
{
    (void)state;
    static const struct pair pairs[] = {
        {"Is it safe to swim here?", "Is it not safe to swim here?"},
        {"Why does it boot?", "Why doesn't it boot?"},
        {"Why does it boot?", "why doesnt it boot"},
        {"Why do cats sleep?", "Why do cats never sleep?"},
        {"How do I bake with eggs?", "How do I bake without eggs?"},
        {"How do I lock the door?", "How do I unlock the door?"},
        {"Which paints are toxic?", "Which paints are non-toxic?"},
        {"狗能吃葡萄吗？", "狗不能吃葡萄吗？"},
        {"他为什么来？", "他为什么没来？"},
        {"什么是糖饮料？", "什么是无糖饮料？"},
        {"告诉他", "别告诉他"},
        {"什么是成年人？", "什么是未成年人？"},
    };
    ASSERT_PAIRS("negation", pairs);
}

static void opposites_and_added_words_are_vetoed(void **state)
{
    (void)state;
    static const struct pair pairs[] = {
        {"How do I enable swap?", "How do I disable swap?"},
        {"How do I turn on the fan?", "How do I turn the fan off?"},
        {"Can I eat before surgery?", "Can I eat after surgery?"},
        {"What is the max dose?", "What is the min dose?"},
        {"How do I cook rice?", "How do I cook brown rice?"},
        {"Explain gravity", "Explain gravity briefly"},
        {"What is life?", "What is the meaning of life?"},
        {"What is a joke?", "Tell me a joke"},
        {"What is a nurse?", "What does a nurse do?"},
        {"What is a function?", "What is the main function?"},
        {"Can I take aspirin?", "Should I take aspirin?"},
        {"How do I install nginx?", "How do I configure nginx?"},
        {"What is the best way to travel?", "What is the easiest way to travel?"},
        {"What is a plan?", "What is a plane?"},
        {"What does it differ from?", "What does it differ?"},
        {"What is a suit?", "What is a suite?"},
        {"What rhymes with big?", "What rhymes with large?"},
        {"what is the capital of france", "what is the capital of spain"},
        {"What rhymes with gift?", "What rhymes with present?"},
        {"Can I take aspirin on a plane?", "Can I bring aspirin on a plane?"},
        {"How do I keep a fire?", "How do I stop a fire?"},
        {"How do I keep logs from running jobs?", "How do I stop logs from running jobs?"},
        {"How do I change my phone?", "How do I update my phone?"},
        {"What is space?", "What is storage?"},
        {"How do I put a row?", "How do I insert a row?"},
        {"学是什么意思？", "学习是什么意思？"},
        {"怎么在柜子上放书？", "怎么在柜子里放书？"},
        {"怎么打开蓝牙？", "怎么关闭蓝牙？"},
        {"饭前可以吃药吗？", "饭后可以吃药吗？"},
        {"介绍一下人工智能", "简单介绍一下人工智能"},
        {"王丽是谁？", "王莉是谁？"},
        {"什么是对联？", "什么是联？"},
        {"法国的首都是什么？", "德国的首都是什么？"},
    };
    ASSERT_PAIRS("word", pairs);
}

static void numbers_and_signs_are_compared(void **state)
{
    (void)state;
    static const struct pair other_number[] = {
        {"What is 2+2?", "What is 2*2?"},
        {"What is 1.5 squared?", "What is 15 squared?"},
        {"What is -5 squared?", "What is 5 squared?"},
        {"What is 1-cos x?", "What is 1 cos x?"},
        {"What is 5!", "What is 5"},
        {"What can $5 buy?", "What can €5 buy?"},
        {"What happened on 3 May?", "What happened on 4 May?"},
        {"Who was the first king?", "Who was the second king?"},
        {"What is the largest city?", "What are the largest cities?"},
        {"三加五等于几？", "四加五等于几？"},
        {"三十是质数吗？", "十三是质数吗？"},
    };
    static const struct pair other_word[] = {
        {"How far is 5 km?", "How far is 5 miles?"},
        {"五公里有多远？", "五英里有多远？"},
    };
    ASSERT_PAIRS("number", other_number);
    ASSERT_PAIRS("word", other_word);
}

static void names_and_identifiers_are_compared(void **state)
{
    (void)state;
    static const struct pair pairs[] = {
        {"What is the capital of France?", "What is the capital of Spain?"},
        {"Explain gravity", "Explain gravity in French"},
        {"How do I learn C?", "How do I learn C++?"},
        {"How do I learn C#?", "How do I learn C++?"},
        {"What does foo_bar do?", "What does foo_baz do?"},
        {"What does getName return?", "What does getname return?"},
        {"What does ls -r do?", "What does ls -R do?"},
        {"How big is 10 MB?", "How big is 10 Mb?"},
        {"Where is Turkey from?", "Where is turkey from?"},
        {"Who owns Best Buy?", "Who owns Best Purchase?"},
        {"What is vitamin A for?", "What is vitamin D for?"},
        {"怎么安装Python？", "怎么安装Java？"},
    };
    ASSERT_PAIRS("name", pairs);
}

static void reversed_roles_are_vetoed(void **state)
{
    (void)state;
    static const struct pair pairs[] = {
        {"Flights from London to Paris", "Flights from Paris to London"},
        {"Flights from London to Paris", "Flights to London from Paris"},
        {"Convert Celsius to Fahrenheit", "Convert Fahrenheit to Celsius"},
        {"Is A bigger than B?", "Is B bigger than A?"},
        {"The dog bites the man", "The man bites the dog"},
        {"Who loves Alice?", "Who does Alice love?"},
        {"How do sharks eat?", "How are sharks eaten?"},
        {"What eats owls?", "What is eaten by owls?"},
        {"Was Carthage destroyed by Rome?", "Did Carthage destroy Rome?"},
        {"Who is the friend of Ann's father?", "Who is the father of Ann's friend?"},
        {"What is a glass of wine?", "What is a wine glass?"},
        {"What is the speed of sound?", "What is the sound of speed?"},
        {"What is chocolate milk?", "What is milk chocolate?"},
        {"How do I run Linux on Windows?", "How do I run Windows on Linux?"},
        {"Should I wash and dry it?", "Should I dry and wash it?"},
        {"What is 5 - 3?", "What is 3 - 5?"},
        {"What is (1+2)*3?", "What is 1+(2*3)?"},
        {"从北京到上海要多久？", "从上海到北京要多久？"},
        {"太阳比月亮大吗？", "月亮比太阳大吗？"},
        {"什么导致失眠？", "失眠导致什么？"},
        {"Python怎么安装？", "怎么用Python安装？"},
        {"什么是牛奶？", "什么是奶牛？"},
    };
    ASSERT_PAIRS("order", pairs);
}

static void the_kind_of_question_is_compared(void **state)
{
    (void)state;
    static const struct pair pairs[] = {
        {"Who built it?", "Why was it built?"},
        {"When do bats sleep?", "How do bats sleep?"},
        {"What do sharks eat?", "Do sharks eat?"},
        {"What year did it end?", "What day did it end?"},
        {"能否退货", "能退货"},
        {"How do I write a poem?", "Write a poem"},
        {"怎么学钢琴？", "为什么学钢琴？"},
        {"谁打败了曹操？", "曹操打败了谁？"},
        {"水果有哪些？", "水果是什么？"},
    };
    ASSERT_PAIRS("question", pairs);
}

static void tense_is_compared(void **state)
{
    (void)state;
    static const struct pair pairs[] = {
        {"Who is the president?", "Who was the president?"},
        {"Who is the president?", "Who will be the president?"},
        {"Who owns the paper?", "Who owned the paper?"},
        {"Why is he bored?", "Why is he boring?"},
        {"The firm buys old ships for scrap metal.", "The firm bought old ships for scrap metal."},
        {"谁是总统？", "谁曾是总统？"},
        {"谁是总统？", "谁将是总统？"},
    };
    ASSERT_PAIRS("tense", pairs);
}

static void person_is_compared(void **state)
{
    (void)state;
    static const struct pair pairs[] = {
        {"What is my name?", "What is your name?"},
        {"What is my IP address?", "What is an IP address?"},
        {"Where is my phone?", "Where is the phone?"},
        {"Can I swim?", "Can you swim?"},
        {"Should I be trusted?", "Should you be trusted?"},
        {"Can I read this file?", "Can you read this file?"},
        {"How do I store my data?", "How do you store my data?"},
        {"He left the firm in 1990 after a long strike.",
         "She left the firm in 1990 after a long strike."},
        {"怎么删除好友？", "好友怎么删除我？"},
        {"我的名字是什么？", "你的名字是什么？"},
    };
    ASSERT_PAIRS("person", pairs);
}

static void quotations_code_and_passages_must_be_exact(void **state)
{
    (void)state;
    static const struct pair other_text[] = {
        {"Translate \"I bought a car\" to French", "Translate \"I purchased a car\" to French"},
        {"Translate I see a car to French", "Translate I see the car to French"},
        {"Who sang \"Hello world\"?", "Who sang \"hello world\"?"},
        {"Fix this: he go to a school", "Fix this: he goes to a school"},
        {"Why is x == y false?", "Why is X == y false?"},
        {"What does `x y` match?", "What does `x, y` match?"},
        {"Explain\nif x:\n  y\n  z", "Explain\nif x:\n  y\nz"},
        {"翻译：我买了书", "翻译：我购买了书"},
    };
    static const struct pair same[] = {
        {"What does \"sonder\" mean?", "What is the meaning of sonder?"},
        {"Translate \"good night\" to French", "Please translate “good night” into French."},
        {"What is 2x+3=7?", "Please explain 2x + 3 = 7"},
    };
    ASSERT_PAIRS("verbatim", other_text);
    ASSERT_PAIRS("none", same);
}

static void other_languages_must_be_equal(void **state)
{
    (void)state;
    static const struct pair same[] = {
        {"¿Dónde está Él?", "dónde  está él"},
        {"Где Москва?", "где москва"},
    };
    static const struct pair other_word[] = {
        {"Il a une information", "Il une information"},
        {"Él va a casa", "Él va casa"},
        {"Где Москва?", "Москва где?"},
        {"東京は日本の首都ですか", "東京は日本首都ですか"},
        {"What is Python?", "什么是Python？"},
    };
    ASSERT_PAIRS("none", same);
    ASSERT_PAIRS("word", other_word);
}

static void a_mild_word_needs_a_high_similarity(void **state)
{
    (void)state;
    static const struct pair pairs[] = {
        {"How long do cats live?", "How long do cats usually live?"},
        {"Why is the sky blue?", "Why does the sky look blue?"},
        {"How long does milk last?", "How long does milk keep?"},
    };
    assert_pairs("none", pairs, UCM_COUNT(pairs), NEAR);
    assert_pairs("word", pairs, UCM_COUNT(pairs), 0.8F);
}

static void one_word_is_found_in_a_long_passage(void **state)
{
    (void)state;
    static const char sentence[] = "The tide rose over the causeway at dusk. ";
    char a[40 * sizeof sentence] = "Please ", b[sizeof a] = "Kindly ";
    size_t bytes = strlen(a);
    for (; bytes + sizeof sentence < sizeof a; bytes += strlen(sentence)) {
        memcpy(a + bytes, sentence, sizeof sentence);
        memcpy(b + bytes, sentence, sizeof sentence);
    }
    assert_string_equal(guard(a, bytes, b, bytes, 1), "none");
    strstr(b + bytes / 2, "dusk")[0] = 'm';
    assert_string_equal(guard(a, bytes, b, bytes, 1), "word");
}

static void any_bytes_get_an_answer(void **state)
{
    (void)state;
    char a[UCM_MAX_QUESTION_BYTES + 1], b[sizeof a];
    for (size_t i = 0; i < sizeof a; i++)
        a[i] = b[i] = "the x "[i % 6];
    assert_string_equal(guard(a, sizeof a - 1, b, sizeof b - 1, 1), "none");
    assert_string_equal(guard(a, sizeof a, b, sizeof b, 1), "length");
    assert_string_equal(guard(a, sizeof a - 1, b, sizeof b - 7, 1), "length");
    assert_string_equal(guard("", 0, "", 0, 1), "length");
    assert_string_equal(guard("?", 1, "!", 1, 1), "length");
    assert_string_equal(guard("why \xff", 5, "why \xfe", 5, 1), "number");
    assert_string_equal(guard("why \xe4\xb8", 6, "Why \xe4\xb8", 6, 1), "none");
    assert_string_equal(guard("why\0 x", 6, "why\0 y", 6, 1), "word");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(frames_and_politeness_do_not_matter),
        cmocka_unit_test(synonyms_and_inflections_do_not_matter),
        cmocka_unit_test(known_moves_keep_the_meaning),
        cmocka_unit_test(statements_allow_more_than_questions),
        cmocka_unit_test(a_move_that_may_change_what_a_phrase_modifies_is_vetoed),
        cmocka_unit_test(negation_is_vetoed),
        cmocka_unit_test(opposites_and_added_words_are_vetoed),
        cmocka_unit_test(numbers_and_signs_are_compared),
        cmocka_unit_test(names_and_identifiers_are_compared),
        cmocka_unit_test(reversed_roles_are_vetoed),
        cmocka_unit_test(the_kind_of_question_is_compared),
        cmocka_unit_test(tense_is_compared),
        cmocka_unit_test(person_is_compared),
        cmocka_unit_test(quotations_code_and_passages_must_be_exact),
        cmocka_unit_test(other_languages_must_be_equal),
        cmocka_unit_test(a_mild_word_needs_a_high_similarity),
        cmocka_unit_test(one_word_is_found_in_a_long_passage),
        cmocka_unit_test(any_bytes_get_an_answer),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
