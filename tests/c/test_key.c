/* tests/python/test_formats.py holds the ids to their documented bytes. */
#include "support.h"
#include "ucm/key.h"

enum { BLOCKS = 4, WIDTH = 4 };

static const uint32_t tokens[] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17};

static struct ucm_prompt plain_prompt(void)
{
    return (struct ucm_prompt){.size = sizeof(struct ucm_prompt),
                               .tokens = tokens,
                               .token_count = UCM_COUNT(tokens),
                               .block_tokens = WIDTH};
}

static struct ucm_prompt prompt_with(const struct ucm_extra *extra)
{
    struct ucm_prompt prompt = plain_prompt();
    prompt.extras = extra;
    prompt.extra_count = 1;
    return prompt;
}

/* Also asserts that no id is shared after the first that differs. */
static size_t shared_blocks(struct ucm_prompt a, struct ucm_prompt b)
{
    ucm_id left[BLOCKS], right[BLOCKS];
    assert_int_equal(ucm_block_ids(&a, left, BLOCKS), BLOCKS);
    assert_int_equal(ucm_block_ids(&b, right, BLOCKS), BLOCKS);
    size_t shared = 0;
    while (shared < BLOCKS && ucm_id_equal(&left[shared], &right[shared]))
        shared++;
    for (size_t block = shared; block < BLOCKS; block++)
        assert_false(ucm_id_equal(&left[block], &right[block]));
    return shared;
}

static void a_token_changes_its_block_and_all_after_it(void **state)
{
    (void)state;
    uint32_t other[UCM_COUNT(tokens)];
    memcpy(other, tokens, sizeof tokens);
    other[8] = 99;
    struct ucm_prompt changed = plain_prompt(), original = plain_prompt();
    changed.tokens = other;
    assert_int_equal(shared_blocks(original, changed), 2);
    changed.lookahead = original.lookahead = 1;
    assert_int_equal(shared_blocks(original, changed), 1);
}

static void extras_differ_by_kind_place_and_row(void **state)
{
    (void)state;
    struct ucm_extra salt = {UCM_EXTRA_SALT, 0, 0, "x", 1};
    struct ucm_extra adapter = {UCM_EXTRA_ADAPTER, 0, 0, "x", 1};
    assert_int_equal(shared_blocks(prompt_with(&salt), prompt_with(&adapter)), 0);

    struct ucm_extra image = {UCM_EXTRA_MEDIA, 0, 9, "x", 1};
    struct ucm_extra moved = {UCM_EXTRA_MEDIA, 0, 10, "x", 1};
    assert_int_equal(shared_blocks(prompt_with(&image), plain_prompt()), 2);
    assert_int_equal(shared_blocks(prompt_with(&image), prompt_with(&moved)), 2);

    struct ucm_extra rows = {UCM_EXTRA_EMBEDDINGS, 1, 0, "abcdefghijklmnop", 16};
    struct ucm_extra late = {UCM_EXTRA_EMBEDDINGS, 1, 0, "abcdefghijklmXop", 16};
    assert_int_equal(shared_blocks(prompt_with(&rows), prompt_with(&late)), 3);
}

static void extras_count_in_their_order_within_a_block_and_in_any_across_blocks(void **state)
{
    (void)state;
    struct ucm_extra rows = {UCM_EXTRA_EMBEDDINGS, 1, 3, "abcdef", 6};
    struct ucm_extra early = {UCM_EXTRA_MEDIA, 0, 9, "x", 1};
    struct ucm_extra late = {UCM_EXTRA_MEDIA, 0, 13, "y", 1};
    struct ucm_extra beyond = {UCM_EXTRA_MEDIA, 0, UINT64_MAX, "z", 1};
    struct ucm_prompt a = prompt_with((struct ucm_extra[]){rows, early, late});
    struct ucm_prompt b = prompt_with((struct ucm_extra[]){late, beyond, rows, early});
    struct ucm_prompt c = prompt_with((struct ucm_extra[]){early, rows, late});
    a.extra_count = c.extra_count = 3;
    b.extra_count = 4;
    assert_int_equal(shared_blocks(a, b), BLOCKS);
    assert_int_equal(shared_blocks(a, c), 2);
}

static void a_chain_can_be_continued(void **state)
{
    (void)state;
    struct ucm_extra image = {UCM_EXTRA_MEDIA, 0, 13, "x", 1};
    struct ucm_prompt prompt = prompt_with(&image);
    ucm_id whole[BLOCKS], rest[BLOCKS];
    assert_int_equal(ucm_block_ids(&prompt, whole, BLOCKS), BLOCKS);
    prompt.parent = whole[1];
    prompt.first_token = 8;
    prompt.tokens += 8;
    prompt.token_count -= 8;
    assert_int_equal(ucm_block_ids(&prompt, rest, BLOCKS), 2);
    assert_memory_equal(rest, whole + 2, 2 * sizeof(ucm_id));
    prompt.lookahead = 2;
    assert_int_equal(ucm_block_ids(&prompt, rest, BLOCKS), 1);
}

static void fields_cannot_run_into_each_other(void **state)
{
    (void)state;
    ucm_id a, b;
    assert_int_equal(ucm_namespace(UCM_HASH_SHA256, &(struct ucm_field){"ab", "c", 1}, 1, &a), 0);
    assert_int_equal(ucm_namespace(UCM_HASH_SHA256, &(struct ucm_field){"a", "bc", 2}, 1, &b), 0);
    assert_false(ucm_id_equal(&a, &b));
}

static void bad_arguments_are_errors(void **state)
{
    (void)state;
    ucm_id ids[BLOCKS];
    struct ucm_prompt prompt = plain_prompt();
    assert_int_equal(ucm_block_ids(NULL, ids, BLOCKS), -EINVAL);
    assert_int_equal(ucm_block_ids(&prompt, NULL, BLOCKS), -EINVAL);
    prompt.hash = 7;
    assert_int_equal(ucm_block_ids(&prompt, ids, BLOCKS), -EINVAL);
    prompt.block_tokens = 0;
    assert_int_equal(ucm_block_ids(&prompt, ids, BLOCKS), -EINVAL);
    assert_int_equal(ucm_namespace(UCM_HASH_SHA256, NULL, 1, ids), -EINVAL);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_token_changes_its_block_and_all_after_it),
        cmocka_unit_test(extras_differ_by_kind_place_and_row),
        cmocka_unit_test(extras_count_in_their_order_within_a_block_and_in_any_across_blocks),
        cmocka_unit_test(a_chain_can_be_continued),
        cmocka_unit_test(fields_cannot_run_into_each_other),
        cmocka_unit_test(bad_arguments_are_errors),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
