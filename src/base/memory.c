#include "base/sys.h"
#include "base/util.h"
#include "python_abi.h"

#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>

struct hierarchy {
    const char *mount;
    const char *controller; /* as /proc/self/cgroup lists it; version 2 lists none */
    struct {
        const char *file, *label;
    } limits[2];
    const char *anonymous, *shared; /* in memory.stat: the page cache, unlike these, makes way */
};

static const struct hierarchy hierarchies[] = {
    {"/sys/fs/cgroup", "", {{"memory.max", ""}, {"memory.high", ""}}, "anon ", "shmem "},
    {"/sys/fs/cgroup/memory",
     "memory",
     {{"memory.limit_in_bytes", ""}, {"memory.stat", "hierarchical_memory_limit "}},
     "total_rss ",
     "total_shmem "},
};

/* The number after `label` at the start of a line, or `absent`. */
static uint64_t read_number(const char *directory, const char *name, const char *label,
                            uint64_t absent)
{
    char path[PATH_MAX + NAME_MAX], line[256];
    snprintf(path, sizeof path, "%s/%s", directory, name);
    FILE *file = UCM_SYS_POINTER(fopen, path, "re");
    if (!file)
        return absent;
    uint64_t number = absent;
    while (fgets(line, sizeof line, file)) {
        if (strncmp(line, label, strlen(label)) != 0)
            continue;
        char *start = line + strlen(label), *end;
        uint64_t value = strtoull(start, &end, 10);
        if (end != start)
            number = value;
        break;
    }
    fclose(file);
    return number;
}

/* The path in a line such as "4:cpu,memory:/slurm/job_7", if that lists the controller. */
static const char *path_in(char *line, const char *controller)
{
    strsep(&line, ":");
    char *listed = strsep(&line, ":");
    for (const char *name; line && (name = strsep(&listed, ","));)
        if (strcmp(name, controller) == 0)
            return strsep(&line, "\n");
    return NULL;
}

/* A container may have only its own part of the tree mounted, while its path is the whole tree's.
 * So this takes the longest end of the path that exists. */
static void find_own_group(const struct hierarchy *hierarchy, char directory[PATH_MAX])
{
    char line[PATH_MAX - 64];
    const char *path = NULL;
    FILE *file = UCM_SYS_POINTER(fopen, "/proc/self/cgroup", "re");
    while (file && !path && fgets(line, sizeof line, file))
        path = path_in(line, hierarchy->controller);
    if (file)
        fclose(file);
    for (; path && *path; path = strchr(path + 1, '/')) {
        struct stat found;
        snprintf(directory, PATH_MAX, "%s%s", hierarchy->mount, path);
        if (UCM_SYS(fstatat, AT_FDCWD, directory, &found, 0) == 0)
            return;
    }
    snprintf(directory, PATH_MAX, "%s", hierarchy->mount);
}

static uint64_t room_in(const struct hierarchy *hierarchy, const char *group)
{
    uint64_t limit = UINT64_MAX;
    for (size_t i = 0; i < UCM_COUNT(hierarchy->limits); i++)
        limit = ucm_min(limit, read_number(group, hierarchy->limits[i].file,
                                           hierarchy->limits[i].label, UINT64_MAX));
    if (limit == UINT64_MAX)
        return limit;
    uint64_t taken = read_number(group, "memory.stat", hierarchy->anonymous, 0) +
                     read_number(group, "memory.stat", hierarchy->shared, 0);
    return limit - ucm_min(limit, taken);
}

uint64_t ucm_private_available_memory(void)
{
    uint64_t room =
        read_number("/proc", "meminfo", "MemAvailable:", UINT64_MAX / UCM_KIB) * UCM_KIB;
    for (size_t i = 0; i < UCM_COUNT(hierarchies); i++) {
        char group[PATH_MAX];
        find_own_group(&hierarchies[i], group);
        for (; strlen(group) >= strlen(hierarchies[i].mount); *strrchr(group, '/') = '\0')
            room = ucm_min(room, room_in(&hierarchies[i], group));
    }
    return room;
}
