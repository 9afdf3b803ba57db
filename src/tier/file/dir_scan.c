#include "tier/file/dir_scan.h"

#include "base/clock.h"
#include "base/sys.h"
#include "base/util.h"
#include "tier/file/mount.h"
#include "tier/file/parallel.h"
#include "tier/file/server_clock.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#define ORPHAN_AGE (600 * UCM_SECOND)
#define BUCKETS_PER_THREAD 16 /* at least, or starting it would cost more than it saves */
#define CLOCK_SKEW_SECONDS 86400

struct listing {
    struct ucm_dir_scan *scan;
    unsigned bucket;
};

struct removal {
    struct ucm_dir_scan *scan;
    uint32_t first;
    _Atomic uint64_t freed;
};

int64_t ucm_file_rank(const struct stat *file, int64_t now)
{
    /* What a wrong clock has put far ahead would outlast all that is in use. */
    time_t latest = now / UCM_SECOND + CLOCK_SKEW_SECONDS;
    bool is_plausible = file->st_mtim.tv_sec >= 0 && file->st_mtim.tv_sec <= latest;
    return is_plausible ? ucm_nanoseconds(file->st_mtim) : 0;
}

/* A bonus also puts mtime ahead, so a clock step shows only in when it was set. That is ctime; or
 * atime, for a server that keeps no ctime or a writer whose clock was not the server's. */
int64_t ucm_file_order(const struct stat *file, int64_t now)
{
    time_t latest = (now + UCM_CLOCK_TOLERANCE) / UCM_SECOND;
    if (file->st_mtim.tv_sec <= latest || file->st_mtim.tv_sec > UINT32_MAX ||
        (file->st_ctim.tv_sec <= latest && file->st_atim.tv_sec <= latest))
        return ucm_file_rank(file, now);
    return ucm_nanoseconds(file->st_mtim) - INT64_MAX / 2;
}

/* Writers go on ranking files during a scan. */
static int64_t order_of(const struct ucm_dir_scan *scan, const struct stat *file)
{
    return ucm_file_order(file, scan->now + ucm_now() - scan->began);
}

static int consider(struct ucm_dir_scan *scan, int directory, const ucm_id *key,
                    const struct stat *file)
{
    struct ucm_candidate candidate = {*key, (uint64_t)file->st_size};
    int64_t order = order_of(scan, file);
    pthread_mutex_lock(&scan->lock);
    int64_t item = ucm_heap_keep_highest(&scan->heap, UCM_MAX_CANDIDATES, -order);
    if (item >= 0)
        scan->candidates[item] = candidate;
    pthread_mutex_unlock(&scan->lock);
    return scan->visit ? scan->visit(scan->visitor, directory, &candidate, order) : 0;
}

static bool is_locked(int directory, const char *name)
{
    int fd = UCM_SYS(openat, directory, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0)
        return true;
    bool locked = ucm_bytes_are_locked(fd, 0, 1);
    ucm_close(fd);
    return locked;
}

/* NFS gives such a name to a file that is removed while open, and removes it at the close. A host
 * that crashes never does. */
static bool is_removed_but_open(const char *name)
{
    return strncmp(name, ".nfs", 4) == 0 && name[4] != '\0' &&
           name[4 + strspn(name + 4, "0123456789abcdef")] == '\0';
}

/* Some mounts keep their locks on each host, so another host's writer is judged by time alone. */
static bool is_orphan(const struct listing *listing, int directory, const char *name,
                      const struct stat *file)
{
    const struct ucm_dir_scan *scan = listing->scan;
    struct ucm_file_name parsed = ucm_parse_file_name(name);
    return scan->now - ucm_nanoseconds(file->st_ctim) > ORPHAN_AGE ||
           (parsed.kind == UCM_FILE_TEMPORARY &&
            parsed.host == ucm_host_of(scan->directory, listing->bucket) &&
            !is_locked(directory, name));
}

/* A record's cached attributes will do, since its size never changes and its rank is checked again
 * before it goes. That saves a round trip for each. */
static int examine(const struct listing *listing, int directory, const char *name,
                   struct stat *file)
{
    const struct ucm_dir_scan *scan = listing->scan;
    int rc = UCM_SYS(fstatat, directory, name, file, AT_SYMLINK_NOFOLLOW);
    if (!scan->directory->is_shared ||
        (rc == 0 && ucm_parse_file_name(name).kind == UCM_FILE_RECORD))
        return rc;
    struct ucm_path path;
    ucm_bucket_path(scan->directory, listing->bucket, &path);
    size_t length = strlen(path.text);
    snprintf(path.text + length, sizeof path.text - length, "/%s", name);
    rc = ucm_mount_refresh_quickly(path.text);
    return rc < 0 ? rc : UCM_SYS(lstat, path.text, file);
}

static int count_file(int directory, const char *name, void *state)
{
    const struct listing *listing = state;
    struct ucm_dir_scan *scan = listing->scan;
    struct ucm_file_name parsed = ucm_parse_file_name(name);
    if (parsed.kind == UCM_FILE_FOREIGN ? !is_removed_but_open(name)
                                        : ucm_bucket_of(&parsed.key) != listing->bucket)
        return 0;
    struct stat file = {0};
    int rc = examine(listing, directory, name, &file);
    if (ucm_is_gone(rc) && parsed.kind == UCM_FILE_TEMPORARY) /* published since it was listed */
        rc = examine(listing, directory, ucm_id_hex(&parsed.key).text, &file);
    if (rc < 0)
        return ucm_is_gone(rc) ? 0 : rc;
    if (parsed.kind == UCM_FILE_RECORD)
        rc = consider(scan, directory, &parsed.key, &file);
    else if (is_orphan(listing, directory, name, &file) &&
             UCM_SYS(unlinkat, directory, name, 0) == 0)
        return 0;
    scan->total_bytes += (uint64_t)file.st_size;
    scan->files[listing->bucket]++;
    return rc;
}

