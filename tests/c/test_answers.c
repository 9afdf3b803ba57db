#include "answers/dot_products.h"
#include "answers/types.h"
#include "base/sys.h"
#include "python_abi.h"
#include "support.h"

#include <sqlite3.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define DIMENSIONS 100 /* not a multiple of the scan's step */
#define FOREVER INT64_MAX

struct asked {
    struct ucm_question question;
    float vector[DIMENSIONS];
    char text[32];
};

static const char *file(void)
{
    static char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/new/answers", disk_path);
    return path;
}

static ucm_answers *open_answers(uint64_t capacity)
{
    ucm_answers *answers = NULL;
    assert_int_equal(ucm_private_answers_open(file(), capacity, &answers), 0);
    return answers;
}

/* Each number has its own text, and its own random vector of tenths with either sign. */
static struct ucm_question *ask(struct asked *asked, unsigned number)
{
    *asked = (struct asked){.question = {.dimensions = DIMENSIONS, .max_age_ns = FOREVER}};
    memcpy(&asked->question.key, &number, sizeof number);
    int length = snprintf(asked->text, sizeof asked->text, "What is %u squared?", number);
    asked->question.text = (struct ucm_bytes){asked->text, (size_t)length};
    asked->question.vector = asked->vector;
    for (size_t i = 0; i < DIMENSIONS; i++)
        asked->vector[i] = rand_r(&number) & 256 ? 0.1F : -0.1F;
    return &asked->question;
}

static int try_put(ucm_answers *answers, const struct ucm_question *question, size_t reply_bytes)
{
    static const char reply[300000];
    return ucm_private_answers_put(answers, question, question->text.data, question->text.size,
                                   reply, reply_bytes, FOREVER);
}

static void put(ucm_answers *answers, unsigned number, size_t reply_bytes)
{
    assert_int_equal(try_put(answers, ask(&(struct asked){0}, number), reply_bytes), 0);
}

/* Passes `count` on, and holds a hit to the answer that `try_put` gave the question. */
static int checked(int count, struct ucm_answer *answer, const struct ucm_question *question)
{
    if (count == 1) {
        assert_int_equal(answer->text.size, question->text.size);
        assert_memory_equal(answer->text.data, question->text.data, question->text.size);
        ucm_private_answer_free(answer);
    }
    return count;
}

static int exact(ucm_answers *answers, const struct ucm_question *question)
{
    struct ucm_answer *answer = NULL;
    int count = ucm_private_answers_exact(answers, question, &answer);
    return checked(count, answer, question);
}

static int similar(ucm_answers *answers, const struct ucm_question *question)
{
    struct ucm_answer *answer = NULL;
    const char *veto;
    int count = ucm_private_answers_similar(answers, question, 0.8F, &answer, &veto);
    return checked(count, answer, question);
}

static int near(ucm_answers *answers, const struct ucm_question *question, float least)
{
    struct ucm_answer *found[UCM_MAX_NEIGHBOURS];
    int count = ucm_private_answers_near(answers, question, least, found);
    for (int i = 0; i < count; i++)
        assert_true(found[i]->similarity >= (i + 1 < count ? found[i + 1]->similarity : least));
    for (int i = 0; i < count; i++)
        ucm_private_answer_free(found[i]);
    return count;
}

static void simd_dot_products_equal_the_plain_ones(void **state)
{
    (void)state;
    enum { STRIDE = 3 * UCM_DOT_STEP, ROWS = 50 };
    int8_t codes[ROWS * STRIDE];
    unsigned seed = 1;
    for (size_t i = 0; i < sizeof codes; i++) /* the first two rows are the extremes */
        codes[i] = (int8_t)(i < STRIDE ? -127 : i / 2 < STRIDE ? 127 : rand_r(&seed) % 255 - 127);
    for (size_t query = 0; query < 4; query++) {
        int32_t fast[ROWS], plain[ROWS];
        ucm_dot_products(codes + query * STRIDE, codes, STRIDE, ROWS, fast);
        ucm_dot_products_plain(codes + query * STRIDE, codes, STRIDE, ROWS, plain);
        assert_memory_equal(fast, plain, sizeof fast);
    }
}

