/* Preloaded, this makes a local directory look like an NFS mount: each call that Linux's client
 * must send to its server sleeps for one round trip. Attributes that a listing or an earlier call
 * has fetched are free, bytes take no time, and the server is never busy. It also counts some calls
 * and the stored bytes of all processes, in a file that slow_mount.py reads. */
#include "preload.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/magic.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#define RECORD_DIGITS 32
#define BUCKET_DIGITS 3
#define BUCKET_BYTES 4096

/* Mirrored in slow_mount.py. */
struct controls {
    char root[PATH_MAX];
    _Atomic int64_t round_trip_us;
    _Atomic int64_t ledger_updates, removals;
    _Atomic int64_t bytes, most_bytes;
};

static struct controls *controls;
static atomic_bool is_open_there[65536];

__attribute__((constructor)) static void map_controls(void)
{
    const char *path = getenv("UCM_SLOW_MOUNT");
    int fd = path ? open(path, O_RDWR | O_CLOEXEC) : -1;
    if (fd < 0)
        return;
    void *mapped = mmap(NULL, sizeof *controls, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    if (mapped != MAP_FAILED)
        controls = mapped;
}

static bool has_path(const char *path)
{
    return controls && path && strncmp(path, controls->root, strlen(controls->root)) == 0;
}

static bool has_file(int fd)
{
    return (unsigned)fd < sizeof is_open_there && is_open_there[fd];
}

static int note_file(int fd, bool is_there)
{
    if ((unsigned)fd < sizeof is_open_there)
        is_open_there[fd] = is_there;
    return fd;
}

static bool travel(bool is_sent)
{
    if (is_sent && controls->round_trip_us > 0)
        usleep((useconds_t)controls->round_trip_us);
    return is_sent;
}

static void add_bytes(int64_t amount)
{
    int64_t now = atomic_fetch_add(&controls->bytes, amount) + amount, most = controls->most_bytes;
    while (now > most && !atomic_compare_exchange_weak(&controls->most_bytes, &most, now))
        continue;
}

static const char *name_of(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

static bool is_hex(const char *path, size_t digits)
{
    return strspn(name_of(path), "0123456789abcdef") == digits;
}

static int note_bucket(int rc, const char *path, int64_t bytes)
{
    if (rc == 0 && has_path(path) && is_hex(path, BUCKET_DIGITS))
        add_bytes(bytes);
    return rc;
}

/* What removing the name would free. */
static int64_t size_at(int directory, const char *path)
{
    struct stat file;
    bool counts = is_hex(path, RECORD_DIGITS) && fstatat(directory, path, &file, 0) == 0;
    return counts ? file.st_size : 0;
}

static int note_removal(int rc, int64_t bytes)
{
    if (rc == 0 && bytes > 0) {
        controls->removals++;
        add_bytes(-bytes);
    }
    return rc;
}

#define SENT_IF(condition, ...) \
    travel(condition);          \
    return real(__VA_ARGS__);

/* clang-format off */
REPLACE_BOTH(int, statfs, (const char *path, struct statfs *system),
             int rc = real(path, system);
             if (travel(has_path(path)))
                 system->f_type = NFS_SUPER_MAGIC;
             return rc;)
REPLACE_BOTH(int, statvfs, (const char *path, void *out), SENT_IF(has_path(path), path, out))
REPLACE(int, statx, (int fd, const char *path, int flags, unsigned mask, void *out),
        SENT_IF(has_path(path) && (flags & AT_STATX_FORCE_SYNC), fd, path, flags, mask, out))

REPLACE_BOTH(int, open, (const char *path, int flags, ...),
             OPTIONAL(mode_t, mode, flags)
             bool is_there = travel(has_path(path));
             return note_file(real(path, flags, mode), is_there);)
REPLACE_BOTH(int, openat, (int fd, const char *path, int flags, ...),
             OPTIONAL(mode_t, mode, flags)
             bool is_there = travel(has_file(fd) || has_path(path));
             return note_file(real(fd, path, flags, mode), is_there);)
REPLACE(int, close, (int fd), travel(has_file(fd)); return real(note_file(fd, false));)
/* One round trip to check the directory, and one to list it. */
REPLACE(DIR *, opendir, (const char *path),
        bool is_there = travel(travel(has_path(path)));
        DIR *directory = real(path);
        if (directory)
            note_file(dirfd(directory), is_there);
        return directory;)
REPLACE(int, closedir, (DIR *directory), note_file(dirfd(directory), false); return real(directory);)
REPLACE_BOTH(int, fcntl, (int fd, int command, ...),
             OPTIONAL(long, value, command)
             SENT_IF(has_file(fd) && (command == F_OFD_SETLK || command == F_OFD_GETLK),
                     fd, command, value))

REPLACE_BOTH(long, pread, (int fd, void *to, size_t bytes, off_t at),
             SENT_IF(has_file(fd), fd, to, bytes, at))
REPLACE_BOTH(long, preadv, (int fd, const void *runs, int count, off_t at),
             SENT_IF(has_file(fd), fd, runs, count, at))
REPLACE_BOTH(long, pwrite, (int fd, const void *from, size_t bytes, off_t at),
             if (travel(has_file(fd)))
                 controls->ledger_updates++;
             return real(fd, from, bytes, at);)
REPLACE_BOTH(long, pwritev, (int fd, const void *runs, int count, off_t at),
             SENT_IF(has_file(fd), fd, runs, count, at))
REPLACE_BOTH(int, ftruncate, (int fd, off_t bytes),
             bool is_there = travel(has_file(fd));
             int rc = real(fd, bytes);
             if (is_there && rc == 0)
                 add_bytes(bytes);
             return rc;)

REPLACE(int, link, (const char *from, const char *to), SENT_IF(has_path(to), from, to))
REPLACE(int, rename, (const char *from, const char *to), SENT_IF(has_path(to), from, to))
REPLACE(int, chmod, (const char *path, mode_t mode), SENT_IF(has_path(path), path, mode))
REPLACE(int, utimensat, (int fd, const char *path, const void *times, int flags),
        SENT_IF(has_path(path), fd, path, times, flags))
REPLACE(int, mkdir, (const char *path, mode_t mode),
        travel(has_path(path)); return note_bucket(real(path, mode), path, BUCKET_BYTES);)
REPLACE(int, rmdir, (const char *path),
        travel(has_path(path)); return note_bucket(real(path), path, -BUCKET_BYTES);)
REPLACE(int, unlink, (const char *path),
        if (!has_path(path))
            return real(path);
        travel(true);
        int64_t bytes = size_at(AT_FDCWD, path);
        return note_removal(real(path), bytes);)
REPLACE(int, unlinkat, (int fd, const char *path, int flags),
        int64_t bytes = travel(has_file(fd)) ? size_at(fd, path) : 0;
        return note_removal(real(fd, path, flags), bytes);)
/* clang-format on */
