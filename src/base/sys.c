#include "base/sys.h"

#include "base/clock.h"
#include "base/util.h"

#include <fcntl.h>
#include <limits.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

_Atomic(ucm_sys_hook_fn) ucm_sys_hook;

bool ucm_sys_should_fail(const char *call)
{
    ucm_sys_hook_fn hook = atomic_load(&ucm_sys_hook);
    if (!hook)
        return false;
    int before = errno, code = hook(call);
    errno = code != 0 ? code : before;
    return code != 0;
}

bool ucm_is_denial(int rc)
{
    return rc == -EROFS || rc == -EACCES || rc == -EPERM;
}

bool ucm_is_config_error(int rc)
{
    return ucm_is_denial(rc) || rc == -ENOENT || rc == -ENOTDIR || rc == -EISDIR || rc == -ELOOP ||
           rc == -ENAMETOOLONG || rc == -EINVAL;
}

int ucm_close(int fd)
{
    int rc = ucm_sys_result(close(fd));
    return ucm_sys_should_fail("close") ? -errno : rc;
}

void *ucm_map(int fd, size_t bytes)
{
    int private = MAP_PRIVATE | MAP_ANONYMOUS;
    size_t length = ucm_round_up(bytes, (uint64_t)getpagesize());
    char *room =
        UCM_SYS_POINTER(mmap, NULL, length + UCM_HUGE_PAGE_BYTES, PROT_NONE, private, -1, 0);
    if (!room || room == MAP_FAILED)
        return NULL;
    size_t before = -(uintptr_t)room % UCM_HUGE_PAGE_BYTES;
    char *memory = UCM_SYS_POINTER(mmap, room + before, length, PROT_READ | PROT_WRITE,
                                   MAP_FIXED | (fd < 0 ? private : MAP_SHARED), fd, 0);
    if (!memory || memory == MAP_FAILED) {
        munmap(room, length + UCM_HUGE_PAGE_BYTES);
        return NULL;
    }
    if (before > 0)
        munmap(room, before);
    munmap(memory + length, UCM_HUGE_PAGE_BYTES - before);
    return memory;
}

int ucm_list_and_close(DIR *directory, ucm_entry_fn visit, void *state)
{
    int rc = 0;
    for (bool more = true; more && rc >= 0;) {
        errno = 0;
        const struct dirent *entry = UCM_SYS_POINTER(readdir, directory);
        more = entry != NULL;
        rc = more ? visit(dirfd(directory), entry->d_name, state) : -errno;
    }
    closedir(directory);
    return rc;
}

int ucm_list_directory(const char *path, ucm_entry_fn visit, void *state)
{
    DIR *directory = UCM_SYS_POINTER(opendir, path);
    return directory ? ucm_list_and_close(directory, visit, state) : -errno;
}

int ucm_lock_byte(int fd, off_t byte, int64_t timeout_ns)
{
    struct flock lock = {.l_type = F_WRLCK, .l_start = byte, .l_len = 1};
    /* Polled, because F_OFD_SETLKW would wait for ever on a holder that is stopped. */
    for (int64_t deadline = ucm_now() + timeout_ns;; ucm_sleep(200 * UCM_MICROSECOND)) {
        int rc = UCM_SYS(fcntl, fd, F_OFD_SETLK, &lock);
        if (rc != -EAGAIN && rc != -EACCES)
            return rc;
        if (ucm_now() >= deadline)
            return -EAGAIN;
    }
}

void ucm_unlock_byte(int fd, off_t byte)
{
    struct flock lock = {.l_type = F_UNLCK, .l_start = byte, .l_len = 1};
    fcntl(fd, F_OFD_SETLK, &lock);
}

bool ucm_bytes_are_locked(int fd, off_t first, off_t count)
{
    struct flock lock = {.l_type = F_WRLCK, .l_start = first, .l_len = count};
    return UCM_SYS(fcntl, fd, F_OFD_GETLK, &lock) < 0 || lock.l_type != F_UNLCK;
}

static _Atomic int close_on_fork[1024]; /* each descriptor plus one */

static void close_in_child(void)
{
    for (size_t i = 0; i < UCM_COUNT(close_on_fork); i++) {
        int entry = atomic_exchange(&close_on_fork[i], 0);
        if (entry != 0)
            close(entry - 1);
    }
}

static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, close_in_child);
}

static void replace_entry(int old_entry, int new_entry)
{
    for (size_t i = 0; i < UCM_COUNT(close_on_fork); i++) {
        int expected = old_entry;
        if (atomic_compare_exchange_strong(&close_on_fork[i], &expected, new_entry))
            return;
    }
}

void ucm_close_on_fork(int fd)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    replace_entry(0, fd + 1);
}

void ucm_unlock_and_close(int fd)
{
    fcntl(fd, F_OFD_SETLK, &(struct flock){.l_type = F_UNLCK});
    replace_entry(fd + 1, 0);
    close(fd);
}

static int make_directory(const char *path, mode_t mode)
{
    int rc = UCM_SYS(mkdir, path, mode);
    if (rc == 0)
        UCM_SYS(chmod, path, mode); /* past the umask; some mounts have no modes, and fail this */
    return rc == -EEXIST ? 0 : rc;
}

int ucm_make_directories(const char *path, mode_t mode)
{
    int rc = make_directory(path, mode);
    if (rc != -ENOENT)
        return rc;
    char parent[PATH_MAX];
    if (snprintf(parent, sizeof parent, "%s", path) >= (int)sizeof parent)
        return -ENAMETOOLONG;
    for (char *slash = strchr(parent + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        rc = make_directory(parent, mode);
        *slash = '/';
        if (rc < 0)
            return rc;
    }
    return make_directory(path, mode);
}

int ucm_measure_space(const char *path, struct ucm_space *space)
{
    struct statvfs found = {0};
    int rc = UCM_SYS(statvfs, path, &found);
    *space = (struct ucm_space){.free_bytes = (uint64_t)found.f_bavail * found.f_frsize,
                                .size = (uint64_t)found.f_blocks * found.f_frsize};
    return rc;
}

void ucm_boot_id(char *text, int size)
{
    FILE *file = UCM_SYS_POINTER(fopen, "/proc/sys/kernel/random/boot_id", "re");
    if (!file || !fgets(text, size, file))
        *text = '\0';
    if (file)
        fclose(file);
}

int ucm_random(void *out, size_t bytes)
{
    int rc = UCM_SYS(getrandom, out, bytes, 0);
    return rc < 0 ? rc : 0;
}
