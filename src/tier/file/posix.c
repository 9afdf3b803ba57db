/* Posix, NFS and DS3FS: a file for each record. All state is in the directory, so there is nothing
 * to wait for at start and any number of hosts may share it. */
#include "tier/file/posix.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "base/metrics.h"
#include "base/sys.h"
#include "base/util.h"
#include "tier/file/budget.h"
#include "tier/file/dir_scan.h"
#include "tier/file/file_io.h"
#include "tier/file/mount.h"
#include "tier/file/parallel_lookup.h"
#include "tier/file/server_clock.h"
#include "tier/file/usrbio.h"
#include "tier/file/watch.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define WRITE_ATTEMPTS 4

struct posix {
    struct ucm_tier tier;
    struct ucm_tier_ops ops; /* its own, since only the mount tells Posix its lookup_width */
    enum ucm_tier_kind kind;
    struct ucm_directory directory;
    struct ucm_budget *budget;
    struct ucm_index *index;
    struct ucm_thread_pool *lookup_threads; /* on a shared mount */
    struct ucm_server_clock clock;
    cpu_set_t cores;
    enum ucm_log_level start_up_level;
    bool only_looks_up;
    struct ucm_file_io io;
    struct ucm_usrbio usrbio;    /* which moves DS3FS's bytes instead */
    _Atomic uint64_t mean_bytes; /* of a record, as a running mean */
};

static struct posix *as_posix(struct ucm_tier *tier)
{
    return UCM_CONTAINER(tier, struct posix, tier);
}

static int posix_lookup(struct ucm_tier *tier, const struct ucm_record_ref *refs, size_t count,
                        bool *found)
{
    struct posix *posix = as_posix(tier);
    return ucm_look_up_files(posix->index, posix->lookup_threads, refs, count, found);
}

static void posix_recall(struct ucm_tier *tier, const struct ucm_record_ref *refs, size_t count,
                         bool *found)
{
    ucm_index_recall(as_posix(tier)->index, refs, count, found);
}

static void posix_maintain(struct ucm_tier *tier)
{
    struct posix *posix = as_posix(tier);
    ucm_index_maintain(posix->index);
    if (posix->only_looks_up) /* and so never reads the ledger again */
        return;
    if (!tier->read_only)
        ucm_budget_maintain(posix->budget);
    const char *name = ucm_tier_kind_name(posix->kind);
    ucm_update_metric(UCM_GAUGE, "used_bytes", name, (double)ucm_budget_used(posix->budget));
    ucm_update_metric(UCM_GAUGE, "budget_bytes", name, (double)ucm_budget_limit(posix->budget));
    const struct ucm_write_budget *writes = ucm_budget_writes(posix->budget);
    ucm_update_metric(UCM_GAUGE, "daily_write_bytes", name, (double)ucm_write_budget_rate(writes));
    ucm_update_metric(UCM_GAUGE, "daily_write_budget_bytes", name, (double)writes->daily_bytes);
}

bool ucm_posix_admits(struct ucm_tier *tier, struct ucm_offer offer)
{
    struct posix *posix = as_posix(tier);
    if (tier->read_only)
        return true;
    offer.rank += atomic_load(&posix->clock.offset); /* to ask for it could hang */
    return ucm_budget_admits(posix->budget, offer);
}

