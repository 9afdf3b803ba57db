/* Every system call and allocation goes through these macros, so that tests can fail or stall it.
 * Only calls that release something and cannot fail, such as munmap, are made directly. */
#ifndef UCM_BASE_SYS_H
#define UCM_BASE_SYS_H

#include <dirent.h>
#include <errno.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/types.h>

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23 /* Linux 5.14 */
#endif
#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* Linux 6.1 */
#endif

/* Returns 0 to let the call through, or the errno that it is to fail with. */
typedef int (*ucm_sys_hook_fn)(const char *call);
extern _Atomic(ucm_sys_hook_fn) ucm_sys_hook;

/* True, with errno set, if the hook fails this call. */
bool ucm_sys_should_fail(const char *call);

/* Calls a function that reports failure as -1 and errno; yields its result or -errno. */
#define UCM_SYS(call, ...) ucm_sys_result(ucm_sys_should_fail(#call) ? -1 : call(__VA_ARGS__))
/* For one that reports it as NULL and errno. */
#define UCM_SYS_POINTER(call, ...) (ucm_sys_should_fail(#call) ? NULL : call(__VA_ARGS__))
/* For one that returns the errno; yields 0 or its negative. */
#define UCM_SYS_CODE(call, ...) (-(ucm_sys_should_fail(#call) ? errno : call(__VA_ARGS__)))

static inline int ucm_sys_result(int64_t result)
{
    int code = errno;
    if (result >= 0)
        return (int)result;
    return code > 0 ? -code : -EIO;
}

/* Whether an error at start comes from a wrong setting, rather than a transient fault. */
bool ucm_is_config_error(int rc);
/* Whether the error means that this user may not change a file. */
bool ucm_is_denial(int rc);

/* The descriptor is closed even if this fails. */
int ucm_close(int fd);
/* Readable and writable: of the file, or private if `fd` is -1. It starts where a huge page
 * could. NULL and errno on failure. */
void *ucm_map(int fd, size_t bytes);
typedef int (*ucm_entry_fn)(int directory, const char *name, void *state);
/* Calls `visit` with each name in a directory, until it returns an error. */
int ucm_list_directory(const char *path, ucm_entry_fn visit, void *state);
int ucm_list_and_close(DIR *directory, ucm_entry_fn visit, void *state);

/* Locks of one byte that belong to the open file, not to a PID, and end with their process. */
int ucm_lock_byte(int fd, off_t byte, int64_t timeout_ns); /* -EAGAIN: another holds it */
void ucm_unlock_byte(int fd, off_t byte);
/* In doubt, true. Locks held through `fd` itself do not count. */
bool ucm_bytes_are_locked(int fd, off_t first, off_t count);

/* A child of fork() shares the open file, and would keep its locks alive after our death. */
void ucm_close_on_fork(int fd);
/* Ends the file's locks, even if a child still has it open, and closes it. */
void ucm_unlock_and_close(int fd);

/* As mkdir -p. Directories that it makes get exactly `mode`. */
int ucm_make_directories(const char *path, mode_t mode);

struct ucm_space {
    uint64_t free_bytes; /* to this user */
    uint64_t size;
};

/* Of the file system of `path`. Zeros on failure, and from one that does not say. */
int ucm_measure_space(const char *path, struct ucm_space *space);

/* Text that differs after every boot; empty if the system does not say. */
void ucm_boot_id(char *text, int size);

int ucm_random(void *out, size_t bytes);

#endif
