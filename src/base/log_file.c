#include "base/log_file.h"

#include "base/sys.h"
#include "base/util.h"

#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#define MAX_SETTING 10000

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char root[PATH_MAX / 2];
static unsigned long max_files, max_bytes;
static int fd = -1;
static size_t written;
static bool has_failed;

static unsigned long number_in(const char *variable, unsigned long fallback)
{
    const char *text = getenv(variable);
    unsigned long number = text ? strtoul(text, NULL, 10) : 0;
    return number >= 1 && number <= MAX_SETTING ? number : fallback;
}

/* The child has a folder of its own, and a thread that held the lock is not there to drop it. */
static void reset_in_child(void)
{
    pthread_mutex_init(&lock, NULL);
    if (fd >= 0)
        ucm_close(fd);
    fd = -1;
}

static void read_variables(void)
{
    const char *path = getenv("UCM_LOG_PATH"), *to_file = getenv("UCM_LOG_TO_FILE");
    if (!path || (to_file && strcmp(to_file, "0") == 0))
        return;
    snprintf(root, sizeof root, "%s", path);
    max_files = number_in("UCM_LOG_MAX_FILES", 10);
    max_bytes = number_in("UCM_LOG_MAX_SIZE", 5) * UCM_MIB;
    pthread_atfork(NULL, NULL, reset_in_child);
}

static void path_of(unsigned long age, char path[PATH_MAX])
{
    if (age == 0)
        snprintf(path, PATH_MAX, "%s/%d/ucm.log", root, (int)getpid());
    else
        snprintf(path, PATH_MAX, "%s/%d/ucm.%lu.log", root, (int)getpid(), age);
}

/* Also at start, since a container's processes have the same numbers each time. The new file comes
 * first, or each try that fails would push out an older one. */
static int rotate(void)
{
    char next[PATH_MAX], newer[PATH_MAX], older[PATH_MAX];
    snprintf(next, sizeof next, "%s/%d", root, (int)getpid());
    int rc = ucm_make_directories(next, 0755);
    if (rc < 0)
        return rc;
    if (fd >= 0)
        ucm_close(fd);
    snprintf(next, sizeof next, "%s/%d/ucm.next.log", root, (int)getpid());
    fd = UCM_SYS(open, next, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0644);
    if (fd < 0)
        return fd;
    written = 0;
    for (unsigned long age = max_files - 1; age > 0; age--) {
        path_of(age - 1, newer);
        path_of(age, older);
        UCM_SYS(rename, newer, older);
    }
    path_of(0, newer);
    return UCM_SYS(rename, next, newer);
}

int ucm_log_file_append(const char *line, size_t bytes)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_variables);
    if (!*root)
        return 0;
    pthread_mutex_lock(&lock);
    int rc = fd < 0 || written + bytes > max_bytes ? rotate() : 0;
    if (rc == 0)
        rc = UCM_SYS(write, fd, line, bytes);
    written += rc > 0 ? (size_t)rc : 0;
    bool is_first = rc < 0 && !has_failed;
    has_failed |= rc < 0;
    pthread_mutex_unlock(&lock);
    return is_first ? rc : 0;
}