static void a_search_finds_the_nearest_that_any_handle_stored(void **state)
{
    (void)state;
    ucm_answers *writer = open_answers(UCM_GIB), *reader = open_answers(UCM_GIB);
    struct asked asked;
    for (unsigned number = 0; number < 1200; number++) {
        if (number == 10)
            assert_int_equal(similar(reader, ask(&asked, 10)), 0);
        put(writer, number, 0);
    }
    assert_int_equal(similar(reader, ask(&asked, 1199)), 1); /* past the rows read at a time */
    for (unsigned number = 0; number < 1200; number += 109) {
        ask(&asked, number);
        for (size_t i = 0; i < 9; i++)
            asked.vector[i] *= -1;
        assert_int_equal(similar(reader, &asked.question), 1); /* at 0.82 */
        asked.vector[9] *= -1;
        assert_int_equal(near(reader, &asked.question, 0.805F), 0);
        assert_int_equal(near(reader, &asked.question, 0.01F), UCM_MAX_NEIGHBOURS);
    }
    ucm_private_answers_close(writer);
    ucm_private_answers_close(reader);
}

static void hits_keep_to_their_scope_and_drafts_to_their_partition(void **state)
{
    (void)state;
    ucm_answers *answers = open_answers(UCM_GIB);
    struct asked asked;
    put(answers, 1, 0);
    for (uint8_t scope = 1; scope < 3 * UCM_MAX_NEIGHBOURS; scope++) {
        ask(&asked, 1);
        asked.question.scope.bytes[15] = asked.question.key.bytes[15] = scope;
        assert_int_equal(similar(answers, &asked.question), 0);
        assert_true(near(answers, &asked.question, 0.8F) > 0);
        assert_int_equal(try_put(answers, &asked.question, 0), 0);
        assert_int_equal(similar(answers, &asked.question), 1);
    }
    ask(&asked, 1)->partition.bytes[0] = 1;
    assert_int_equal(near(answers, &asked.question, 0.8F), 0);
    ucm_private_answers_close(answers);
}

static void replaced_and_removed_answers_hide_no_other(void **state)
{
    (void)state;
    ucm_answers *answers = open_answers(UCM_GIB), *other = open_answers(UCM_GIB);
    struct asked asked;
    for (int round = 0; round < 3 * UCM_MAX_NEIGHBOURS; round++) {
        put(other, 1, 0);
        assert_int_equal(similar(answers, ask(&asked, 2)), 0); /* sees it, but does not read it */
    }
    assert_int_equal(similar(answers, ask(&asked, 1)), 1);
    assert_int_equal(ucm_private_answers_remove(other, &(ucm_id){{1}}, &asked.question.key), 0);
    assert_int_equal(ucm_private_answers_remove(other, &asked.question.tenant, NULL), 1);
    assert_int_equal(similar(answers, &asked.question) + exact(answers, &asked.question), 0);
    ucm_private_answers_close(answers);
    ucm_private_answers_close(other);
}

static void answers_expire_and_may_be_too_old(void **state)
{
    (void)state;
    ucm_answers *answers = open_answers(UCM_GIB);
    struct asked asked;
    put(answers, 1, 0);
    assert_int_equal(ucm_private_answers_put(answers, ask(&asked, 2), "", 0, "", 0, 1000), 0);
    ucm_sleep(UCM_MILLISECOND);
    assert_int_equal(exact(answers, &asked.question) + near(answers, &asked.question, 0.8F), 0);
    assert_int_equal(exact(answers, ask(&asked, 1)), 1);
    asked.question.max_age_ns = 1000;
    assert_int_equal(exact(answers, &asked.question) + similar(answers, &asked.question), 0);
    ucm_private_answers_close(answers);
}

static uint64_t file_size(void)
{
    struct stat status;
    assert_int_equal(stat(file(), &status), 0);
    assert_int_equal(status.st_mode & 0777, 0600);
    return (uint64_t)status.st_size;
}

static void the_budget_evicts_what_was_used_longest_ago(void **state)
{
    (void)state;
    ucm_answers *answers = open_answers(2 * UCM_MIB);
    struct asked asked;
    for (unsigned number = 0; number < 100; number++) {
        put(answers, number, 50000);
        assert_int_equal(exact(answers, ask(&asked, 0)), 1);
    }
    assert_int_equal(exact(answers, ask(&asked, 1)), 0);
    assert_int_equal(exact(answers, ask(&asked, 70)), 1);
    ucm_private_answers_close(answers);
    assert_in_range(file_size(), 1800000, 2 * UCM_MIB);

    answers = open_answers(UCM_MIB);
    assert_int_equal(exact(answers, ask(&asked, 70)) + exact(answers, ask(&asked, 0)), 2);
    assert_int_equal(try_put(answers, &asked.question, 300000), -EINVAL);
    assert_int_equal(exact(answers, &asked.question), 1);
    ucm_private_answers_close(answers);
    assert_in_range(file_size(), 800000, UCM_MIB);
}

