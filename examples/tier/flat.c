/* A whole tier: a file for each record in one directory, with no budget.
 *
 *     cc -shared -fPIC -D_GNU_SOURCE -Iinclude examples/tier/flat.c -o libucm_tier_flat.so
 *
 *     store_pipeline: Cache|Flat
 *     tier_directory: /opt/tiers
 *     flat_path: /mnt/kv
 */
#include <ucm/tier.h>

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define NAME_BYTES 64

struct flat {
    struct ucm_tier tier;
    void (*explain)(const char *format, ...);
    mode_t mode;
    char directory[PATH_MAX - NAME_BYTES];
};

static void path_of(const struct ucm_tier *tier, const ucm_id *key, char *path)
{
    path += sprintf(path, "%s/", ((const struct flat *)tier)->directory);
    for (size_t i = 0; i < sizeof key->bytes; i++)
        path += sprintf(path, "%02x", key->bytes[i]);
}

static int flat_connect(struct ucm_tier *tier, ucm_id *identity)
{
    (void)identity;
    struct flat *flat = (struct flat *)tier;
    int rc = access(flat->directory, W_OK | X_OK) == 0 ? 0 : -errno;
    if (rc < 0)
        flat->explain("cannot write to flat_path %s: make it, or correct the path",
                      flat->directory);
    return rc;
}

// NOLINTNEXTLINE(readability-non-const-parameter)
static int flat_lookup(struct ucm_tier *tier, const struct ucm_record_ref *refs, size_t count,
                       bool *found)
{
    for (size_t i = 0; i < count; i++) {
        char path[PATH_MAX];
        path_of(tier, &refs[i].key, path);
        found[i] = found[i] || access(path, F_OK) == 0;
    }
    return 0;
}

static int read_file(int fd, struct ucm_read *read)
{
    uint64_t offset = read->offset;
    for (const struct iovec *run = read->runs; run < read->runs + read->run_count; run++) {
        for (size_t done = 0; done < run->iov_len;) {
            size_t left = run->iov_len - done;
            ssize_t got = pread(fd, (char *)run->iov_base + done,
                                left < read->step_bytes ? left : read->step_bytes, (off_t)offset);
            if (got <= 0)
                return got == 0 ? -ENODATA : -errno;
            done += (size_t)got;
            offset += (size_t)got;
            int rc = read->landed(read, offset);
            if (rc < 0)
                return rc;
        }
    }
    return 0;
}

static int flat_read(struct ucm_tier *tier, const ucm_id *key, struct ucm_read *read)
{
    char path[PATH_MAX];
    path_of(tier, key, path);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return -errno;
    int rc = read_file(fd, read);
    close(fd);
    return rc;
}

static int write_file(int fd, const struct ucm_record *record)
{
    for (const struct iovec *run = record->runs; run < record->runs + record->run_count; run++) {
        for (size_t done = 0; done < run->iov_len;) {
            ssize_t put = write(fd, (char *)run->iov_base + done, run->iov_len - done);
            if (put < 0)
                return -errno;
            done += (size_t)put;
        }
    }
    return 0;
}

static int flat_write(struct ucm_tier *tier, const struct ucm_record_ref *ref,
                      const struct ucm_record *record, bool replace)
{
    struct flat *flat = (struct flat *)tier;
    char path[PATH_MAX], temporary[PATH_MAX];
    path_of(tier, &ref->key, path);
    if (!replace && access(path, F_OK) == 0)
        return 0;
    snprintf(temporary, sizeof temporary, "%s/.XXXXXX", flat->directory);
    int fd = mkostemp(temporary, O_CLOEXEC);
    if (fd < 0)
        return -errno;
    int rc = fchmod(fd, flat->mode) == 0 ? write_file(fd, record) : -errno;
    if (close(fd) != 0 && rc == 0)
        rc = -errno;
    if (rc == 0 && rename(temporary, path) != 0)
        rc = -errno;
    if (rc < 0)
        unlink(temporary);
    return rc;
}

static int flat_remove(struct ucm_tier *tier, const ucm_id *key)
{
    char path[PATH_MAX];
    path_of(tier, key, path);
    return unlink(path) == 0 || errno == ENOENT ? 0 : -errno;
}

static void flat_close(struct ucm_tier *tier)
{
    free(tier);
}

int ucm_tier_open(const struct ucm_tier_setup *setup, struct ucm_tier **out)
{
    static const struct ucm_tier_ops ops = {.size = sizeof ops,
                                            .connect = flat_connect,
                                            .lookup = flat_lookup,
                                            .read = flat_read,
                                            .write = flat_write,
                                            .remove = flat_remove,
                                            .close = flat_close};
    const struct ucm_setting *path = setup->settings;
    if (setup->setting_count != 1 || strcmp(path->key, "flat_path") != 0 ||
        strlen(path->value) >= PATH_MAX - NAME_BYTES) {
        setup->explain("Flat takes one setting: give flat_path a directory");
        return -EINVAL;
    }
    struct flat *flat = calloc(1, sizeof *flat);
    if (!flat)
        return -ENOMEM;
    flat->tier.ops = &ops;
    flat->explain = setup->explain;
    flat->mode = setup->share_with_group ? 0660 : 0600;
    snprintf(flat->directory, sizeof flat->directory, "%s", path->value);
    *out = &flat->tier;
    return 0;
}