/* Without O_NONBLOCK, a FIFO in a record's place would hold the thread for ever. */
static int open_record(const struct ucm_path *path)
{
    int fd = UCM_SYS(open, path->text, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (fd < 0)
        return fd == -EACCES || fd == -ENXIO ? -EBADMSG : ucm_absent_if_lost(fd);
    struct stat file = {0};
    int rc = ucm_absent_if_lost(UCM_SYS(fstat, fd, &file));
    if (rc == 0 && S_ISREG(file.st_mode))
        return fd;
    ucm_close(fd);
    return rc < 0 ? rc : -EBADMSG;
}

static int posix_read(struct ucm_tier *tier, const ucm_id *key, struct ucm_read *read)
{
    struct posix *posix = as_posix(tier);
    struct ucm_path path;
    ucm_record_path(&posix->directory, key, &path);
    bool is_shared = posix->directory.is_shared;
    /* 3FS's open does not ask the server, and a file that has been replaced would read as empty. */
    if (posix->kind == UCM_TIER_DS3FS)
        ucm_mount_refresh_quickly(path.text);
    int fd = open_record(&path);
    if (fd == -ENOENT && is_shared && ucm_mount_refresh(path.text) == 0)
        fd = open_record(&path);
    int rc = fd;
    if (fd >= 0) {
        rc = posix->kind == UCM_TIER_DS3FS ? ucm_usrbio_read(&posix->usrbio, key, fd, read)
                                           : ucm_file_read(&posix->io, fd, read);
        ucm_close(fd);
        if (rc == 0 || read->refused)
            return rc;
        /* A file that another host removes while it is open may also fail, or just end. */
        rc =
            is_shared && ucm_mount_refresh(path.text) == -ENOENT ? -ENOENT : ucm_absent_if_lost(rc);
    }
    if (rc == -ENOENT)
        ucm_index_forget(posix->index, key);
    if (rc == -ENOENT && is_shared)
        ucm_watch_invalidate(&posix->directory, ucm_bucket_of(key));
    return rc;
}

static int set_rank(struct posix *posix, const struct ucm_path *path, int64_t rank)
{
    int64_t offset = ucm_server_clock_offset(&posix->clock, &posix->directory);
    struct timespec times[] = {ucm_timespec(ucm_wall_time() + offset), ucm_timespec(rank + offset)};
    int rc = UCM_SYS(utimensat, AT_FDCWD, path->text, times, 0);
    if (rc == -EPERM) /* others of the group may only set it to now */
        rc = UCM_SYS(utimensat, AT_FDCWD, path->text, NULL, 0);
    return ucm_absent_if_lost(rc);
}

/* A rank never falls, or a head could sink below the tails of its other chains. */
static int raise_rank(struct posix *posix, const struct ucm_path *path, const struct stat *file,
                      int64_t rank)
{
    if (posix->tier.read_only)
        return 0;
    int64_t offset = ucm_server_clock_offset(&posix->clock, &posix->directory);
    bool is_as_high = ucm_file_order(file, ucm_wall_time() + offset) - offset >= rank;
    return is_as_high ? 0 : set_rank(posix, path, rank);
}

static void note_size(struct posix *posix, uint64_t bytes)
{
    uint64_t mean = atomic_load(&posix->mean_bytes);
    atomic_store(&posix->mean_bytes, mean ? mean - mean / 64 + bytes / 64 : bytes);
}

static uint64_t posix_room(struct ucm_tier *tier)
{
    struct posix *posix = as_posix(tier);
    uint64_t mean = atomic_load(&posix->mean_bytes), limit = ucm_budget_limit(posix->budget);
    return mean ? ucm_room_for_records(limit, mean) / mean : 0;
}

static int posix_touch(struct ucm_tier *tier, const struct ucm_record_ref *ref)
{
    struct posix *posix = as_posix(tier);
    struct ucm_path path;
    struct stat file = {0};
    ucm_record_path(&posix->directory, &ref->key, &path);
    int rc = posix->directory.is_shared ? ucm_mount_refresh_quickly(path.text) : 0;
    rc = ucm_absent_if_lost(rc < 0 ? rc : UCM_SYS(stat, path.text, &file));
    if (rc < 0) {
        ucm_index_forget(posix->index, &ref->key);
        return tier->read_only ? 0 : rc;
    }
    note_size(posix, (uint64_t)file.st_size);
    return raise_rank(posix, &path, &file, ref->rank);
}

static int fill(struct posix *posix, const ucm_id *key, int fd, const struct ucm_record *record,
                bool is_bucket_new)
{
    int rc = ucm_budget_charge(posix->budget, fd, record->bytes, is_bucket_new);
    if (rc == 0)
        rc = posix->kind == UCM_TIER_DS3FS ? ucm_usrbio_write(&posix->usrbio, key, fd, record)
                                           : ucm_file_write(&posix->io, fd, record);
    int closed = ucm_close(fd); /* NFS reports a failed write only here */
    return rc < 0 ? ucm_absent_if_lost(rc) : closed;
}

/* There is no fsync: a record that a power cut tears fails its checksums, and is computed again. */
static int write_file(struct posix *posix, const struct ucm_record_ref *ref,
                      const struct ucm_path *path, const struct ucm_record *record)
{
    struct ucm_path temporary;
    bool is_bucket_new = false;
    int fd =
        ucm_directory_create_temporary(&posix->directory, &ref->key, &temporary, &is_bucket_new);
    if (fd < 0)
        return fd;
    int rc = fill(posix, &ref->key, fd, record, is_bucket_new);
    if (rc == 0) {
        set_rank(posix, &temporary, ref->rank);
        rc = UCM_SYS(rename, temporary.text, path->text);
    }
    if (rc == -EISDIR && ucm_clear_path(path) == 0)
        rc = UCM_SYS(rename, temporary.text, path->text);
    if (rc < 0)
        UCM_SYS(unlink, temporary.text);
    else
        ucm_budget_note_write(posix->budget, ref->owner, record->bytes);
    return rc;
}

/* False unless the record is there. Another writer's may have compressed to another length. */
static bool keep_if_stored(struct posix *posix, const struct ucm_path *path, int64_t rank)
{
    struct stat file = {0};
    if ((posix->directory.is_shared && ucm_mount_refresh(path->text) < 0) ||
        UCM_SYS(stat, path->text, &file) < 0 || !S_ISREG(file.st_mode) || file.st_size == 0 ||
        file.st_size % UCM_IO_ALIGNMENT != 0)
        return false;
    raise_rank(posix, path, &file, rank);
    return true;
}

static int posix_write(struct ucm_tier *tier, const struct ucm_record_ref *ref,
                       const struct ucm_record *record, bool replace)
{
    struct posix *posix = as_posix(tier);
    struct ucm_path path;
    ucm_record_path(&posix->directory, &ref->key, &path);
    note_size(posix, record->bytes);
    /* A scan takes a bucket that is still empty, and a file before its lock or after it. And when
     * NFS has to send a rename twice, the second may report that the first took the file away. */
    int rc = -ENOENT;
    for (int attempt = 0; attempt < WRITE_ATTEMPTS && ucm_is_gone(rc); attempt++) {
        if (!replace && keep_if_stored(posix, &path, ref->rank))
            return 0;
        rc = tier->read_only ? -EROFS : write_file(posix, ref, &path, record);
    }
    return rc;
}

static int posix_remove(struct ucm_tier *tier, const ucm_id *key)
{
    struct ucm_path path;
    ucm_record_path(&as_posix(tier)->directory, key, &path);
    int rc = as_posix(tier)->directory.is_shared ? ucm_mount_refresh(path.text) : 0;
    rc = ucm_absent_if_lost(rc < 0 ? rc : ucm_clear_path(&path));
    return rc == -ENOENT ? 0 : rc;
}

static void posix_close(struct ucm_tier *tier)
{
    struct posix *posix = as_posix(tier);
    ucm_thread_pool_free(posix->lookup_threads);
    ucm_usrbio_close(&posix->usrbio);
    bool is_idle = !posix->index || ucm_index_close(posix->index);
    if ((posix->budget && !ucm_budget_close(posix->budget)) || !is_idle)
        return;
    ucm_directory_close(&posix->directory);
    free(posix);
}

/* A read-only store still serves hits; a read-only directory with no store is a config error. */
static int do_without_ledger(struct posix *posix, int cause, struct ucm_ledger_entry *entry)
{
    const char *name = ucm_tier_kind_name(posix->kind), *root = posix->directory.roots[0];
    bool buckets[UCM_FAN_OUT], has_ledger = ucm_ledger_peek(&posix->directory, entry, NULL) == 0;
    if (!has_ledger)
        entry->store_id = (ucm_id){{0}};
    if (!ucm_is_config_error(cause)) {
        UCM_WARN("%s: cannot write to %s (%s): it serves hits, and stores again once it can", name,
                 root, ucm_strerror(cause));
        return 0;
    }
    if (!ucm_is_denial(cause) ||
        (!has_ledger && ucm_directory_find_buckets(&posix->directory, buckets) <= 0))
        return UCM_FAIL(-cause,
                        "cannot write to %s (%s): set storage_backends to a directory that "
                        "this user can write",
                        root, ucm_strerror(cause));
    UCM_WARN("%s: %s is read-only (%s): it serves hits and stores nothing", name, root,
             ucm_strerror(cause));
    posix->tier.read_only = true;
    return 0;
}

static void announce(const struct posix *posix, uint64_t budget)
{
    const char *name = ucm_tier_kind_name(posix->kind), *root = posix->directory.roots[0];
    if (budget == 0)
        ucm_log(posix->start_up_level, "%s: no limit in %s", name, root);
    else
        ucm_log(posix->start_up_level, "%s: %.2f GiB in %s", name, ucm_gib(budget), root);
}

static int identify(const struct posix *posix, const ucm_id *store_id, char *const *paths,
                    ucm_id *identity)
{
    return ucm_directory_identify(paths, posix->directory.root_count, store_id,
                                  !posix->tier.read_only, identity);
}

static int widen_lookups(struct posix *posix)
{
    if (!posix->directory.is_shared || posix->lookup_threads)
        return 0;
    if (posix->ops.lookup_width == 0)
        posix->ops.lookup_width = UCM_LOOKUP_WIDTH;
    return ucm_thread_pool_start("ucm-lookup", UCM_LOOKUP_WIDTH - 1, &posix->cores,
                                 &posix->lookup_threads);
}

static int posix_connect(struct ucm_tier *tier, ucm_id *identity)
{
    struct posix *posix = as_posix(tier);
    int rc = ucm_directory_connect(&posix->directory);
    if (rc == 0 && posix->kind == UCM_TIER_DS3FS)
        rc = ucm_usrbio_connect(&posix->usrbio);
    if (rc < 0 || (rc = widen_lookups(posix)) < 0)
        return rc;
    struct ucm_ledger_entry entry;
    rc = ucm_budget_record(posix->budget, &entry);
    if (rc < 0) {
        rc = do_without_ledger(posix, rc, &entry);
    } else {
        announce(posix, entry.budget);
        if (!posix->only_looks_up)
            ucm_budget_scan_soon(posix->budget);
    }
    if (rc == 0 && posix->only_looks_up)
        ucm_index_fill_soon(posix->index);
    return rc < 0 ? rc : identify(posix, &entry.store_id, posix->directory.roots, identity);
}

int ucm_posix_open(const struct ucm_config *config, enum ucm_tier_kind kind, struct ucm_tier **out)
{
    static const struct ucm_tier_ops ops = {.size = sizeof ops,
                                            .connect = posix_connect,
                                            .lookup = posix_lookup,
                                            .recall = posix_recall,
                                            .read = posix_read,
                                            .write = posix_write,
                                            .touch = posix_touch,
                                            .remove = posix_remove,
                                            .room = posix_room,
                                            .maintain = posix_maintain,
                                            .close = posix_close};
    struct posix *posix = UCM_SYS_POINTER(calloc, 1, sizeof *posix);
    if (!posix)
        return UCM_OUT_OF_MEMORY();
    posix->ops = ops;
    posix->ops.lookup_width = kind == UCM_TIER_POSIX ? 0 : UCM_LOOKUP_WIDTH;
    posix->tier = (struct ucm_tier){.ops = &posix->ops};
    posix->cores = config->cores;
    posix->kind = kind;
    posix->start_up_level = ucm_start_up_level(config);
    posix->only_looks_up = config->device == UCM_DEVICE_NONE;
    posix->io.directory = &posix->directory;
    atomic_store(&posix->io.direct, config->io_direct);

    const struct ucm_disk_config *disk = &config->disks[kind];
    int rc = ucm_directory_init(&posix->directory, &disk->directories, config->share_with_group);
    if (rc == 0 && kind == UCM_TIER_DS3FS)
        rc = ucm_usrbio_open(&posix->usrbio, &posix->directory,
                             config->timeout_ms * UCM_MILLISECOND);
    if (rc == 0)
        rc = ucm_budget_open(&posix->directory, disk, config->tenant_quota, &config->cores,
                             &posix->budget);
    if (rc == 0)
        rc = ucm_index_open(&posix->directory, &config->cores, &posix->index);
    if (rc == 0)
        rc = identify(posix, &(ucm_id){{0}}, posix->directory.given, &posix->tier.identity);
    if (rc < 0) {
        posix_close(&posix->tier);
        return rc;
    }
    *out = &posix->tier;
    return 0;
}