/* Copies in the file and its log of the texts of the answers from `first` to before `end`. */
static unsigned readable(unsigned first, unsigned end)
{
    static char bytes[8 << 20];
    size_t size = 0;
    for (int is_log = 1; is_log >= 0; is_log--) { /* the way that a checkpoint moves them */
        char path[PATH_MAX + 8];
        snprintf(path, sizeof path, "%s%s", file(), is_log ? "-wal" : "");
        FILE *stream = fopen(path, "rb");
        assert_non_null(stream);
        size += fread(bytes + size, 1, sizeof bytes - size, stream);
        fclose(stream);
    }
    assert_true(size < sizeof bytes);
    unsigned count = 0;
    bytes[size] = '\0';
    for (const char *at = bytes; (at = memchr(at, 'W', (size_t)(bytes + size - at))); at++) {
        char *rest = NULL;
        unsigned long number = strncmp(at, "What is ", 8) ? 0 : strtoul(at + 8, &rest, 10);
        count += rest && *rest == ' ' && number >= first && number < end;
    }
    return count;
}

static void expired_evicted_and_replaced_answers_leave_the_files_without_a_call(void **state)
{
    (void)state;
    ucm_answers *answers = open_answers(UCM_MIB);
    struct asked asked;
    for (unsigned number = 0; number < 8; number++)
        put(answers, number, 200000);
    assert_int_equal(exact(answers, ask(&asked, 0)), 0);
    asked.question.key = ask(&(struct asked){0}, 7)->key;
    asked.question.vector = NULL;
    assert_int_equal(ucm_private_answers_put(answers, &asked.question, "", 0, "", 0, FOREVER), 0);
    ask(&asked, 8);
    assert_int_equal(ucm_private_answers_put(answers, &asked.question, "", 0, "", 0, 1000), 0);
    EVENTUALLY(readable(0, 1) + readable(7, 9) == 0);
    assert_true(readable(6, 7) > 0);
    ucm_private_answers_close(answers);
}

static void a_removal_succeeds_only_once_the_text_is_gone(void **state)
{
    (void)state;
    ucm_answers *answers = open_answers(UCM_GIB);
    const ucm_id tenant = {0};
    put(answers, 1, 0);
    sqlite3 *reader;
    assert_int_equal(sqlite3_open(file(), &reader), SQLITE_OK);
    assert_int_equal(sqlite3_exec(reader, "BEGIN; SELECT * FROM entries", NULL, NULL, NULL), 0);
    assert_int_equal(ucm_private_answers_remove(answers, &tenant, NULL), -EBUSY);
    assert_int_equal(exact(answers, ask(&(struct asked){0}, 1)), 0);
    sqlite3_close(reader);
    assert_int_equal(ucm_private_answers_remove(answers, &tenant, NULL), 0);
    assert_int_equal(readable(1, 2), 0);
    ucm_private_answers_close(answers);
}

static void an_answer_that_moved_between_pages_leaves_no_copy(void **state)
{
    (void)state;
    enum { TENANTS = 12, EACH = 100 };
    ucm_answers *answers = open_answers(UCM_GIB);
    unsigned seed = 6, stored[TENANTS] = {0};
    for (int round = 0; round < TENANTS * EACH; round++) {
        struct asked asked;
        unsigned tenant = (unsigned)rand_r(&seed) % TENANTS;
        ask(&asked, tenant * 2 * EACH + stored[tenant]++)->tenant.bytes[0] = (uint8_t)tenant;
        asked.question.vector = NULL;
        assert_int_equal(try_put(answers, &asked.question, 10U << rand_r(&seed) % 8), 0);
    }
    for (unsigned tenant = 0; tenant < TENANTS; tenant++) {
        unsigned first = tenant * 2 * EACH;
        assert_true(readable(first, first + stored[tenant]) >= stored[tenant]);
        assert_int_equal(ucm_private_answers_remove(answers, &(ucm_id){{(uint8_t)tenant}}, NULL),
                         stored[tenant]);
        assert_int_equal(readable(first, first + stored[tenant]), 0);
    }
    ucm_private_answers_close(answers);
}

