#include "tier/file/lockfile.h"

#include "base/clock.h"
#include "base/sys.h"
#include "tier/file/mount.h"
#include "tier/file/server_clock.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

static int make_file(const struct ucm_directory *directory, const struct ucm_path *path)
{
    int fd = ucm_directory_create_file(directory, path, O_WRONLY | O_EXCL);
    if (fd < 0)
        return fd;
    ucm_close(fd);
    return 0;
}

/* A time from the future was set before the server's clock was put back. */
static bool is_recent(struct timespec time, int64_t now, int64_t lifetime)
{
    bool fits = time.tv_sec >= 0 && time.tv_sec < INT64_MAX / UCM_SECOND;
    return fits && llabs(now - ucm_nanoseconds(time)) <= lifetime;
}

/* True if the name is free now. */
static bool clear_if_expired(const struct ucm_directory *directory, const struct ucm_path *path,
                             int64_t lifetime)
{
    int64_t now = 0;
    struct stat file = {0};
    if (ucm_server_time(directory, &now) < 0)
        return false;
    int rc = ucm_mount_refresh(path->text);
    if (rc == 0)
        rc = UCM_SYS(lstat, path->text, &file);
    if (rc < 0)
        return ucm_is_gone(rc);
    /* On 3FS a renewal moves only mtime. On NFS a new file's mtime is at first a random number. */
    return !is_recent(file.st_ctim, now, lifetime) && !is_recent(file.st_mtim, now, lifetime) &&
           ucm_clear_path(path) == 0;
}

int ucm_lockfile_take(const struct ucm_directory *directory, const struct ucm_lockfile_spec *spec,
                      struct ucm_lockfile *lockfile)
{
    *lockfile = (struct ucm_lockfile){.spec = spec};
    if (!directory->is_shared)
        return 0;
    struct ucm_path path;
    ucm_lockfile_path(directory, spec->name, &path);
    int64_t deadline = ucm_now() + spec->timeout;
    int rc = make_file(directory, &path);
    for (; rc == -EEXIST && ucm_now() < deadline; rc = make_file(directory, &path)) {
        ucm_sleep(UCM_MILLISECOND);
        ucm_mount_refresh_quickly(path.text); /* some mounts refuse by a name that is cached */
    }
    if (rc == -EEXIST && clear_if_expired(directory, &path, spec->lifetime))
        rc = make_file(directory, &path);
    if (rc == 0)
        *lockfile = (struct ucm_lockfile){directory, spec, ucm_now()};
    return rc == -EEXIST ? -EAGAIN : 0;
}

void ucm_lockfile_renew(struct ucm_lockfile *lockfile)
{
    int64_t now = ucm_now(), last = atomic_load(&lockfile->renewed_at);
    if (!lockfile->directory || now - last < lockfile->spec->lifetime / 8 ||
        !atomic_compare_exchange_strong(&lockfile->renewed_at, &last, now))
        return;
    struct ucm_path path;
    ucm_lockfile_path(lockfile->directory, lockfile->spec->name, &path);
    UCM_SYS(utimensat, AT_FDCWD, path.text, NULL, 0);
}

void ucm_lockfile_release(const struct ucm_lockfile *lockfile)
{
    if (!lockfile->directory)
        return;
    struct ucm_path path;
    ucm_lockfile_path(lockfile->directory, lockfile->spec->name, &path);
    UCM_SYS(unlink, path.text);
}
