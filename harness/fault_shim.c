/* Preloaded into a server, this fails, slows or holds its calls on the files of one store. Its
 * controls are in a file that faults.py writes while the server runs. */
#include "preload.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/statvfs.h>
#include <time.h>
#include <unistd.h>

_Static_assert(sizeof(off_t) == sizeof(long), "each call shares its wrapper with its 64-bit twin");

/* These three are mirrored in faults.py. */
enum call { LOOK_UP, OPEN, READ, WRITE, CHANGE, GO_DIRECT, RESERVE_MEMORY, CALLS };

struct rule {
    _Atomic int32_t error, delay_ms, hangs;
    _Atomic int32_t affected, hanging;
};

struct controls {
    char disk[PATH_MAX], pools[PATH_MAX];
    _Atomic int64_t free_shared_memory;    /* 0: as it really is */
    _Atomic int64_t read_bytes_per_second; /* for all processes together; 0: no limit */
    _Atomic int64_t reading_until_ns;
    struct rule rules[CALLS];
};

static struct controls *controls;

__attribute__((constructor)) static void map_controls(void)
{
    const char *path = getenv("UCM_FAULT_CONTROLS");
    int fd = path ? open(path, O_RDWR | O_CLOEXEC) : -1;
    if (fd < 0)
        return;
    void *mapped = mmap(NULL, sizeof *controls, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    if (mapped != MAP_FAILED)
        controls = mapped;
}

/* A relative or empty `path` is judged by `fd`, as in openat. */
static bool is_under(const char *root, int fd, const char *path)
{
    char link[32], target[PATH_MAX] = "";
    if (!path || *path != '/') {
        snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
        if (fd < 0 || readlink(link, target, sizeof target - 1) < 0)
            return false;
        path = target;
    }
    size_t length = strlen(root);
    return strncmp(path, root, length) == 0 && (path[length] == '/' || path[length] == '\0');
}

/* True, with errno set, if the call is to fail. One that was held goes on, late. */
static bool refused(enum call call, int fd, const char *path)
{
    struct rule *rule = controls ? &controls->rules[call] : NULL;
    if (!rule || !(rule->error || rule->delay_ms || rule->hangs) ||
        !is_under(call == RESERVE_MEMORY ? controls->pools : controls->disk, fd, path))
        return false;
    int error = rule->error;
    rule->affected++;
    usleep((useconds_t)rule->delay_ms * 1000);
    if (rule->hangs) {
        rule->hanging++;
        while (rule->hangs)
            usleep(5000);
        rule->hanging--;
    }
    if (error)
        errno = error;
    return error != 0;
}

static bool open_refused(int fd, const char *path, int flags)
{
    return refused(OPEN, fd, path) || ((flags & O_DIRECT) && refused(GO_DIRECT, fd, path)) ||
           ((flags & O_ACCMODE) != O_RDONLY && refused(CHANGE, fd, path));
}

static bool growth_refused(int fd)
{
    return refused(WRITE, fd, NULL) || refused(RESERVE_MEMORY, fd, NULL);
}

/* Returns `bytes` once a disk that serves one read at a time would have read them. */
static long throttled(int fd, long bytes)
{
    int64_t rate = controls ? controls->read_bytes_per_second : 0;
    if (rate == 0 || bytes <= 0 || !is_under(controls->disk, fd, NULL))
        return bytes;
    const int64_t second = 1000000000;
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    int64_t now = time.tv_sec * second + time.tv_nsec, busy = controls->reading_until_ns, end = 0;
    do
        end = (busy > now ? busy : now) + bytes * second / rate;
    while (!atomic_compare_exchange_weak(&controls->reading_until_ns, &busy, end));
    time = (struct timespec){end / second, end % second};
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &time, NULL);
    return bytes;
}

#define UNLESS(refusal, ...) return (refusal) ? -1 : real(__VA_ARGS__);
#define READING(fd, ...) return refused(READ, fd, NULL) ? -1 : throttled(fd, real(fd, __VA_ARGS__));

/* clang-format off */
REPLACE(int, access, (const char *path, int mode), UNLESS(refused(LOOK_UP, -1, path), path, mode))
REPLACE(int, faccessat, (int fd, const char *path, int mode, int flags),
        UNLESS(refused(LOOK_UP, fd, path), fd, path, mode, flags))