static void *put_and_get(void *answers)
{
    static _Atomic unsigned next;
    for (int round = 0; round < 60; round++) {
        struct asked asked;
        unsigned number = next++;
        put(answers, number, 100);
        assert_int_equal(exact(answers, ask(&asked, number)), 1);
        assert_int_equal(similar(answers, &asked.question), 1);
    }
    return NULL;
}

static void threads_share_a_handle(void **state)
{
    (void)state;
    ucm_answers *answers = open_answers(UCM_GIB);
    pthread_t threads[4];
    for (size_t i = 0; i < UCM_COUNT(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, put_and_get, answers), 0);
    for (size_t i = 0; i < UCM_COUNT(threads); i++)
        pthread_join(threads[i], NULL);
    ucm_private_answers_close(answers);
}

static _Atomic unsigned calls, call_to_fail;

static int fail_by_number(const char *call)
{
    (void)call;
    return ++calls == call_to_fail ? ENOSPC : 0;
}

static ssize_t write_unless_failing(int fd, const void *data, size_t bytes, off_t offset)
{
    return ucm_sys_should_fail("pwrite") ? -1 : pwrite(fd, data, bytes, offset);
}

static void each_call_may_fail(void **state)
{
    (void)state;
    sqlite3_vfs *system = sqlite3_vfs_find(NULL);
    system->xSetSystemCall(system, "pwrite64", (sqlite3_syscall_ptr)write_unless_failing);
    system->xSetSystemCall(system, "pwrite", (sqlite3_syscall_ptr)write_unless_failing);
    for (call_to_fail = 1; call_to_fail <= calls + 1; call_to_fail++) {
        struct asked asked;
        ucm_answers *answers;
        bool is_stored = false;
        calls = 0;
        ucm_sys_hook = fail_by_number;
        if (ucm_private_answers_open(file(), UCM_GIB, &answers) == 0) {
            is_stored = try_put(answers, ask(&asked, 1), 5000) == 0;
            assert_true(similar(answers, &asked.question) <= is_stored);
            ucm_private_answers_close(answers);
        }
        ucm_sys_hook = NULL;
        answers = open_answers(UCM_GIB);
        assert_true(exact(answers, ask(&asked, 1)) >= is_stored);
        put(answers, 2, 0);
        ucm_private_answers_close(answers);
        assert_int_equal(remove(file()), 0);
    }
    assert_true(call_to_fail > 50); /* or SQLite's writes went around the hook */
    system->xSetSystemCall(system, NULL, NULL);
}

static void a_guess_follows_the_longest_match_within_one_answer(void **state)
{
    (void)state;
    const int32_t source[] = {-1, 5, 6, 7, -1, 1, 6, 8, 9, 2, 3, 4};
    const struct {
        int32_t context[3];
        size_t shortest, first, count;
    } cases[] = {
        {{0, 0, 6}, 1, 3, 1},  /* the earliest, up to its answer's end */
        {{0, 1, 6}, 1, 7, 4},  /* two tokens for each that matched */
        {{-1, 1, 6}, 1, 7, 5}, /* the same beginning counts */
        {{0, 1, 6}, 3, 0, 0},  {{5, 6, 7}, 1, 0, 0}, {{2, 3, 4}, 1, 0, 0},
    };
    for (size_t i = 0; i < UCM_COUNT(cases); i++) {
        struct ucm_draft guess =
            ucm_private_draft(source, UCM_COUNT(source), cases[i].context, 3, cases[i].shortest, 8);
        assert_int_equal(guess.first, cases[i].first);
        assert_int_equal(guess.count, cases[i].count);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(simd_dot_products_equal_the_plain_ones),
        TEST(a_search_finds_the_nearest_that_any_handle_stored),
        TEST(hits_keep_to_their_scope_and_drafts_to_their_partition),
        TEST(replaced_and_removed_answers_hide_no_other),
        TEST(answers_expire_and_may_be_too_old),
        TEST(the_budget_evicts_what_was_used_longest_ago),
        TEST(expired_evicted_and_replaced_answers_leave_the_files_without_a_call),
        TEST(a_removal_succeeds_only_once_the_text_is_gone),
        TEST(an_answer_that_moved_between_pages_leaves_no_copy),
        TEST(threads_share_a_handle),
        TEST(each_call_may_fail),
        cmocka_unit_test(a_guess_follows_the_longest_match_within_one_answer),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
