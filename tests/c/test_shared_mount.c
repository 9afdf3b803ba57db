/* A directory that other hosts may write to, where each call is a round trip. */
#include "base/kernels.h"
#include "faults.h"
#include "tier/file/credit.h"

#include <unistd.h>

#define MINUTE (60 * UCM_SECOND)
#define FILE_BYTES 8192
#define ALL_CREDIT (120 * UCM_MIB)

static _Atomic unsigned ledger_updates, listings, removals;
static atomic_bool have_listings_met, have_removals_met, is_slow;

static void take_a_round_trip(_Atomic unsigned *under_way, atomic_bool *have_met)
{
    if (++*under_way >= 8)
        *have_met = true;
    ucm_sleep(is_slow && !*have_met ? 20 * UCM_MILLISECOND : 0);
    --*under_way;
}

/* A mount that does not name its type counts as shared. */
static int play_a_mount(const char *call)
{
    ledger_updates += strcmp(call, "pwrite") == 0;
    if (strcmp(call, "opendir") == 0)
        take_a_round_trip(&listings, &have_listings_met);
    if (strcmp(call, "unlink") == 0)
        take_a_round_trip(&removals, &have_removals_met);
    return strcmp(call, "statfs") == 0 ? ENOSYS : 0;
}

static ucm_store *open_on_the_mount(const char *capacity)
{
    ucm_sys_hook = play_a_mount;
    return must_open("NFS", SETTINGS("nfs_capacity_gb", capacity));
}

static struct engine *make_small_chain(unsigned chain, size_t records)
{
    return make_engine_with(chain, records, 1, (uint64_t[]){16, 0});
}

static void save_records(ucm_store *store, unsigned chain, size_t records)
{
    struct engine *engine = make_small_chain(chain, records);
    save_all(store, engine);
    free_engine(engine);
}

static void open_directory(struct ucm_directory *directory)
{
    assert_int_equal(
        ucm_directory_init(directory, &(struct ucm_directories){{disk_path}, 1}, false), 0);
    assert_int_equal(ucm_directory_connect(directory), 0);
}

static struct ucm_ledger read_ledger(void)
{
    struct ucm_directory directory;
    struct ucm_ledger ledger;
    open_directory(&directory);
    assert_int_equal(ucm_ledger_begin(&directory, &ledger), 0);
    ucm_ledger_unlock(&ledger.lock);
    ucm_directory_close(&directory);
    return ledger;
}

static uint64_t credit_in(struct ucm_ledger ledger)
{
    return ledger.credit.bytes[0] + ledger.credit.bytes[1];
}

static uint64_t bytes_on_disk(void)
{
    const struct listing *files = list_files(disk_path);
    return files->bytes + UCM_BUCKET_BYTES * (files->directories - 1); /* one is `claims` */
}

static void save_and_stay(void)
{
    ucm_store *store = open_on_the_mount("1GiB");
    EVENTUALLY(read_ledger().credit.scans > 0);
    save_records(store, 1, 200);
}

static void the_next_scan_frees_what_a_killed_writer_had_reserved(void **state)
{
    (void)state;
    kill_child(spawn(save_and_stay));
    char claims[PATH_MAX];
    snprintf(claims, sizeof claims, "%s/ucm-v1/claims", disk_path);
    remove_tree(claims); /* or the scan would have to wait for them to expire */
    struct ucm_ledger left = read_ledger();
    assert_true(credit_in(left) > 0 && left.entry.used > bytes_on_disk());
    ucm_store *store = open_on_the_mount("1GiB");
    EVENTUALLY(read_ledger().entry.used == bytes_on_disk());
    ucm_store_close(store);
}

static void few_saves_go_to_the_ledger_and_a_writer_that_leaves_returns_its_credit(void **state)
{
    (void)state;
    ucm_store *store = open_on_the_mount("1GiB");
    ledger_updates = 0;
    for (unsigned chain = 0; chain < 4; chain++)
        save_records(store, chain, MAX_BLOCKS);
    assert_in_range(ledger_updates, 1, 20);
    assert_true(credit_in(read_ledger()) > 0);
    ucm_store_close(store);
    struct ucm_ledger ledger = read_ledger();
    assert_int_equal(credit_in(ledger), 0);
    assert_int_equal(ledger.writes.this_hour + ledger.writes.last_hour,
                     4 * MAX_BLOCKS * FILE_BYTES);
}

static void a_scan_lists_and_removes_many_at_once_and_keeps_the_newest(void **state)
{
    (void)state;
    ucm_store *store = open_on_the_mount("4MiB");
    save_records(store, 1, 300);
    have_listings_met = have_removals_met = false;
    is_slow = true;
    struct engine *newest = make_small_chain(2, 100);
    save_all(store, newest);
    EVENTUALLY(have_listings_met && have_removals_met);
    is_slow = false;
    EVENTUALLY(bytes_on_disk() <= 4 * UCM_MIB);
    assert_int_equal(run(ucm_load, store, all_of(newest)), 0);
    assert_blocks_right(newest, 0, 100);
    free_engine(newest);
    ucm_store_close(store);
}

static void saves_that_wait_for_a_locked_ledger_fail_together_and_not_as_a_full_disk(void **state)
{
    (void)state;
    ucm_store *store = must_open("NFS", NULL);
    struct ucm_directory directory;
    struct ucm_ledger ledger;
    open_directory(&directory);
    assert_int_equal(ucm_ledger_begin(&directory, &ledger), 0);
    struct engine *engine = make_small_chain(1, 16);
    assert_int_equal(run(ucm_dump, store, all_of(engine)), -EBUSY);
    ucm_ledger_unlock(&ledger.lock);
    EVENTUALLY(run(ucm_dump, store, all_of(engine)) == 0);
    free_engine(engine);
    ucm_store_close(store);
    ucm_directory_close(&directory);
}

