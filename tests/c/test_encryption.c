/* Records that are encrypted below Cache. */
#include "base/kernels.h"
#include "faults.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#define KEY_A "000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f"
#define KEY_B "FF0102030405060708090A0B0C0D0E0F101112131415161718191A1B1C1D1E1F"

static char key_path[128];
static uint8_t record[UCM_MIB], other_record[UCM_MIB];

static void write_file(const char *path, const void *data, size_t bytes)
{
    int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0600);
    assert_int_equal(write(fd, data, bytes), bytes);
    close(fd);
}

static size_t read_file(const char *path, uint8_t *to)
{
    int fd = open(path, O_RDONLY);
    ssize_t bytes = read(fd, to, sizeof record);
    close(fd);
    assert_in_range(bytes, 1, sizeof record - 1);
    return (size_t)bytes;
}

static const char *keys(const char *text)
{
    snprintf(key_path, sizeof key_path, "%s/keys", second_disk_path);
    write_file(key_path, text, strlen(text));
    return key_path;
}

static ucm_store *open_with(const char *pipeline, const char *text)
{
    return must_open(pipeline, text ? SETTINGS("encryption_key_file", keys(text)) : NULL);
}

static void save_with(const char *text, struct engine *engine)
{
    ucm_store *store = open_with("Posix", text);
    save_all(store, engine);
    ucm_store_close(store);
}

static size_t hits_with(const char *text, struct engine *engine)
{
    ucm_store *store = open_with("Cache|Posix", text);
    size_t hits = prefix_hits(store, engine);
    if (hits > 0)
        assert_loads_from(store, engine, 1);
    else
        assert_int_equal(run(ucm_load, store, all_of(engine)), -ENOENT);
    ucm_store_close(store);
    return hits;
}

static void records_load_whole_by_layer_and_directly(void **state)
{
    (void)state;
    /* The shards end just before, at and just after the end of a chunk. */
    const uint64_t shards[] = {65519, 1, 1, 24576, 458752, 65520, 0};
    for (unsigned i = 0; i < 4; i++) {
        struct engine *engine = make_engine_with(i, 9, i < 2 ? 1 : 4, shards);
        engine->bf16_segments = i % 2 ? 8 | 16 : 0;
        save_with(KEY_A, engine);
        assert_int_equal(hits_with(KEY_A, engine), 9);
        ucm_store *store = must_open("Posix", SETTINGS("encryption_key_file", keys(KEY_A),
                                                       "io_direct", i % 2 ? "on" : "off"));
        assert_loads_from(store, engine, 0);
        clear_blocks(engine);
        for (uint32_t shard = 0; shard < 6; shard++)
            assert_int_equal(run(ucm_load, store, shard_of(engine, 0, 9, shard)), 0);
        assert_blocks_right(engine, 0, 9);
        ucm_store_close(store);
        free_engine(engine);
    }
}

static void a_file_shows_none_of_its_kv_and_differs_each_time(void **state)
{
    (void)state;
    struct engine *engine = make_engine(1, 1, 1);
    save_with(KEY_A, engine);
    size_t bytes = read_file(list_files(disk_path)->paths[0], record);
    compute_blocks(engine);
    for (size_t at = 0; at + 16 < engine->block_bytes; at += 997)
        assert_null(memmem(record, bytes, engine->memory + at, 16));
    remove_tree(disk_path);
    save_with(KEY_A, engine);
    read_file(list_files(disk_path)->paths[0], other_record);
    size_t checksums_at = 128 + 3 * 16;
    assert_memory_not_equal(record + checksums_at, other_record + checksums_at, 4);
    assert_memory_not_equal(record + 4096, other_record + 4096, 16);
    free_engine(engine);
}

static void mend_header_checksum(void)
{
    uint32_t checksum = ucm_crc32c(0, record + 12, 4096 - 12);
    memcpy(record + 8, &checksum, sizeof checksum);
}

static void assert_is_a_miss(ucm_store *store, struct engine *engine, const char *path,
                             size_t bytes)
{
    write_file(path, record, bytes);
    clear_blocks(engine);
    assert_int_equal(run(ucm_load, store, all_of(engine)), -EBADMSG);
    assert_false(block_is_right(engine, 0));
    assert_int_equal(prefix_hits(store, engine), 0);
}

