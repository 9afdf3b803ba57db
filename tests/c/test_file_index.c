/* Hits on disk are answered from memory, and follow what happens to the files. */
#include "faults.h"
#include "tier/file/key_set.h"
#include "tier/file/parallel_lookup.h"
#include "tier/file/posix.h"

#include <stdlib.h>
#include <unistd.h>

#define BLOCKS 40
#define FOR_LOOKUPS SETTINGS("device", "none")

static struct engine *save_tiny(unsigned chain, const char *const *settings)
{
    struct engine *engine = make_engine_with(chain, BLOCKS, 1, (uint64_t[]){16, 0});
    ucm_store *store = must_open("Posix", settings);
    save_all(store, engine);
    ucm_store_close(store);
    return engine;
}

/* A record that is asked for on disk misses meanwhile, so that the index cannot learn it so. */
static size_t hits_from_memory(ucm_store *store, struct engine *engine)
{
    inject_fault("access", ENOENT);
    size_t hits = prefix_hits(store, engine);
    clear_faults();
    return hits;
}

static size_t all_hits(ucm_store *store, struct engine *engine)
{
    assert_int_equal(run(ucm_lookup, store, all_of(engine)), 0);
    size_t hits = 0;
    for (size_t block = 0; block < engine->blocks; block++)
        hits += results[block] >= 0;
    return hits;
}

static void move_aside(const char *path)
{
    char aside[PATH_MAX];
    snprintf(aside, sizeof aside, "%s.aside", path);
    assert_int_equal(rename(path, aside), 0);
}

static bool hits_at_once(ucm_store *store, struct engine *engine)
{
    ucm_task *lookup = start(ucm_lookup, store, all_of(engine));
    bool hit = ucm_task_poll(lookup) == 0 && ucm_task_results(lookup, results, BLOCKS) == 0 &&
               results[BLOCKS - 1] == 1;
    ucm_task_free(lookup);
    return hit;
}

static void old_and_new_records_hit_on_the_callers_thread_until_a_call_hangs(void **state)
{
    (void)state;
    struct engine *old = save_tiny(1, NULL);
    ucm_store *store = must_open("Cache|Posix", SETTINGS("device", "none", "timeout_ms", "60000"));
    EVENTUALLY(hits_from_memory(store, old) == BLOCKS);
    struct engine *new = save_tiny(2, NULL);
    EVENTUALLY(hits_from_memory(store, new) == BLOCKS);

    EVENTUALLY(hits_at_once(store, old));
    inject_fault("access stat", HANG);
    EVENTUALLY(!hits_at_once(store, old));
    EVENTUALLY(hanging > 0);
    clear_faults();
    EVENTUALLY(hits_at_once(store, old));
    free_engine(old);
    free_engine(new);
    ucm_store_close(store);
}

static void a_record_that_is_deleted_or_moved_misses_at_once(void **state)
{
    (void)state;
    char backend[128], root[160], path[160];
    for (unsigned way = 0; way < 6; way++) {
        snprintf(backend, sizeof backend, "%s/%u", disk_path, way);
        snprintf(root, sizeof root, "%s/ucm-v1", backend);
        const char *const *settings = SETTINGS("nfs_storage_backends", backend);
        struct engine *engine = make_engine_with(1, BLOCKS, 1, (uint64_t[]){16, 0});
        ucm_store *store = must_open("NFS", settings);
        save_all(store, engine);
        assert_int_equal(all_hits(store, engine), BLOCKS);
        EVENTUALLY(hits_from_memory(store, engine) == BLOCKS);

        snprintf(path, sizeof path, "%s", list_files(backend)->paths[0]);
        size_t lost = way < 3 ? 1 : BLOCKS;
        if (way == 2) {
            *strrchr(path, '/') = '\0';
            lost = count_entries(path);
        }
        if (way == 0 || way == 5)
            remove_tree(way ? backend : path);
        else
            move_aside((const char *[]){path, path, root, backend}[way - 1]);
        assert_int_equal(all_hits(store, engine), BLOCKS - lost);

        save_all(store, engine);
        assert_int_equal(all_hits(store, engine), BLOCKS);
        EVENTUALLY(hits_from_memory(store, engine) == BLOCKS);
        free_engine(engine);
        ucm_store_close(store);
    }
}

