/* Arguments that are null, misaligned or of another kind. */
#include "base/error.h"
#include "support.h"
#include "ucm/key.h"

static void assert_refused(operation starter, ucm_store *store, struct ucm_batch batch,
                           const char *words)
{
    ucm_task *task = NULL;
    assert_int_equal(starter(store, &batch, &task), -EINVAL);
    assert_null(task);
    if (!strstr(ucm_last_error(), words))
        fail_msg("%s", ucm_last_error());
}

static void bad_batches_are_refused_with_their_cause(void **state)
{
    (void)state;
    ucm_store *store = must_open("Posix", NULL);
    ucm_store *scheduler = must_open("Posix", SETTINGS("device", "none"));
    struct engine *engine = make_engine(1, 4, 2);
    assert_refused(ucm_load, NULL, all_of(engine), "NULL");
    assert_refused(ucm_load, scheduler, all_of(engine), "lookups alone");
    assert_refused(ucm_pin, store, all_of(engine), "Cache");
    assert_refused(ucm_dump, store, blocks_of(engine, 1, 3), "multiple of record_blocks");
    assert_refused(ucm_lookup, store, (struct ucm_batch){0}, "size");

    struct ucm_batch batch = all_of(engine);
    batch.address_count--;
    assert_refused(ucm_load, store, batch, "need 16 addresses");
    batch = all_of(engine);
    batch.first_shard = 3;
    assert_refused(ucm_load, store, batch, "a block has 3");
    batch = all_of(engine);
    engine->addresses[5] = 0;
    assert_refused(ucm_dump, store, batch, "address 5 is null");
    batch.count = UCM_MAX_BATCH_BLOCKS + 1;
    assert_refused(ucm_lookup, store, batch, "at most");

    ucm_layout *layout = NULL;
    engine->segment_bytes[0] = UCM_MAX_RECORD_BYTES;
    assert_int_equal(ucm_layout_create(&engine->spec, &layout), -EINVAL);
    assert_int_equal(ucm_task_poll(NULL), -EINVAL);
    assert_int_equal(run(ucm_load, store, blocks_of(engine, 0, 0)), 0);
    free_engine(engine);
    ucm_store_close(scheduler);
    ucm_store_close(store);
}

#define REFUSED(call)                           \
    do {                                        \
        ucm_set_error("%s", "");                \
        assert_int_equal(call, -EINVAL);        \
        assert_true(*ucm_last_error() != '\0'); \
    } while (0)

/* NULL, or a true copy of the object one byte off its alignment. */
static void *bad_pointer(const void *object, size_t bytes, bool misaligned)
{
    static _Alignas(16) char room[1024];
    memcpy(room + 1, object, bytes);
    return misaligned ? room + 1 : NULL;
}
#define BAD(pointer, count) bad_pointer(pointer, (count) * sizeof *(pointer), misaligned)

static const operation operations[] = {ucm_lookup,   ucm_lookup_prefix, ucm_load,  ucm_dump,
                                       ucm_prefetch, ucm_pin,           ucm_remove};

static void null_or_misaligned_pointers_are_refused_by_the_functions_for_ids(void **state)
{
    (void)state;
    ucm_id ids[2];
    const uint32_t tokens[4] = {0};
    const struct ucm_field field = {"name", "data", 4};
    const struct ucm_extra extra = {.kind = UCM_EXTRA_SALT, .data = "abc", .bytes = 3};
    const struct ucm_prompt valid = {sizeof valid,     .tokens = tokens, .token_count = 4,
                                     .extras = &extra, .extra_count = 1, .block_tokens = 2};
    assert_int_equal(ucm_block_ids(&valid, ids, 2), 2);
    for (int misaligned = 0; misaligned < 2; misaligned++) {
        REFUSED(ucm_namespace(UCM_HASH_SHA256, BAD(&field, 1), 1, ids));
        REFUSED(ucm_block_ids(BAD(&valid, 1), ids, 2));
        struct ucm_prompt prompt = valid;
        prompt.tokens = BAD(tokens, 4);
        REFUSED(ucm_block_ids(&prompt, ids, 2));
        prompt = valid;
        prompt.extras = BAD(&extra, 1);
        REFUSED(ucm_block_ids(&prompt, ids, 2));
    }
    REFUSED(ucm_namespace(UCM_HASH_SHA256, &field, 1, NULL));
    REFUSED(ucm_namespace(UCM_HASH_SHA256, &(struct ucm_field){NULL, "", 0}, 1, ids));
    REFUSED(ucm_namespace(UCM_HASH_SHA256, &(struct ucm_field){"name", NULL, 1}, 1, ids));
    REFUSED(ucm_block_ids(&valid, NULL, 2));

    struct ucm_prompt odd[] = {valid, valid, valid, valid, valid, valid};
    odd[0].size = 8;
    odd[1].block_tokens = 0;
    odd[2].first_token = 1;
    odd[3].hash = 9;
    odd[4].extras = &(struct ucm_extra){.bytes = 1};
    odd[5].extras = &(struct ucm_extra){.row_bytes = 2, .data = "abc", .bytes = 3};
    for (size_t i = 0; i < UCM_COUNT(odd); i++)
        REFUSED(ucm_block_ids(&odd[i], ids, 2));
}