REPLACE_BOTH(int, stat, (const char *path, void *out), UNLESS(refused(LOOK_UP, -1, path), path, out))
REPLACE_BOTH(int, lstat, (const char *path, void *out),
             UNLESS(refused(LOOK_UP, -1, path), path, out))
REPLACE_BOTH(int, fstat, (int fd, void *out), UNLESS(refused(LOOK_UP, fd, NULL), fd, out))
REPLACE_BOTH(int, fstatat, (int fd, const char *path, void *out, int flags),
             UNLESS(refused(LOOK_UP, fd, path), fd, path, out, flags))
REPLACE(void *, opendir, (const char *path), return refused(LOOK_UP, -1, path) ? NULL : real(path);)

REPLACE_BOTH(int, open, (const char *path, int flags, ...),
             OPTIONAL(mode_t, mode, flags) UNLESS(open_refused(-1, path, flags), path, flags, mode))
REPLACE_BOTH(int, openat, (int fd, const char *path, int flags, ...),
             OPTIONAL(mode_t, mode, flags)
             UNLESS(open_refused(fd, path, flags), fd, path, flags, mode))
REPLACE_BOTH(int, fcntl, (int fd, int command, ...),
             OPTIONAL(long, value, command)
             UNLESS(command == F_SETFL && (value & O_DIRECT) && refused(GO_DIRECT, fd, NULL),
                    fd, command, value))

REPLACE(long, read, (int fd, void *to, size_t bytes), READING(fd, to, bytes))
REPLACE_BOTH(long, pread, (int fd, void *to, size_t bytes, off_t at), READING(fd, to, bytes, at))
REPLACE_BOTH(long, preadv, (int fd, const void *runs, int count, off_t at),
             READING(fd, runs, count, at))
REPLACE(long, preadv2, (int fd, const void *runs, int count, off_t at, int flags),
        READING(fd, runs, count, at, flags))

REPLACE(long, write, (int fd, const void *from, size_t bytes),
        UNLESS(refused(WRITE, fd, NULL), fd, from, bytes))
REPLACE_BOTH(long, pwrite, (int fd, const void *from, size_t bytes, off_t at),
             UNLESS(refused(WRITE, fd, NULL), fd, from, bytes, at))
REPLACE_BOTH(long, pwritev, (int fd, const void *runs, int count, off_t at),
             UNLESS(refused(WRITE, fd, NULL), fd, runs, count, at))
REPLACE(long, pwritev2, (int fd, const void *runs, int count, off_t at, int flags),
        UNLESS(refused(WRITE, fd, NULL), fd, runs, count, at, flags))
REPLACE_BOTH(int, fallocate, (int fd, int mode, off_t at, off_t bytes),
             UNLESS(growth_refused(fd), fd, mode, at, bytes))
REPLACE_BOTH(int, posix_fallocate, (int fd, off_t at, off_t bytes),
             return growth_refused(fd) ? errno : real(fd, at, bytes);)

REPLACE_BOTH(int, ftruncate, (int fd, off_t bytes), UNLESS(refused(CHANGE, fd, NULL), fd, bytes))
REPLACE(int, mkdir, (const char *path, mode_t mode), UNLESS(refused(CHANGE, -1, path), path, mode))
REPLACE(int, unlink, (const char *path), UNLESS(refused(CHANGE, -1, path), path))
REPLACE(int, unlinkat, (int fd, const char *path, int flags),
        UNLESS(refused(CHANGE, fd, path), fd, path, flags))
REPLACE(int, rename, (const char *from, const char *to), UNLESS(refused(CHANGE, -1, to), from, to))
REPLACE(int, renameat, (int from_fd, const char *from, int fd, const char *to),
        UNLESS(refused(CHANGE, fd, to), from_fd, from, fd, to))
REPLACE(int, utimensat, (int fd, const char *path, const void *times, int flags),
        UNLESS(refused(CHANGE, fd, path), fd, path, times, flags))
REPLACE(int, futimens, (int fd, const void *times), UNLESS(refused(CHANGE, fd, NULL), fd, times))
/* clang-format on */

static int with_faked_free_memory(int rc, const char *path, struct statvfs *space)
{
    if (rc == 0 && controls && controls->free_shared_memory && is_under(controls->pools, -1, path))
        space->f_blocks = space->f_bavail = space->f_bfree =
            (uint64_t)controls->free_shared_memory / space->f_frsize;
    return rc;
}

REPLACE_BOTH(int, statvfs, (const char *path, struct statvfs *space),
             return with_faked_free_memory(real(path, space), path, space);)
