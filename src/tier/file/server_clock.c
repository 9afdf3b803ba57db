#include "tier/file/server_clock.h"

#include "base/clock.h"
#include "base/sys.h"
#include "tier/file/mount.h"

#include <fcntl.h>
#include <sys/stat.h>

#define READING_PERIOD (60 * UCM_SECOND)
#define TOLERANCE (2 * UCM_SECOND) /* some servers stamp whole seconds */

/* Not by ctime, which 3FS leaves as it was. */
static int stamp(const char *path, int64_t *now)
{
    struct stat file = {0};
    int rc = UCM_SYS(utimensat, AT_FDCWD, path, NULL, 0);
    if (rc == 0)
        rc = ucm_mount_refresh_quickly(path);
    if (rc == 0)
        rc = UCM_SYS(stat, path, &file);
    *now = ucm_nanoseconds(file.st_mtim);
    return rc;
}

int ucm_server_time(const struct ucm_directory *directory, int64_t *now)
{
    *now = ucm_wall_time();
    if (!directory->is_shared)
        return 0;
    struct ucm_path claims;
    ucm_lockfile_path(directory, "", &claims);
    /* The root comes second, since a change to it has every host look its buckets up again. */
    return stamp(claims.text, now) == 0 ? 0 : stamp(directory->roots[0], now);
}

static bool is_within(int64_t time, int64_t first, int64_t last, int64_t margin)
{
    return time >= first - margin && time <= last + margin;
}

int64_t ucm_server_clock_offset(struct ucm_server_clock *clock,
                                const struct ucm_directory *directory)
{
    if (!directory->is_shared)
        return 0;
    /* By the wall clock, so that a step in it brings a new reading at once. */
    int64_t before = ucm_wall_time(), read_at = atomic_load(&clock->read_at), server = 0;
    if (!is_within(before, read_at, read_at, READING_PERIOD) &&
        ucm_server_time(directory, &server) == 0) {
        int64_t after = ucm_wall_time(), offset = atomic_load(&clock->offset);
        /* An offset that followed every reading would shuffle the ranks within a chain. */
        if (!is_within(server - offset, before, after, TOLERANCE))
            atomic_compare_exchange_strong(&clock->offset, &offset, server - after);
        atomic_store(&clock->read_at, after);
    }
    return atomic_load(&clock->offset);
}
