#include "tier/file/dir_scan.h"

#include "base/clock.h"
#include "base/sys.h"
#include "base/util.h"
#include "tier/file/mount.h"
#include "tier/file/server_clock.h"

#include <fcntl.h>
#include <unistd.h>

#define DEBRIS_AGE (600 * UCM_SECOND)
#define CLOCK_SKEW_SECONDS 86400

int64_t ucm_file_rank(const struct stat *file, int64_t now)
{
    /* What a wrong clock has put far ahead would outlast all that is in use. */
    time_t latest = now / UCM_SECOND + CLOCK_SKEW_SECONDS;
    bool is_plausible = file->st_mtim.tv_sec >= 0 && file->st_mtim.tv_sec <= latest;
    return is_plausible ? ucm_nanoseconds(file->st_mtim) : 0;
}

/* A bonus puts mtime ahead too, so it takes the time at which it was set to tell. That is ctime,
 * and atime for a server that keeps no ctime, or a writer whose clock was not the server's. */
int64_t ucm_file_order(const struct stat *file, int64_t now)
{
    time_t latest = (now + UCM_CLOCK_TOLERANCE) / UCM_SECOND;
    if (file->st_mtim.tv_sec <= latest || file->st_mtim.tv_sec > UINT32_MAX ||
        (file->st_ctim.tv_sec <= latest && file->st_atim.tv_sec <= latest))
        return ucm_file_rank(file, now);
    return ucm_nanoseconds(file->st_mtim) - INT64_MAX / 2;
}

/* Writers go on ranking files during a walk. */
static int64_t order_of(const struct ucm_census *census, const struct stat *file)
{
    return ucm_file_order(file, census->now + ucm_now() - census->began);
}

static void consider(struct ucm_census *census, const ucm_id *key, const struct stat *file)
{
    int64_t order = -order_of(census, file);
    uint32_t item = census->heap_size;
    if (item == UCM_MAX_CANDIDATES) {
        item = ucm_heap_first(&census->heap);
        if (census->nodes[item].order >= order)
            return;
        ucm_heap_remove(&census->heap, item);
    }
    census->candidates[item] = (struct ucm_candidate){*key, (uint64_t)file->st_size};
    ucm_heap_push(&census->heap, item, order);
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
static bool is_debris(const struct ucm_census *census, int directory, const char *name,
                      const struct stat *file)
{
    struct ucm_file_name parsed = ucm_parse_file_name(name);
    return census->now - ucm_nanoseconds(file->st_ctim) > DEBRIS_AGE ||
           (parsed.kind == UCM_FILE_TEMPORARY &&
            parsed.host == ucm_host_of(census->directory, census->bucket) &&
            !is_locked(directory, name));
}

/* A record's cached attributes will do, since its size never changes and its rank is checked again
 * before it goes. That saves a round trip for each. */
static int examine(const struct ucm_census *census, int directory, const char *name,
                   struct stat *file)
{
    int rc = UCM_SYS(fstatat, directory, name, file, AT_SYMLINK_NOFOLLOW);
    if (!census->directory->is_shared ||
        (rc == 0 && ucm_parse_file_name(name).kind == UCM_FILE_RECORD))
        return rc;
    struct ucm_path path;
    ucm_bucket_path(census->directory, census->bucket, &path);
    size_t length = strlen(path.text);
    snprintf(path.text + length, sizeof path.text - length, "/%s", name);
    rc = ucm_mount_refresh_quickly(path.text);
    return rc < 0 ? rc : UCM_SYS(lstat, path.text, file);
}

static int count_file(int directory, const char *name, void *state)
{
    struct ucm_census *census = state;
    struct ucm_file_name parsed = ucm_parse_file_name(name);
    if (parsed.kind == UCM_FILE_FOREIGN ? !is_removed_but_open(name)
                                        : ucm_bucket_of(&parsed.key) != census->bucket)
        return 0;
    struct stat file = {0};
    int rc = examine(census, directory, name, &file);
    if (ucm_is_gone(rc) && parsed.kind == UCM_FILE_TEMPORARY) /* published since it was listed */
        rc = examine(census, directory, ucm_id_hex(&parsed.key).text, &file);
    if (rc < 0)
        return ucm_is_gone(rc) ? 0 : rc;
    if (parsed.kind == UCM_FILE_RECORD)
        consider(census, &parsed.key, &file);
    else if (is_debris(census, directory, name, &file) &&
             UCM_SYS(unlinkat, directory, name, 0) == 0)
        return 0;
    census->total_bytes += (uint64_t)file.st_size;
    census->files[census->bucket]++;
    return 0;
}

static bool remove_if_empty(const struct ucm_census *census, unsigned bucket)
{
    struct ucm_path path;
    ucm_bucket_path(census->directory, bucket, &path);
    return census->files[bucket] == 0 && UCM_SYS(rmdir, path.text) == 0;
}

static int count_bucket(struct ucm_census *census)
{
    struct ucm_path path;
    ucm_bucket_path(census->directory, census->bucket, &path);
    census->files[census->bucket] = 0;
    int rc = census->directory->is_shared ? ucm_mount_refresh_quickly(path.text) : 0;
    if (rc == 0)
        rc = ucm_list_directory(path.text, count_file, census);
    if (rc == 0 && !remove_if_empty(census, census->bucket))
        census->total_bytes += UCM_BUCKET_BYTES;
    /* A bucket that cannot be entered takes no writes either, and must not stop the others. */
    return ucm_is_mistake(rc) || rc == -ESTALE ? 0 : rc;
}

int ucm_census_take(struct ucm_census *census, const struct ucm_directory *directory,
                    bool (*may_go_on)(void *state), void *state)
{
    census->directory = directory;
    census->total_bytes = census->heap_size = 0;
    census->heap = (struct ucm_heap){&census->heap_size, census->items, census->nodes};
    bool exists[UCM_FAN_OUT] = {false};
    census->began = ucm_now();
    int rc = ucm_server_time(directory, &census->now);
    if (rc == 0)
        rc = ucm_directory_find_buckets(directory, exists);
    for (census->bucket = 0; census->bucket < UCM_FAN_OUT && rc >= 0; census->bucket++)
        if (exists[census->bucket])
            rc = may_go_on(state) ? count_bucket(census) : -ECANCELED;

    /* Each removal frees the heap's last place, which makes this a heapsort. */
    census->count = census->heap_size;
    while (census->heap_size > 0) {
        uint32_t highest = ucm_heap_first(&census->heap);
        ucm_heap_remove(&census->heap, highest);
        census->items[census->heap_size] = highest;
    }
    return rc < 0 ? rc : 0;
}

static bool has_risen(const struct ucm_census *census, uint32_t item, const struct ucm_path *path)
{
    struct stat file = {0};
    return census->directory->is_shared && ucm_mount_refresh_quickly(path->text) == 0 &&
           UCM_SYS(lstat, path->text, &file) == 0 &&
           order_of(census, &file) > -census->nodes[item].order;
}

uint64_t ucm_census_evict(struct ucm_census *census, uint32_t nth)
{
    const struct ucm_candidate *victim = &census->candidates[census->items[nth]];
    struct ucm_path path;
    ucm_record_path(census->directory, &victim->key, &path);
    if (has_risen(census, census->items[nth], &path) || UCM_SYS(unlink, path.text) < 0)
        return 0;
    unsigned bucket = ucm_bucket_of(&victim->key);
    census->files[bucket]--;
    return victim->bytes + (remove_if_empty(census, bucket) ? UCM_BUCKET_BYTES : 0);
}
