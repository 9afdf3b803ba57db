/* Compressed records on their way through the store. */
#include "faults.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

/* The second and the last do not compress, and leave the others at odd offsets. */
static const uint64_t shards[] = {24576, 1001, 196608, 4096, 24576, 0};

static struct engine *make_bf16_engine(unsigned chain, size_t blocks)
{
    struct engine *engine = make_engine_with(chain, blocks, 8, shards);
    engine->bf16_segments = 1 | 4 | 8;
    return engine;
}

static struct engine *make_quantisable_engine(unsigned chain)
{
    struct engine *engine = make_engine_with(chain, 16, 8, (uint64_t[]){32768, 32768, 0});
    engine->bf16_segments = 3;
    const struct ucm_shard_shape shape = {UCM_ELEMENT_BF16, 4, 256, 128};
    engine->spec.shard_shapes = (struct ucm_shard_shape[]){shape, shape};
    ucm_layout_free(engine->layout);
    assert_int_equal(ucm_layout_create(&engine->spec, &engine->layout), 0);
    return engine;
}

static void save_with(const char *pipeline, const char *compression, struct engine *engine)
{
    ucm_store *store = must_open(pipeline, SETTINGS("compression", compression));
    save_all(store, engine);
    ucm_store_close(store);
}

static double ratio_of(const struct engine *engine, const char *directory)
{
    return (double)(engine->blocks * engine->block_bytes) / (double)list_files(directory)->bytes;
}

static void assert_loads_with(const char *pipeline, const char *const *settings,
                              struct engine *engine, int tier)
{
    ucm_store *store = must_open(pipeline, settings);
    assert_loads_from(store, engine, tier);
    ucm_store_close(store);
}

static void bf16_shrinks_by_default_and_loads_exact_by_every_path(void **state)
{
    (void)state;
    struct engine *engine = make_bf16_engine(1, 19);
    ucm_store *store = must_open("Cache|Posix", NULL);
    save_all(store, engine);
    ucm_store_close(store);
    assert_true(ratio_of(engine, disk_path) > 1.3);
    assert_loads_with("Posix", NULL, engine, 0);
    assert_loads_with("Posix", SETTINGS("io_direct", "true"), engine, 0);
    assert_loads_with("Posix", SETTINGS("compression", "none"), engine, 0);

    store = must_open("Cache|Posix", NULL);
    assert_loads_from(store, engine, 1);
    assert_loads_from(store, engine, 0);
    ucm_store_close(store);
    free_engine(engine);
}

static uint64_t bytes_read(void)
{
    char text[64] = "";
    int fd = open("/proc/self/io", O_RDONLY);
    assert_true(read(fd, text, sizeof text - 1) > 0);
    close(fd);
    return strtoull(text + strlen("rchar:"), NULL, 10);
}

static void a_layer_is_read_and_loaded_alone(void **state)
{
    (void)state;
    struct engine *engine = make_bf16_engine(1, 16);
    save_with("Posix", "lossless", engine);
    ucm_store *store = must_open("Posix", NULL);
    for (uint32_t shard = 5; shard-- > 0;) {
        uint64_t before = bytes_read();
        assert_int_equal(run(ucm_load, store, shard_of(engine, 0, 16, shard)), 0);
        assert_true(bytes_read() - before < 16 * shards[shard] + 32 * UCM_KIB);
    }
    assert_blocks_right(engine, 0, 16);
    ucm_store_close(store);
    free_engine(engine);
}

static void raw_and_compressed_records_load_in_any_mix(void **state)
{
    (void)state;
    struct engine *engine = make_bf16_engine(1, 48);
    ucm_store *stores[] = {must_open("Posix", SETTINGS("compression", "off")),
                           must_open("Posix", SETTINGS("posix_data_trans_concurrency", "1"))};
    compute_blocks(engine);
    assert_int_equal(run(ucm_dump, stores[0], blocks_of(engine, 0, 8)), 0);
    assert_true(list_files(disk_path)->bytes > 8 * engine->block_bytes);
    for (size_t record = 1; record < 6; record++)
        assert_int_equal(run(ucm_dump, stores[record % 2], blocks_of(engine, 8 * record, 8)), 0);
    assert_loads_from(stores[1], engine, 0);
    assert_int_equal(stats_of(stores[1]).damaged_records, 0);
    ucm_store_close(stores[0]);
    ucm_store_close(stores[1]);
    free_engine(engine);
}