/* No watch reports that a directory further up was moved, as none reports what other hosts do. */
static void a_loss_that_went_unreported_is_claimed_only_briefly_and_stored_again(void **state)
{
    (void)state;
    char above[128], backend[160];
    snprintf(above, sizeof above, "%s/above", disk_path);
    snprintf(backend, sizeof backend, "%s/kv", above);
    struct engine *engine = make_engine_with(1, BLOCKS, 1, (uint64_t[]){16, 0});
    ucm_store *worker = must_open("NFS", SETTINGS("nfs_storage_backends", backend));
    save_all(worker, engine);
    ucm_store *scheduler =
        must_open("NFS", SETTINGS("nfs_storage_backends", backend, "device", "none"));
    EVENTUALLY(hits_from_memory(scheduler, engine) == BLOCKS);
    move_aside(above);
    EVENTUALLY(all_hits(scheduler, engine) == 0);
    save_all(worker, engine);
    assert_int_equal(all_hits(scheduler, engine), BLOCKS);
    free_engine(engine);
    ucm_store_close(scheduler);
    ucm_store_close(worker);
}

static _Atomic unsigned listings, checks;

static int be_a_network_mount(const char *call)
{
    listings += strcmp(call, "opendir") == 0;
    checks += strcmp(call, "access") == 0;
    return strcmp(call, "statfs") == 0 ? ENOSYS : 0;
}

static unsigned checks_to_hit(ucm_store *store, struct engine *engine)
{
    checks = 0;
    assert_int_equal(prefix_hits(store, engine), BLOCKS);
    return checks;
}

static void on_a_mount_that_other_hosts_may_change_only_what_was_just_found_counts(void **state)
{
    (void)state;
    struct engine *engine = save_tiny(1, NULL), *other = save_tiny(2, NULL);
    ucm_sys_hook = be_a_network_mount;
    ucm_store *store = must_open("Posix", FOR_LOOKUPS);
    EVENTUALLY(checks_to_hit(store, engine) == 0);
    assert_int_equal(checks_to_hit(store, other), BLOCKS);
    ucm_store_close(store);
    assert_int_equal(listings, 0);
    free_engine(engine);
    free_engine(other);
}

/* Lets no check through until a whole round of them is waiting. */
static int answer_in_rounds(const char *call)
{
    if (strcmp(call, "access") != 0)
        return strcmp(call, "statfs") == 0 ? ENOSYS : 0;
    unsigned round_end = (unsigned)ucm_round_up(++checks, UCM_LOOKUP_WIDTH);
    for (int64_t deadline = ucm_now() + 30 * UCM_SECOND; checks < round_end; ucm_sleep(100000))
        if (ucm_now() > deadline)
            return ETIMEDOUT;
    return 0;
}

static struct ucm_tier *connected_posix(void)
{
    struct ucm_config config;
    struct ucm_tier *tier = NULL;
    struct ucm_setting settings[] = {{"storage_backends", disk_path}};
    assert_int_equal(ucm_config_parse(settings, UCM_COUNT(settings), &config), 0);
    assert_int_equal(ucm_posix_open(&config, UCM_TIER_POSIX, &tier), 0);
    assert_int_equal(tier->ops->connect(tier, &(ucm_id){{0}}), 0);
    return tier;
}

static void on_a_shared_mount_a_lookup_asks_for_many_records_at_once(void **state)
{
    (void)state;
    static _Alignas(UCM_IO_ALIGNMENT) uint8_t page[UCM_IO_ALIGNMENT];
    struct ucm_record record = {&(struct iovec){page, sizeof page}, 1, sizeof page};
    struct ucm_record_ref refs[3 * UCM_LOOKUP_WIDTH] = {0};
    bool found[UCM_COUNT(refs)] = {0};
    struct ucm_tier *tier = connected_posix();
    assert_int_equal(tier->ops->lookup_width, 0);
    for (size_t i = 0; i < UCM_COUNT(refs); i++) {
        refs[i].key.bytes[0] = (uint8_t)i;
        assert_int_equal(i % 3 ? tier->ops->write(tier, &refs[i], &record, false) : 0, 0);
    }
    tier->ops->close(tier);

    checks = 0;
    ucm_sys_hook = answer_in_rounds;
    tier = connected_posix();
    assert_int_equal(tier->ops->lookup_width, UCM_LOOKUP_WIDTH);
    assert_int_equal(tier->ops->lookup(tier, refs, UCM_COUNT(refs), found), 0);
    for (size_t i = 0; i < UCM_COUNT(refs); i++)
        assert_int_equal(found[i], i % 3 != 0);
    tier->ops->close(tier);
}