static bool remove_if_empty(const struct ucm_dir_scan *scan, unsigned bucket)
{
    struct ucm_path path;
    ucm_bucket_path(scan->directory, bucket, &path);
    return scan->files[bucket] == 0 && UCM_SYS(rmdir, path.text) == 0;
}

static int count_bucket(struct ucm_dir_scan *scan, unsigned bucket)
{
    struct ucm_path path;
    ucm_bucket_path(scan->directory, bucket, &path);
    scan->files[bucket] = 0;
    int rc = scan->directory->is_shared ? ucm_mount_refresh_quickly(path.text) : 0;
    if (rc == 0)
        rc = ucm_list_directory(path.text, count_file, &(struct listing){scan, bucket});
    if (rc == 0 && !remove_if_empty(scan, bucket))
        scan->total_bytes += UCM_BUCKET_BYTES;
    /* A bucket that cannot be entered takes no writes either, and must not stop the others. */
    return ucm_is_config_error(rc) || rc == -ESTALE ? 0 : rc;
}

static bool visit_bucket(void *state, size_t bucket)
{
    struct ucm_dir_scan *scan = state;
    if (!scan->exists[bucket])
        return true;
    int rc = scan->should_continue(scan->state) ? count_bucket(scan, (unsigned)bucket) : -ECANCELED;
    if (rc < 0)
        scan->failure = rc;
    return rc >= 0;
}

struct ucm_dir_scan *ucm_dir_scan_open(const struct ucm_directory *directory,
                                       bool (*should_continue)(void *state), void *state)
{
    struct ucm_dir_scan *scan = UCM_SYS_POINTER(malloc, sizeof *scan);
    if (!scan)
        return NULL;
    memset(scan, 0, offsetof(struct ucm_dir_scan, files));
    scan->directory = directory;
    scan->should_continue = should_continue;
    scan->state = state;
    scan->width = 1;
    pthread_mutex_init(&scan->lock, NULL);
    return scan;
}

void ucm_dir_scan_close(struct ucm_dir_scan *scan)
{
    if (!scan)
        return;
    ucm_thread_pool_free(scan->threads);
    pthread_mutex_destroy(&scan->lock);
    free(scan);
}

/* Without the threads, a scan is only slower. */
static void widen(struct ucm_dir_scan *scan, unsigned buckets)
{
    unsigned width = (unsigned)ucm_min(buckets / BUCKETS_PER_THREAD, UCM_MAX_WIDTH);
    struct ucm_thread_pool *threads = NULL;
    if (!scan->directory->is_shared || width <= scan->width ||
        ucm_thread_pool_start("ucm-scan", width - 1, &(cpu_set_t){0}, &threads) < 0)
        return;
    ucm_thread_pool_free(scan->threads);
    scan->threads = threads;
    scan->width = width;
}

int ucm_dir_scan_run(struct ucm_dir_scan *scan)
{
    scan->total_bytes = scan->count = scan->heap_size = 0;
    scan->failure = 0;
    scan->heap = (struct ucm_heap){&scan->heap_size, scan->items, scan->nodes};
    scan->began = ucm_now();
    int rc = ucm_server_time(scan->directory, &scan->now);
    if (rc < 0 || (rc = ucm_directory_find_buckets(scan->directory, scan->exists)) < 0)
        return rc;
    widen(scan, (unsigned)rc);
    ucm_for_each(scan->threads, scan->width, UCM_FAN_OUT, visit_bucket, scan);
    scan->count = ucm_heap_sort(&scan->heap);
    return scan->failure;
}

static bool has_risen(const struct ucm_dir_scan *scan, int64_t order, const struct ucm_path *path)
{
    struct stat file = {0};
    return scan->directory->is_shared && ucm_mount_refresh_quickly(path->text) == 0 &&
           UCM_SYS(lstat, path->text, &file) == 0 && order_of(scan, &file) > order;
}

uint64_t ucm_dir_scan_remove(struct ucm_dir_scan *scan, const struct ucm_candidate *victim,
                             int64_t order)
{
    struct ucm_path path;
    ucm_record_path(scan->directory, &victim->key, &path);
    if (has_risen(scan, order, &path) || UCM_SYS(unlink, path.text) < 0)
        return 0;
    unsigned bucket = ucm_bucket_of(&victim->key);
    scan->files[bucket]--;
    return victim->bytes + (remove_if_empty(scan, bucket) ? UCM_BUCKET_BYTES : 0);
}

static bool remove_candidate(void *state, size_t i)
{
    struct removal *removal = state;
    struct ucm_dir_scan *scan = removal->scan;
    uint32_t nth = removal->first + (uint32_t)i;
    if (!scan->should_continue(scan->state))
        return false;
    removal->freed += ucm_dir_scan_remove(scan, &scan->candidates[scan->items[nth]],
                                          ucm_dir_scan_order(scan, nth));
    return true;
}

uint64_t ucm_dir_scan_evict(struct ucm_dir_scan *scan, uint32_t nth, uint32_t count)
{
    struct removal removal = {.scan = scan, .first = nth};
    ucm_for_each(scan->threads, scan->width, count, remove_candidate, &removal);
    return removal.freed;
}