static void a_record_is_compressed_again_for_the_tier_above(void **state)
{
    (void)state;
    const char *const pipelines[] = {"Posix|NFS", "Cache|Posix|NFS"};
    for (unsigned i = 0; i < 2; i++) {
        struct engine *engine = make_bf16_engine(i, 16);
        save_with("Posix|NFS", "lossless", engine);
        remove_tree(disk_path);
        assert_loads_with(pipelines[i], NULL, engine, 1 + (int)i);
        assert_true(ratio_of(engine, disk_path) > 1.3);
        assert_loads_with("Posix", NULL, engine, 0);
        free_engine(engine);
    }
}

static void flip_bit(const char *path, off_t offset)
{
    int fd = open(path, O_RDWR);
    uint8_t byte = 0;
    assert_int_equal(pread(fd, &byte, 1, offset), 1);
    byte ^= (uint8_t)(1 << offset % 8);
    assert_int_equal(pwrite(fd, &byte, 1, offset), 1);
    close(fd);
}

/* A few bits, such as the code of an exponent that is patched, mean nothing. */
static void damage_anywhere_is_a_miss_or_harmless(void **state)
{
    (void)state;
    struct engine *engine = make_bf16_engine(1, 1);
    ucm_store *store = must_open("Posix", NULL);
    size_t tries = 0, caught = 0;
    for (off_t offset = 4096; offset < 180000; offset += offset < 4300 ? 7 : 1499, tries++) {
        save_all(store, engine);
        const char *path = list_files(disk_path)->paths[0];
        if (tries % 8 == 7)
            assert_int_equal(truncate(path, offset), 0);
        else
            flip_bit(path, offset);
        int rc = run(ucm_load, store, all_of(engine));
        assert_true(rc == 0 ? block_is_right(engine, 0) : rc == -EBADMSG);
        caught += rc < 0;
        run(ucm_remove, store, all_of(engine));
    }
    assert_true(caught > tries * 9 / 10);
    ucm_store_close(store);
    free_engine(engine);
}

static void lossy_records_hit_only_in_stores_with_the_same_codec(void **state)
{
    (void)state;
    const char *const codecs[] = {"lossless", "int8", "k6v4"};
    const double ratios[] = {1.35, 1.85, 2.85};
    for (unsigned writer = 0; writer < 3; writer++) {
        struct engine *engine = make_quantisable_engine(writer);
        remove_tree(disk_path);
        ucm_store *saver = must_open("Cache|Posix", SETTINGS("compression", codecs[writer]));
        save_all(saver, engine);
        assert_true(ratio_of(engine, disk_path) > ratios[writer]);
        for (unsigned reader = 0; reader < 6; reader++) {
            ucm_store *store = must_open(reader < 3 ? "Cache|Posix" : "Posix",
                                         SETTINGS("compression", codecs[reader % 3]));
            bool is_same = reader % 3 == writer;
            assert_int_equal(prefix_hits(store, engine), is_same ? 16 : 0);
            assert_int_equal(run(ucm_load, store, all_of(engine)), is_same ? 0 : -ENOENT);
            assert_true(!is_same || block_is_right(engine, 15) == (writer == 0 || reader < 3));
            ucm_store_close(store);
        }
        ucm_store_close(saver);
        free_engine(engine);
    }
}

static void kv_of_an_unknown_type_is_never_quantised(void **state)
{
    (void)state;
    struct engine *engine = make_bf16_engine(1, 8);
    save_with("Posix", "k6v4", engine);
    assert_true(ratio_of(engine, disk_path) > 1.3);
    assert_loads_with("Posix", SETTINGS("compression", "k6v4"), engine, 0);
    free_engine(engine);
}

static void a_spec_from_before_shapes_is_accepted(void **state)
{
    (void)state;
    struct engine *engine = make_bf16_engine(1, 8);
    engine->spec.size = offsetof(struct ucm_layout_spec, shard_shapes);
    engine->spec.shard_shapes = (const void *)1;
    ucm_layout *layout = NULL;
    assert_int_equal(ucm_layout_create(&engine->spec, &layout), 0);
    ucm_layout_free(layout);
    free_engine(engine);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(bf16_shrinks_by_default_and_loads_exact_by_every_path),
        TEST(a_layer_is_read_and_loaded_alone),
        TEST(raw_and_compressed_records_load_in_any_mix),
        TEST(a_record_is_compressed_again_for_the_tier_above),
        TEST(damage_anywhere_is_a_miss_or_harmless),
        TEST(lossy_records_hit_only_in_stores_with_the_same_codec),
        TEST(kv_of_an_unknown_type_is_never_quantised),
        TEST(a_spec_from_before_shapes_is_accepted),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