static void a_forged_swapped_or_unencrypted_record_is_a_miss(void **state)
{
    (void)state;
    const uint64_t shards[] = {200000, 0};
    struct engine *engine = make_engine_with(1, 1, 1, shards);
    save_with(NULL, engine);
    static uint8_t plain[sizeof record], intact[sizeof record];
    size_t plain_bytes = read_file(list_files(disk_path)->paths[0], plain);
    remove_tree(disk_path);
    struct engine *stranger = make_engine_with(2, 1, 1, shards);
    save_with(KEY_A, stranger);
    read_file(list_files(disk_path)->paths[0], other_record);
    remove_tree(disk_path);
    save_with(KEY_A, engine);
    char path[160];
    memcpy(path, list_files(disk_path)->paths[0], sizeof path);
    size_t bytes = read_file(path, intact);
    ucm_store *store = open_with("Posix", KEY_A);

    /* The namespace, tenant, time, secret, salt, tag, a shape, a checksum, data and a chunk's tag.
     */
    const size_t places[] = {32, 64, 80, 90, 96, 112, 137, 144, 5000, 4096 + 65535};
    for (size_t i = 0; i < UCM_COUNT(places); i++) {
        memcpy(record, intact, bytes);
        record[places[i]] ^= 1;
        mend_header_checksum();
        assert_is_a_miss(store, engine, path, bytes);
        assert_true(block_is_clear(engine, 0));
    }
    memcpy(record, intact, bytes);
    memcpy(record + 4096, intact + 4096 + 65536, 65536);
    memcpy(record + 4096 + 65536, intact + 4096, 65536);
    assert_is_a_miss(store, engine, path, bytes);

    memcpy(record, other_record, bytes);
    memcpy(record + 16, intact + 16, 16);
    mend_header_checksum();
    assert_is_a_miss(store, engine, path, bytes);

    /* Whoever knows the KV can give a plain record the right key and checksums. */
    memcpy(record, plain, plain_bytes);
    memcpy(record + 16, intact + 16, 16);
    uint32_t checksum = ucm_crc32c(ucm_crc32c(ucm_crc32c(0, record + 16, 16), &(uint32_t){0}, 4),
                                   record + 4096, shards[0]);
    memcpy(record + 144, &checksum, sizeof checksum);
    mend_header_checksum();
    assert_is_a_miss(store, engine, path, plain_bytes);
    ucm_store_close(store);
    free_engine(stranger);
    free_engine(engine);
}

static void a_wrong_key_or_none_misses_and_deletes_nothing(void **state)
{
    (void)state;
    struct engine *engine = make_engine(1, 4, 2);
    save_with(KEY_A, engine);
    assert_int_equal(hits_with(KEY_B, engine), 0);
    assert_int_equal(hits_with(NULL, engine), 0);
    save_with(NULL, engine);
    assert_int_equal(hits_with(KEY_B, engine), 0);
    save_with(KEY_B, engine);
    assert_int_equal(list_files(disk_path)->count, 6);
    assert_int_equal(hits_with(KEY_A, engine), 4);
    free_engine(engine);
}

static void a_key_is_rotated_without_a_miss(void **state)
{
    (void)state;
    struct engine *earlier = make_engine(1, 4, 2), *later = make_engine(2, 4, 2);
    save_with(KEY_A "\n", earlier);
    save_with(KEY_B "\r\n\r\n" KEY_A "\r\n", later);
    assert_int_equal(hits_with(KEY_B "\n" KEY_A, earlier), 4);
    assert_int_equal(hits_with(KEY_A "\n" KEY_B, later), 4);
    assert_int_equal(hits_with(KEY_B, later), 4);
    assert_int_equal(hits_with(KEY_B, earlier), 0);
    free_engine(earlier);
    free_engine(later);
}

static void a_store_without_the_key_never_writes_back_anothers_records(void **state)
{
    (void)state;
    ucm_store *plain = open_with("Cache|Posix", NULL), *secret = open_with("Cache|Posix", KEY_A);
    assert_int_equal(list_files(pool_path)->count, 2);
    ucm_store_close(plain);
    ucm_store_close(secret);
}

static void a_missing_or_bad_key_stops_start_up_and_is_not_shown(void **state)
{
    (void)state;
    const char *const cases[][2] = {
        {"", "has no key"},
        {KEY_A "00", "key 1 in"},
        {KEY_A "\n0001020304", "key 2 in"},
        {"AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8=", "64 hex digits"},
        {"\xEF\xBB\xBF" KEY_A, "byte-order mark"},
        {KEY_A " " KEY_B " " KEY_A, "more than two"},
        {NULL, "cannot read encryption_key_file"}};
    for (size_t i = 0; i < UCM_COUNT(cases); i++) {
        ucm_store *store = NULL;
        const char *path = cases[i][0] ? keys(cases[i][0]) : KEY_A;
        assert_int_equal(try_open(&store, "Cache|Posix", SETTINGS("encryption_key_file", path)),
                         -EINVAL);
        assert_non_null(strstr(ucm_last_error(), cases[i][1]));
        assert_null(strstr(ucm_last_error(), "0001020304"));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(records_load_whole_by_layer_and_directly),
        TEST(a_file_shows_none_of_its_kv_and_differs_each_time),
        TEST(a_forged_swapped_or_unencrypted_record_is_a_miss),
        TEST(a_wrong_key_or_none_misses_and_deletes_nothing),
        TEST(a_key_is_rotated_without_a_miss),
        TEST(a_store_without_the_key_never_writes_back_anothers_records),
        TEST(a_missing_or_bad_key_stops_start_up_and_is_not_shown),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
