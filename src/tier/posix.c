/* Posix and NFS: a file for each record. The directory is the truth, so there is nothing to wait
 * for at start and any number of hosts may share it. */
#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "base/sys.h"
#include "base/util.h"
#include "tier/budget.h"
#include "tier/census.h"
#include "tier/file_io.h"
#include "tier/index.h"
#include "ucm/key.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define WRITE_ATTEMPTS 4

struct posix {
    struct ucm_tier tier;
    enum ucm_tier_kind kind;
    struct ucm_directory directory;
    struct ucm_budget *budget;
    struct ucm_index *index;
    enum ucm_log_level start_up_level;
    bool only_looks_up;
    struct ucm_file_io io;
    _Atomic uint64_t usual_bytes; /* of a record, as a running mean */
};

static struct posix *as_posix(struct ucm_tier *tier)
{
    return UCM_CONTAINER(tier, struct posix, tier);
}

/* On NFS, a file that another host has removed is stale. A path that leads nowhere for any other
 * reason is mended by the next write. */
static int absent_if_lost(int rc)
{
    return rc == -ESTALE || rc == -ENOTDIR || rc == -ELOOP ? -ENOENT : rc;
}

static int posix_lookup(struct ucm_tier *tier, const struct ucm_record_ref *refs, size_t count,
                        bool *found)
{
    int denial = 0;
    for (size_t i = 0; i < count; i++) {
        if (found[i])
            continue;
        int rc = absent_if_lost(ucm_index_check(as_posix(tier)->index, &refs[i].key));
        if (ucm_is_denial(rc)) /* may be one bucket's alone */
            denial = rc;
        else if (rc < 0 && rc != -ENOENT)
            return rc;
        found[i] = rc == 0;
    }
    return denial;
}

static void posix_recall(struct ucm_tier *tier, const struct ucm_record_ref *refs, size_t count,
                         bool *found)
{
    ucm_index_recall(as_posix(tier)->index, refs, count, found);
}

static void posix_maintain(struct ucm_tier *tier)
{
    ucm_index_keep_up(as_posix(tier)->index);
}

