#include "tier/cache/headroom.h"

#include "base/clock.h"
#include "base/sys.h"
#include "base/util.h"
#include "python_abi.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#define ENGINES_DIRECTORY "/dev/shm"
/* vLLM's multiprocess executor does not start unless its largest queue would fit. */
#define LARGEST_QUEUE (241 * UCM_MIB)
#define USUAL_HEADROOM (512 * UCM_MIB) /* all the queues of one worker, and NCCL's buffers */
#define LARGEST_HEADROOM (4 * UCM_GIB)
#define LOCK_TIMEOUT (2 * UCM_SECOND)

enum mount_sharing { OTHER_MOUNT, SAME_MOUNT, SAME_DIRECTORY };

static enum mount_sharing mount_sharing_of(const char *path)
{
    struct stat ours = {0}, engines = {0};
    if (UCM_SYS(fstatat, AT_FDCWD, path, &ours, 0) < 0 ||
        UCM_SYS(fstatat, AT_FDCWD, ENGINES_DIRECTORY, &engines, 0) < 0 ||
        ours.st_dev != engines.st_dev)
        return OTHER_MOUNT;
    return ours.st_ino == engines.st_ino ? SAME_DIRECTORY : SAME_MOUNT;
}

static uint64_t headroom_in(uint64_t size)
{
    if (size < LARGEST_QUEUE) /* only an engine without those queues can run here */
        return size / 4;
    uint64_t usual = ucm_max(USUAL_HEADROOM, ucm_min(size / 10, LARGEST_HEADROOM));
    return ucm_max(ucm_min(usual, size / 4 * 3), LARGEST_QUEUE + 8 * UCM_MIB);
}

/* Bytes that files have been sized for, and that tmpfs gives them only at their first touch. */
struct untouched {
    uint64_t largest_file, of_pools, of_others;
    bool counts_others;
};

static int count_untouched(int directory, const char *name, void *state)
{
    struct untouched *untouched = state;
    bool is_pool = ucm_is_pool_name(name);
    struct stat file = {0};
    if ((!is_pool && !untouched->counts_others) ||
        UCM_SYS(fstatat, directory, name, &file, AT_SYMLINK_NOFOLLOW) < 0 || !S_ISREG(file.st_mode))
        return 0;
    uint64_t size = (uint64_t)file.st_size, held = (uint64_t)file.st_blocks * 512;
    if (held < size && size <= untouched->largest_file)
        *(is_pool ? &untouched->of_pools : &untouched->of_others) += size - held;
    return 0;
}

struct ucm_available ucm_measure_available(const char *directory)
{
    struct ucm_space space;
    ucm_measure_space(directory, &space);
    enum mount_sharing sharing = mount_sharing_of(directory);
    struct untouched untouched = {.largest_file = space.size,
                                  .counts_others = sharing != OTHER_MOUNT};
    ucm_list_directory(directory, count_untouched, &untouched);
    if (sharing == SAME_MOUNT)
        ucm_list_directory(ENGINES_DIRECTORY, count_untouched, &untouched);
    /* Again, so that a pool that grows meanwhile counts twice rather than not at all. */
    ucm_measure_space(directory, &space);

    /* The queues of many workers, and those that killed engines left, may add up to more than
     * there is. They are never all touched. */
    uint64_t taken = untouched.of_pools, queues = ucm_min(untouched.of_others, LARGEST_HEADROOM);
    if (sharing != OTHER_MOUNT)
        taken += ucm_max(headroom_in(space.size), ucm_min(queues, space.size / 8 * 7));
    /* The pools may be charged to other cgroups, and then take nothing from this one. */
    uint64_t memory = ucm_private_available_memory();
    struct ucm_available available = {.memory =
                                          memory - ucm_min(untouched.of_pools, memory / 8 * 7),
                                      .space = space.free_bytes - ucm_min(space.free_bytes, taken)};
    available.max_budget = ucm_min(available.memory / 4 * 3, available.space / 10 * 9);
    return available;
}

int ucm_lock_pool_sizing(const char *directory)
{
    int lock = UCM_SYS(open, directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    int64_t deadline = ucm_now() + LOCK_TIMEOUT;
    while (lock >= 0 && UCM_SYS(flock, lock, LOCK_EX | LOCK_NB) == -EAGAIN && ucm_now() < deadline)
        ucm_sleep(UCM_MILLISECOND);
    return lock;
}

void ucm_unlock_pool_sizing(int lock)
{
    if (lock < 0)
        return;
    UCM_SYS(flock, lock, LOCK_UN); /* a child of fork() may have it open */
    ucm_close(lock);
}

static bool measure_if_shared(const char *path, struct ucm_space *space)
{
    return mount_sharing_of(path) != OTHER_MOUNT && ucm_measure_space(path, space) == 0;
}

bool ucm_headroom_is_reached(const char *path)
{
    struct ucm_space space;
    return measure_if_shared(path, &space) && space.free_bytes < headroom_in(space.size);
}

bool ucm_headroom_is_lost(const char *path)
{
    struct ucm_space space;
    return measure_if_shared(path, &space) && space.size >= LARGEST_QUEUE &&
           space.free_bytes < ucm_max(headroom_in(space.size) / 2, LARGEST_QUEUE);
}
