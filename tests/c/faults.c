#include "faults.h"

#include "base/log.h"

#include <dirent.h>
#include <fcntl.h>
#include <ftw.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

_Atomic unsigned hanging, faults_injected;
static _Atomic(const char *) victims;
static _Atomic int victims_errno;
static _Atomic int64_t victims_delay;

static bool is_victim(const char *call)
{
    const char *list = victims;
    size_t length = strlen(call);
    for (const char *at = list; at && (at = strstr(at, call)); at++)
        if ((at == list || at[-1] == ' ') && (at[length] == ' ' || at[length] == '\0'))
            return true;
    return false;
}

static int inject_into_call(const char *call)
{
    int code = victims_errno;
    int64_t delay = victims_delay;
    if (!is_victim(call))
        return 0;
    faults_injected++;
    if (delay > 0)
        ucm_sleep(delay);
    if (code != HANG || delay > 0)
        return code;
    hanging++;
    while (is_victim(call))
        ucm_sleep(UCM_MILLISECOND);
    hanging--;
    return 0;
}

void inject_slow_fault(const char *calls, int code, int64_t delay_ns)
{
    faults_injected = 0;
    victims_errno = code;
    victims_delay = delay_ns;
    victims = calls;
    ucm_sys_hook = inject_into_call;
}

void inject_fault(const char *calls, int code)
{
    inject_slow_fault(calls, code, 0);
}

void clear_faults(void)
{
    victims = NULL;
}

static pthread_mutex_t warnings_lock = PTHREAD_MUTEX_INITIALIZER;
static char warnings[16][512];
static size_t warning_count;
static int64_t watched_since;

static ssize_t note_line(void *cookie, const char *line, size_t length)
{
    (void)cookie;
    pthread_mutex_lock(&warnings_lock);
    if (memmem(line, length, "[UC][W]", 7) && warning_count < UCM_COUNT(warnings))
        snprintf(warnings[warning_count++], sizeof *warnings, "%.*s", (int)length, line);
    pthread_mutex_unlock(&warnings_lock);
    return write(STDERR_FILENO, line, length);
}

/* The stream is replaced, not the descriptor, so that a sanitizer's report is never swallowed. */
__attribute__((constructor)) static void overhear_stderr(void)
{
    static char buffer[4096];
    stderr = fopencookie(NULL, "w", (cookie_io_functions_t){.write = note_line});
    setvbuf(stderr, buffer, _IOLBF, sizeof buffer);
}

void watch_warnings(void)
{
    pthread_mutex_lock(&warnings_lock);
    warning_count = 0;
    pthread_mutex_unlock(&warnings_lock);
    watched_since = ucm_now();
    ucm_log_reset_limits();
}

static size_t count_warnings(const char *words)
{
    size_t count = 0;
    pthread_mutex_lock(&warnings_lock);
    for (size_t i = 0; i < warning_count; i++)
        count += strstr(warnings[i], words) != NULL;
    pthread_mutex_unlock(&warnings_lock);
    return count;
}

void assert_warned_once(const char *words)
{
    size_t all = count_warnings(""),
           periods = (size_t)((ucm_now() - watched_since) / UCM_SECOND) / 10;
    assert_in_range(all, 1, 1 + periods);
    if (count_warnings(words) < all)
        fail_msg("a warning lacks the words '%s'", words);
}

void assert_no_warning(void)
{
    assert_int_equal(count_warnings(""), 0);
}

static int ready[2];

void report_ready(void)
{
    if (write(ready[1], "", 1) != 1)
        _exit(1);
}

pid_t spawn(void (*body)(void))
{
    assert_int_equal(pipe(ready), 0);
    pid_t child = fork();
    assert_true(child >= 0);
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        signal(SIGPIPE, SIG_IGN);
        setenv("CMOCKA_TEST_ABORT", "1", 1); /* or it would go on with the parent's tests */
        body();
        if (write(ready[1], "", 1) != 1 && errno != EPIPE)
            _exit(1);
        for (;;)
            pause();
    }
    close(ready[1]);
    char byte;
    assert_int_equal(read(ready[0], &byte, 1), 1);
    close(ready[0]);
    return child;
}

void kill_child(pid_t child)
{
    int status = 0;
    kill(child, SIGKILL);
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_true(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
}

const char *const few_threads[] = {"cache_buffer_capacity_gb",
                                   "1MiB",
                                   "posix_data_trans_concurrency",
                                   "1",
                                   "cache_stream_number",
                                   "1",
                                   NULL};

void flip(const char *path, off_t offset)
{
    int fd = open(path, O_RDWR);
    uint8_t byte = 0;
    assert_int_equal(pread(fd, &byte, 1, offset), 1);
    byte ^= 0x10;
    assert_int_equal(pwrite(fd, &byte, 1, offset), 1);
    close(fd);
}

static int remove_entry(const char *path, const struct stat *file, int type, struct FTW *walk)
{
    (void)file, (void)type, (void)walk;
    remove(path);
    return 0;
}

void remove_tree(const char *path)
{
    nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}

size_t count_entries(const char *directory)
{
    DIR *entries = opendir(directory);
    size_t count = 0;
    for (const struct dirent *entry; entries && (entry = readdir(entries));)
        count += entry->d_name[0] != '.';
    if (entries)
        closedir(entries);
    return count;
}

struct engine *saved_engine(unsigned chain, size_t blocks, uint32_t record_blocks)
{
    struct engine *engine = make_engine(chain, blocks, record_blocks);
    ucm_store *store = must_open("Posix", NULL);
    save_all(store, engine);
    ucm_store_close(store);
    return engine;
}