/* Without O_NONBLOCK, a FIFO in a record's place would hold the thread for ever. */
static int open_record(const struct ucm_path *path)
{
    int fd = UCM_SYS(open, path->text, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (fd < 0)
        return fd == -EACCES || fd == -ENXIO ? -EBADMSG : absent_if_lost(fd);
    struct stat file = {0};
    int rc = absent_if_lost(UCM_SYS(fstat, fd, &file));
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
    int fd = open_record(&path);
    if (fd == -ENOENT)
        ucm_index_forget(posix->index, key);
    if (fd < 0)
        return fd;
    int rc = ucm_file_read(&posix->io, fd, read);
    ucm_close(fd);
    return read->refused ? rc : absent_if_lost(rc);
}

static int set_rank(const struct ucm_path *path, int64_t rank)
{
    struct timespec times[] = {{.tv_nsec = UTIME_OMIT}, ucm_timespec(rank)};
    int rc = UCM_SYS(utimensat, AT_FDCWD, path->text, times, 0);
    if (rc == -EPERM) /* others of the group may only set it to now */
        rc = UCM_SYS(utimensat, AT_FDCWD, path->text, NULL, 0);
    return absent_if_lost(rc);
}

/* A rank never falls, or a head could sink below the tails of its other chains. */
static int raise_rank(const struct posix *posix, const struct ucm_path *path,
                      const struct stat *file, int64_t rank)
{
    return posix->tier.read_only || ucm_file_rank(file) >= rank ? 0 : set_rank(path, rank);
}

static void note_size(struct posix *posix, uint64_t bytes)
{
    uint64_t usual = atomic_load(&posix->usual_bytes);
    atomic_store(&posix->usual_bytes, usual ? usual - usual / 64 + bytes / 64 : bytes);
}

static uint64_t posix_room(struct ucm_tier *tier)
{
    struct posix *posix = as_posix(tier);
    uint64_t usual = atomic_load(&posix->usual_bytes), limit = ucm_budget_limit(posix->budget);
    if (usual == 0)
        return 0;
    /* Few records have a bucket each, and many share them all. */
    uint64_t buckets = ucm_min(limit / (usual + UCM_BUCKET_BYTES), UCM_FAN_OUT);
    return (limit - buckets * UCM_BUCKET_BYTES) / usual;
}

static int posix_touch(struct ucm_tier *tier, const struct ucm_record_ref *ref)
{
    struct posix *posix = as_posix(tier);
    struct ucm_path path;
    struct stat file = {0};
    ucm_record_path(&posix->directory, &ref->key, &path);
    int rc = absent_if_lost(UCM_SYS(stat, path.text, &file));
    if (rc < 0) {
        ucm_index_forget(posix->index, &ref->key);
        return tier->read_only ? 0 : rc;
    }
    note_size(posix, (uint64_t)file.st_size);
    return raise_rank(posix, &path, &file, ref->rank);
}

static int fill(struct posix *posix, int fd, const struct ucm_record *record)
{
    int rc = ucm_budget_charge(posix->budget, fd, record->bytes);
    if (rc == 0)
        rc = absent_if_lost(ucm_file_write(&posix->io, fd, record));
    int closed = ucm_close(fd); /* NFS reports a failed write only here */
    return rc < 0 ? rc : closed;
}

/* There is no fsync: a record that a power cut tears fails its checksums, and is computed again. */
static int write_file(struct posix *posix, const struct ucm_record_ref *ref,
                      const struct ucm_path *path, const struct ucm_record *record)
{
    struct ucm_path temporary;
    int fd = ucm_directory_create_temporary(&posix->directory, &ref->key, &temporary);
    if (fd < 0)
        return fd;
    int rc = fill(posix, fd, record);
    if (rc == 0) {
        set_rank(&temporary, ref->rank);
        rc = UCM_SYS(rename, temporary.text, path->text);
    }
    if (rc == -EISDIR && ucm_directory_vacate(path) == 0)
        rc = UCM_SYS(rename, temporary.text, path->text);
    if (rc < 0)
        UCM_SYS(unlink, temporary.text);
    return rc;
}

static int posix_write(struct ucm_tier *tier, const struct ucm_record_ref *ref,
                       const struct ucm_record *record, bool replace)
{
    struct posix *posix = as_posix(tier);
    struct ucm_path path;
    struct stat file = {0};
    ucm_record_path(&posix->directory, &ref->key, &path);
    note_size(posix, record->bytes);
    if (!replace && UCM_SYS(stat, path.text, &file) == 0 && S_ISREG(file.st_mode) &&
        (size_t)file.st_size == record->bytes) {
        raise_rank(posix, &path, &file, ref->rank);
        return 0;
    }
    if (tier->read_only)
        return -EROFS;
    /* A scan takes a bucket that is still empty, and a file before its lock or after it. */
    int rc = -ENOENT;
    for (int attempt = 0; attempt < WRITE_ATTEMPTS && rc == -ENOENT; attempt++)
        rc = write_file(posix, ref, &path, record);
    return rc;
}

static int posix_remove(struct ucm_tier *tier, const ucm_id *key)
{
    struct ucm_path path;
    ucm_record_path(&as_posix(tier)->directory, key, &path);
    int rc = absent_if_lost(ucm_directory_vacate(&path));
    return rc == -ENOENT ? 0 : rc;
}

static void posix_close(struct ucm_tier *tier)
{
    struct posix *posix = as_posix(tier);
    bool is_idle = !posix->index || ucm_index_close(posix->index);
    if ((posix->budget && !ucm_budget_close(posix->budget)) || !is_idle)
        return;
    ucm_directory_close(&posix->directory);
    free(posix);
}

/* A store that cannot be written still serves hits; a place that holds none is a mistake. */
static int do_without_ledger(struct posix *posix, int cause, struct ucm_ledger_entry *entry)
{
    const char *name = ucm_tier_kind_name(posix->kind), *root = posix->directory.roots[0];
    bool buckets[UCM_FAN_OUT], has_ledger = ucm_ledger_peek(&posix->directory, entry) == 0;
    if (!has_ledger)
        entry->store_id = (ucm_id){{0}};
    if (!ucm_is_mistake(cause)) {
        UCM_WARN("%s: cannot write to %s (%s): it serves hits, and stores again once it can", name,
                 root, ucm_describe(cause));
        return 0;
    }
    if (!ucm_is_denial(cause) ||
        (!has_ledger && ucm_directory_find_buckets(&posix->directory, buckets) <= 0))
        return UCM_FAIL(-cause,
                        "cannot write to %s (%s): set storage_backends to a directory that "
                        "this user can write",
                        root, ucm_describe(cause));
    UCM_WARN("%s: %s is read-only (%s): it serves hits and stores nothing", name, root,
             ucm_describe(cause));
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

/* With the paths, because a copy of a directory has its id too; and with the right to write, so
 * that a reader never claims another process's unwritten records. */
static int identify(const struct posix *posix, const ucm_id *store_id, char *const *paths,
                    ucm_id *identity)
{
    bool writable = !posix->tier.read_only;
    struct ucm_field fields[2 + UCM_MAX_DIRECTORIES] = {{"store", store_id, sizeof *store_id},
                                                        {"writable", &writable, sizeof writable}};
    size_t count = posix->directory.root_count;
    for (size_t i = 0; i < count; i++)
        fields[2 + i] = (struct ucm_field){"path", paths[i], strlen(paths[i])};
    return ucm_namespace(UCM_HASH_SHA256, fields, 2 + count, identity);
}

static int posix_connect(struct ucm_tier *tier, ucm_id *identity)
{
    struct posix *posix = as_posix(tier);
    int rc = ucm_directory_connect(&posix->directory);
    if (rc < 0)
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
    posix->tier = (struct ucm_tier){.ops = &ops};
    posix->kind = kind;
    posix->start_up_level = ucm_start_up_level(config);
    posix->only_looks_up = config->device == UCM_DEVICE_NONE;
    posix->io.directory = &posix->directory;
    atomic_store(&posix->io.direct, config->io_direct);

    const struct ucm_disk_config *disk = &config->disks[kind];
    int rc = ucm_directory_init(&posix->directory, &disk->directories, config->share_with_group);
    if (rc == 0)
        rc = ucm_budget_open(&posix->directory, disk->capacity, &config->cores, &posix->budget);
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