static void without_watches_or_their_reports_each_lookup_asks_the_disk(void **state)
{
    (void)state;
    const char *const refusing[] = {"inotify_init1", "inotify_add_watch", "read"};
    for (unsigned i = 0; i < UCM_COUNT(refusing); i++) {
        remove_tree(disk_path);
        struct engine *engine = save_tiny(1, NULL);
        inject_fault(refusing[i], i ? ENOSPC : EMFILE);
        ucm_store *store = must_open("Posix", FOR_LOOKUPS);
        for (size_t left = BLOCKS; left > BLOCKS - 5; left--) {
            assert_int_equal(all_hits(store, engine), left);
            assert_int_equal(unlink(list_files(disk_path)->paths[0]), 0);
        }
        clear_faults();
        free_engine(engine);
        ucm_store_close(store);
    }
}

static void a_record_that_is_deleted_while_its_bucket_is_listed_misses(void **state)
{
    (void)state;
    struct engine *engine = saved_engine(1, 1, 1);
    inject_slow_fault("readdir", 0, 20 * UCM_MILLISECOND);
    ucm_store *store = must_open("Posix", FOR_LOOKUPS);
    EVENTUALLY(faults_injected >=
               9); /* five calls list the root, and the fourth here finds the end */
    assert_int_equal(unlink(list_files(disk_path)->paths[0]), 0);
    for (int turn = 0; turn < 100; turn++, ucm_sleep(UCM_MILLISECOND))
        assert_int_equal(prefix_hits(store, engine), 0);
    clear_faults();
    free_engine(engine);
    ucm_store_close(store);
}

static void a_request_that_keeps_asking_touches_each_file_once(void **state)
{
    (void)state;
    struct engine *engine = save_tiny(1, NULL);
    ucm_store *store = must_open("Posix", FOR_LOOKUPS);
    struct ucm_batch batch = all_of(engine);
    batch.used_at_ns = (uint64_t)(ucm_wall_time() + UCM_SECOND);
    inject_slow_fault("utimensat", 0, 1);
    assert_int_equal(run(ucm_lookup, store, batch), 0);
    EVENTUALLY(faults_injected == BLOCKS);
    ucm_store_close(store);
    store = must_open("Posix", FOR_LOOKUPS);
    for (int turn = 0; turn < 20; turn++)
        assert_int_equal(run(ucm_lookup, store, batch), 0);
    ucm_store_close(store);
    assert_int_equal(faults_injected, BLOCKS);
    free_engine(engine);
}

static void a_set_of_keys_that_collide_holds_just_what_was_put_in(void **state)
{
    (void)state;
    struct ucm_key_set set = {0};
    bool held[64] = {0};
    ucm_id keys[UCM_COUNT(held)] = {0};
    for (size_t i = 0; i < UCM_COUNT(keys); i++) {
        keys[i].bytes[8] = (uint8_t)(253 + i % 5);
        keys[i].bytes[15] = (uint8_t)(i + 1);
    }
    for (unsigned turn = 0, seed = 1; turn < 2000; turn++) {
        size_t chosen = (size_t)rand_r(&seed) % UCM_COUNT(keys);
        held[chosen] = rand_r(&seed) % 2;
        (held[chosen] ? ucm_key_set_add : ucm_key_set_remove)(&set, &keys[chosen]);
        for (size_t i = 0; i < UCM_COUNT(keys); i++)
            assert_int_equal(ucm_key_set_has(&set, &keys[i]), held[i]);
    }
    ucm_key_set_clear(&set);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(old_and_new_records_hit_on_the_callers_thread_until_a_call_hangs),
        TEST(a_record_that_is_deleted_or_moved_misses_at_once),
        TEST(a_loss_that_went_unreported_is_claimed_only_briefly_and_stored_again),
        TEST(on_a_mount_that_other_hosts_may_change_only_what_was_just_found_counts),
        TEST(on_a_shared_mount_a_lookup_asks_for_many_records_at_once),
        TEST(without_watches_or_their_reports_each_lookup_asks_the_disk),
        TEST(a_record_that_is_deleted_while_its_bucket_is_listed_misses),
        TEST(a_request_that_keeps_asking_touches_each_file_once),
        TEST(a_set_of_keys_that_collide_holds_just_what_was_put_in),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