static void a_save_waits_on_while_others_take_their_turns_at_the_ledger(void **state)
{
    (void)state;
    ucm_store *store = must_open("NFS", NULL);
    EVENTUALLY(read_ledger().credit.scans > 0);
    struct ucm_directory directory;
    struct ucm_ledger ledger;
    open_directory(&directory);
    assert_int_equal(ucm_ledger_begin(&directory, &ledger), 0);
    struct engine *engine = make_small_chain(1, 1);
    ucm_task *dump = start(ucm_dump, store, all_of(engine));
    for (int64_t until = ucm_now() + 2500 * UCM_MILLISECOND; ucm_now() < until;) {
        struct ucm_ledger_entry *entry = &ledger.entry;
        entry->used++;
        entry->checksum = ucm_crc32c(0, entry, offsetof(struct ucm_ledger_entry, checksum));
        assert_int_equal(pwrite(ledger.lock.fd, entry, sizeof *entry, 0), sizeof *entry);
        ucm_sleep(UCM_MILLISECOND);
    }
    ucm_ledger_unlock(&ledger.lock);
    assert_int_equal(finish(dump, 1), 0);
    free_engine(engine);
    ucm_store_close(store);
    ucm_directory_close(&directory);
}

/* Spends all that the writer has and more, and returns its new credit. */
static uint64_t overspend(struct ucm_credit *credit, struct ucm_ledger *ledger, int64_t now)
{
    struct ucm_credit_limits limits = {.own = UINT64_MAX, .all = ALL_CREDIT, .growth = UCM_GIB};
    int64_t deadline = INT64_MAX;
    assert_int_equal(ucm_credit_spend(credit, credit->left, 0, &deadline), !credit->renewed_at);
    if (credit->is_renewing)
        ucm_credit_end_renewal(credit, 0);
    assert_int_equal(ucm_credit_spend(credit, UCM_GIB, 0, &deadline), 1);
    ucm_credit_add(credit, ucm_credit_renew(credit, ledger, limits, now));
    ucm_credit_end_renewal(credit, 0);
    return credit->left;
}

static void any_number_of_writers_come_to_equal_parts_of_one_sum_of_credit(void **state)
{
    (void)state;
    struct ucm_credit credits[59];
    struct ucm_ledger ledger = {0};
    for (size_t i = 0; i < UCM_COUNT(credits); i++)
        ucm_credit_init(&credits[i]);
    for (int64_t now = 0; now < 3 * MINUTE; now += 20 * UCM_SECOND)
        for (size_t i = 0; i < UCM_COUNT(credits); i++) {
            overspend(&credits[i], &ledger, now);
            uint64_t sum = 0;
            for (size_t j = 0; j < UCM_COUNT(credits); j++)
                sum += credits[j].left;
            assert_true(sum <= ALL_CREDIT);
        }
    for (size_t i = 0; i < UCM_COUNT(credits); i++) {
        assert_int_equal(credits[i].left, ALL_CREDIT / 60);
        ucm_credit_destroy(&credits[i]);
    }
}

static void a_dead_writers_part_of_that_sum_lapses_within_two_minutes(void **state)
{
    (void)state;
    struct ucm_credit dead, live;
    struct ucm_ledger ledger = {0};
    ucm_credit_init(&dead);
    ucm_credit_init(&live);
    assert_int_equal(overspend(&dead, &ledger, 0), ALL_CREDIT / 2);
    assert_int_equal(overspend(&live, &ledger, 2 * MINUTE - 1), ALL_CREDIT / 3);
    assert_int_equal(overspend(&live, &ledger, 2 * MINUTE), ALL_CREDIT / 2);
    ucm_credit_destroy(&dead);
    ucm_credit_destroy(&live);
}

static void credit_that_a_scan_has_forgotten_is_not_returned_a_second_time(void **state)
{
    (void)state;
    struct ucm_credit credit;
    struct ucm_ledger ledger = {0};
    ucm_credit_init(&credit);
    for (int is_scanned = 0; is_scanned <= 1; is_scanned++) {
        ledger.entry.used = UCM_GIB;
        overspend(&credit, &ledger, 0);
        if (is_scanned) {
            ledger.credit.scans++;
            ledger.entry.used = UCM_GIB;
        }
        ucm_credit_renew(&credit, &ledger, (struct ucm_credit_limits){0}, 0);
        assert_int_equal(ledger.entry.used, UCM_GIB);
    }
    ucm_credit_destroy(&credit);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(the_next_scan_frees_what_a_killed_writer_had_reserved),
        TEST(few_saves_go_to_the_ledger_and_a_writer_that_leaves_returns_its_credit),
        TEST(a_scan_lists_and_removes_many_at_once_and_keeps_the_newest),
        TEST(saves_that_wait_for_a_locked_ledger_fail_together_and_not_as_a_full_disk),
        TEST(a_save_waits_on_while_others_take_their_turns_at_the_ledger),
        cmocka_unit_test(any_number_of_writers_come_to_equal_parts_of_one_sum_of_credit),
        cmocka_unit_test(a_dead_writers_part_of_that_sum_lapses_within_two_minutes),
        cmocka_unit_test(credit_that_a_scan_has_forgotten_is_not_returned_a_second_time),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
