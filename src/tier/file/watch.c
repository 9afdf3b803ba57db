#include "tier/file/watch.h"

#include "base/log.h"
#include "base/sys.h"
#include "base/util.h"

#include <fcntl.h>
#include <sys/inotify.h>
#include <unistd.h>

#define BUCKET_EVENTS (IN_MOVED_TO | IN_MOVED_FROM | IN_DELETE)
#define ROOT_EVENTS (BUCKET_EVENTS | IN_CREATE | IN_ATTRIB | IN_MOVE_SELF)

void ucm_watch_init(struct ucm_watch *watch, const struct ucm_directory *directory)
{
    *watch = (struct ucm_watch){.directory = directory, .events = -1};
}

void ucm_watch_close(struct ucm_watch *watch)
{
    if (watch->events >= 0)
        ucm_close(watch->events);
}

static int explain(struct ucm_watch *watch, int rc)
{
    if ((rc == -EMFILE || rc == -ENOSPC) && !atomic_exchange(&watch->has_logged, true))
        UCM_INFO("cannot watch all of %s, so lookups there are slower: raise fs.inotify.%s",
                 watch->directory->roots[0],
                 rc == -EMFILE ? "max_user_instances" : "max_user_watches");
    return rc;
}

static int add(struct ucm_watch *watch, const char *path, uint32_t events)
{
    events |= IN_ONLYDIR | IN_DONT_FOLLOW | IN_MASK_ADD;
    return explain(watch, UCM_SYS(inotify_add_watch, watch->events, path, events));
}

int ucm_watch_start(struct ucm_watch *watch)
{
    if (watch->events < 0)
        watch->events = UCM_SYS(inotify_init1, IN_NONBLOCK | IN_CLOEXEC);
    if (watch->events < 0)
        return explain(watch, watch->events);
    uint32_t events = ROOT_EVENTS | (watch->directory->is_shared ? IN_OPEN : 0);
    for (size_t i = 0; i < watch->directory->root_count; i++) {
        const char *root = watch->directory->roots[i];
        if ((watch->roots[i] = add(watch, root, events)) < 0)
            return watch->roots[i];
        struct ucm_path parent; /* which is the directory that people know of */
        snprintf(parent.text, sizeof parent.text, "%s/..", root);
        watch->parents[i] = add(watch, parent.text, IN_MOVE_SELF);
    }
    return 0;
}

void ucm_watch_stop(struct ucm_watch *watch)
{
    for (size_t i = 0; i < watch->directory->root_count; i++) {
        ucm_watch_drop(watch, watch->roots[i]);
        ucm_watch_drop(watch, watch->parents[i]);
    }
}

int ucm_watch_bucket(struct ucm_watch *watch, unsigned bucket)
{
    struct ucm_path path;
    ucm_bucket_path(watch->directory, bucket, &path);
    return add(watch, path.text, BUCKET_EVENTS);
}

void ucm_watch_drop(const struct ucm_watch *watch, int number)
{
    if (number > 0)
        inotify_rm_watch(watch->events, number);
}

/* By opening the bucket, or else its root, which even a reader may do. */
void ucm_watch_invalidate(const struct ucm_directory *directory, unsigned bucket)
{
    struct ucm_path path;
    ucm_bucket_path(directory, bucket, &path);
    int flags = O_RDONLY | O_DIRECTORY | O_CLOEXEC, fd = UCM_SYS(open, path.text, flags);
    if (fd < 0)
        fd = UCM_SYS(open, directory->roots[bucket % directory->root_count], flags);
    if (fd >= 0)
        ucm_close(fd);
}

static bool is_among(const struct ucm_watch *watch, const int *numbers, int number)
{
    for (size_t i = 0; i < watch->directory->root_count; i++)
        if (numbers[i] == number)
            return true;
    return false;
}

static bool ends_the_watch(const struct ucm_watch *watch, const struct inotify_event *event)
{
    return (event->mask & IN_Q_OVERFLOW) ||
           (event->len == 0 && (is_among(watch, watch->roots, event->wd) ||
                                is_among(watch, watch->parents, event->wd)));
}

/* False for an event that says nothing of records. */
static bool translate(const struct ucm_watch *watch, const struct inotify_event *event,
                      struct ucm_change *change)
{
    if (event->len == 0)
        return false;
    if (is_among(watch, watch->roots, event->wd)) {
        int bucket = ucm_parse_bucket_name(event->name);
        *change = (struct ucm_change){.kind = UCM_CHANGE_BUCKET, .bucket = (unsigned)bucket};
        return bucket >= 0;
    }
    struct ucm_file_name file = ucm_parse_file_name(event->name);
    *change = (struct ucm_change){event->mask & IN_MOVED_TO ? UCM_CHANGE_ARRIVAL : UCM_CHANGE_LOSS,
                                  ucm_bucket_of(&file.key), file.key, event->wd};
    return file.kind == UCM_FILE_RECORD;
}

bool ucm_watch_read(const struct ucm_watch *watch,
                    void (*take)(void *state, const struct ucm_change *change), void *state)
{
    _Alignas(struct inotify_event) char events[4096] = {0};
    for (;;) {
        int bytes = UCM_SYS(read, watch->events, events, sizeof events);
        if (bytes <= 0)
            return bytes == -EAGAIN;
        for (const char *at = events; at < events + bytes;) {
            const struct inotify_event *event = (const struct inotify_event *)at;
            struct ucm_change change;
            if (ends_the_watch(watch, event))
                return false;
            if (translate(watch, event, &change))
                take(state, &change);
            at += sizeof *event + event->len;
        }
    }
}
