/* The part of 3FS's client library that we use, opened at run time. */
#ifndef UCM_TIER_FILE_HF3FS_H
#define UCM_TIER_FILE_HF3FS_H

#include <stdbool.h>
#include <stdint.h>
#include <time.h>

#define UCM_HF3FS_MOUNT_BYTES 256

/* Memory that is shared with 3FS's daemon. */
struct ucm_hf3fs_buffer {
    char *base;
    uint64_t theirs[38];
};

struct ucm_hf3fs_ring {
    uint64_t theirs[75];
};

struct ucm_hf3fs_completion {
    int32_t index, reserved;
    int64_t result; /* bytes, or -errno */
    const void *tag;
};

/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types and parameter lists. */
/* clang-format off */
#define UCM_HF3FS_CALLS(CALL)                                                                      \
    /* Its length plus one, or -1. Throws a C++ exception if the path cannot be resolved. */       \
    CALL(int, extract_mount_point, (char *mount, int size, const char *path))                      \
    CALL(int, iovcreate, (struct ucm_hf3fs_buffer *, const char *mount, size_t bytes,              \
                          size_t block_bytes, int numa))                                           \
    CALL(void, iovunlink, (struct ucm_hf3fs_buffer *))                                             \
    CALL(void, iovdestroy, (struct ucm_hf3fs_buffer *))                                            \
    CALL(int, iorcreate4, (struct ucm_hf3fs_ring *, const char *mount, int entries, bool reads,    \
                           int batch, int batch_wait_ms, int numa, uint64_t flags))                \
    CALL(void, iordestroy, (struct ucm_hf3fs_ring *))                                              \
    /* Fails with a positive errno. */                                                             \
    CALL(int, reg_fd, (int fd, uint64_t flags))                                                    \
    CALL(void, dereg_fd, (int fd))                                                                 \
    CALL(int, prep_io, (const struct ucm_hf3fs_ring *, const struct ucm_hf3fs_buffer *, bool reads,\
                        void *memory, int fd, size_t offset, uint64_t bytes, const void *tag))     \
    CALL(int, submit_ios, (const struct ucm_hf3fs_ring *))                                         \
    CALL(int, wait_for_ios, (const struct ucm_hf3fs_ring *, struct ucm_hf3fs_completion *,         \
                             int most, int least, const struct timespec *wall_deadline))
/* clang-format on */

struct ucm_hf3fs {
#define UCM_HF3FS_MEMBER(type, name, parameters) type(*name) parameters;
    UCM_HF3FS_CALLS(UCM_HF3FS_MEMBER)
};
/* NOLINTEND(bugprone-macro-parentheses) */

/* The library stays loaded for good. */
int ucm_hf3fs_open(struct ucm_hf3fs *library);

#endif