static void null_or_misaligned_pointers_are_refused_by_stores_layouts_and_tasks(void **state)
{
    (void)state;
    ucm_store *store = must_open("Cache", NULL), *no_store = NULL;
    struct engine *engine = make_engine(1, 2, 1);
    const struct ucm_batch valid = all_of(engine);
    const struct ucm_setting setting = {"store_pipeline", "Empty"};
    ucm_task *ended = start(ucm_lookup, store, valid), *task = NULL;
    ucm_layout *layout = NULL;
    const uint64_t word = 0;
    for (int misaligned = 0; misaligned < 2; misaligned++) {
        REFUSED(ucm_store_open(BAD(&setting, 1), 1, &no_store));
        REFUSED(ucm_store_open(&setting, 1, BAD(&word, 1)));
        REFUSED(ucm_store_stats(store, BAD(&(struct ucm_stats){.size = 1024}, 1)));
        REFUSED(ucm_flush(store, BAD(&word, 1)));
        REFUSED(ucm_task_results(ended, BAD(&word, 1), 2));

        REFUSED(ucm_layout_create(BAD(&engine->spec, 1), &layout));
        REFUSED(ucm_layout_create(&engine->spec, BAD(&word, 1)));
        struct ucm_layout_spec spec = engine->spec;
        spec.parts = BAD(spec.parts, 1);
        REFUSED(ucm_layout_create(&spec, &layout));
        spec = engine->spec;
        spec.shard_segments = BAD(spec.shard_segments, 3);
        REFUSED(ucm_layout_create(&spec, &layout));
        spec = engine->spec;
        spec.segment_bytes = BAD(spec.segment_bytes, 4);
        REFUSED(ucm_layout_create(&spec, &layout));

        for (size_t i = 0; i < UCM_COUNT(operations); i++) {
            REFUSED(operations[i](store, BAD(&valid, 1), &task));
            if (misaligned || operations[i] != ucm_prefetch)
                REFUSED(operations[i](store, &valid, BAD(&word, 1)));
            struct ucm_batch batch = valid;
            batch.ids = NULL;
            REFUSED(operations[i](store, &batch, &task));
        }
        struct ucm_batch batch = valid;
        batch.addresses = BAD(valid.addresses, valid.address_count);
        REFUSED(ucm_load(store, &batch, &task));
        REFUSED(ucm_dump(store, &batch, &task));
    }
    REFUSED(ucm_store_open(&(struct ucm_setting){"timeout_ms", NULL}, 1, &no_store));
    REFUSED(ucm_store_open(&(struct ucm_setting){NULL, "1"}, 1, &no_store));
    REFUSED(ucm_store_stats(store, &(struct ucm_stats){.size = 8}));
    REFUSED(ucm_task_results(ended, results, 1));
    assert_true(!no_store && !layout && !task);
    ucm_task_free(ended);
    free_engine(engine);
    ucm_store_close(store);
}

static void assert_is_no_store(void *handle, struct ucm_batch batch)
{
    ucm_task *task = NULL;
    for (size_t i = 0; i < UCM_COUNT(operations); i++)
        REFUSED(operations[i](handle, &batch, &task));
    REFUSED(ucm_flush(handle, &task));
    REFUSED(ucm_store_stats(handle, &(struct ucm_stats){.size = sizeof(struct ucm_stats)}));
    assert_null(ucm_store_tier_name(handle, 0));
    ucm_store_close(handle);
}

static void a_handle_of_another_kind_is_refused_and_left_alone(void **state)
{
    (void)state;
    ucm_store *store = must_open("Cache", NULL);
    struct engine *engine = make_engine(1, 2, 1);
    ucm_task *ended = start(ucm_lookup, store, all_of(engine)), *task = NULL;
    uint64_t zeros[4] = {0};
    void *const handles[] = {store, engine->layout, ended, NULL, zeros, (char *)store + 1};
    for (size_t i = 0; i < UCM_COUNT(handles); i++) {
        struct ucm_batch batch = all_of(engine);
        if (handles[i] != store)
            assert_is_no_store(handles[i], batch);
        if (handles[i] != engine->layout) {
            batch.layout = handles[i];
            for (size_t j = 0; j < UCM_COUNT(operations); j++)
                REFUSED(operations[j](store, &batch, &task));
            ucm_layout_free(handles[i]);
        }
        if (handles[i] != ended) {
            REFUSED(ucm_task_poll(handles[i]));
            REFUSED(ucm_task_wait(handles[i], -1));
            REFUSED(ucm_task_results(handles[i], results, 2));
            ucm_task_cancel(handles[i]);
            ucm_task_free(handles[i]);
        }
    }
    save_all(store, engine);
    assert_loads_from(store, engine, 0);

    ucm_store_close(store);
    assert_is_no_store(store, all_of(engine)); /* its task keeps it in memory */
    assert_int_equal(finish(ended, 2), 0);
    free_engine(engine);
}

static void an_address_outside_the_process_is_refused(void **state)
{
    (void)state;
    ucm_store *store = must_open("Cache", NULL);
    struct engine *engine = make_engine_with(1, 3, 1, (uint64_t[]){UCM_MIB, 0});
    const uint64_t wild[] = {1, UINT64_C(1) << 62, UINT64_MAX - 5};
    for (size_t i = 0; i < UCM_COUNT(wild); i++) {
        struct ucm_batch batch = all_of(engine);
        engine->addresses[1] = wild[i];
        assert_refused(ucm_dump, store, batch, "address 1 does not lie in this process");
        assert_refused(ucm_load, store, batch, "address 1 does not lie in this process");
    }
    free_engine(engine);
    ucm_store_close(store);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(bad_batches_are_refused_with_their_cause),
        TEST(null_or_misaligned_pointers_are_refused_by_the_functions_for_ids),
        TEST(null_or_misaligned_pointers_are_refused_by_stores_layouts_and_tasks),
        TEST(a_handle_of_another_kind_is_refused_and_left_alone),
        TEST(an_address_outside_the_process_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
