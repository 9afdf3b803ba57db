/* One host's mount of a directory that stands for a server's export:
 *
 *     caching_mount nfs|fuse|3fs EXPORT MOUNT_POINT SWITCHES
 *
 * Locks stay within the mount, a file that has been removed is lost even while it is open, and
 * nothing that is cached ever expires.
 *
 * nfs   The rules of Linux's NFS client. A directory's names, found or missing, are kept until it
 * is opened, its attributes are fetched, or this mount changes it. A stale file's name is dropped.
 *       A file's attributes are kept until they are fetched or it is opened.
 * fuse  The kernel itself keeps names, misses, attributes and pages, as it does for bindfs.
 * 3fs   As fuse, with the ways of 3FS's daemon. What is lost gives ENOENT, not ESTALE, but can
 * still be opened for reading, and is then empty. Such reads pass the kernel's pages by, as
 * USRBIO's do. A directory's ctime stays at that of its making, which is taken to be a day ago.
 *
 * Files in the directory SWITCHES, while they exist:
 *
 * renames_are_sent_twice   A rename works, and then reports ENOENT.
 * renames_are_put_off      A rename reports success, and does nothing.
 * files_are_an_hour_old    Regular files' ctime and mtime are an hour earlier.
 * ctimes_are_an_hour_old   Only their ctime is.
 * directories_keep_times   Setting a directory's times fails with EIO.
 */
#define FUSE_USE_VERSION 34
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fuse3/fuse_lowlevel.h>
#include <limits.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#define FOR_EVER 86400.0
#define CHAINS 4096

struct name {
    struct name *next;
    struct node *node; /* NULL: missing */
    char text[NAME_MAX + 1];
};

struct node {
    struct node *next;
    int fd;
    char path[32];
    struct stat cached;
    uint64_t uses; /* by the kernel, and by names */
    bool is_stale;
    struct name *names;
};

static struct node *root, *chains[CHAINS];
static bool is_nfs, is_3fs;
static int switches, lost;

static bool is_switched_on(const char *name)
{
    return faccessat(switches, name, F_OK, 0) == 0;
}

static struct node *node_of(fuse_ino_t number)
{
    return number == FUSE_ROOT_ID ? root : (struct node *)number;
}

static int fetch(struct node *node)
{
    struct stat file;
    node->is_stale = fstat(node->fd, &file) < 0 || file.st_nlink == 0;
    if (node->is_stale)
        return lost;
    bool is_old = S_ISREG(file.st_mode) && is_switched_on("files_are_an_hour_old");
    if (is_old)
        file.st_mtim.tv_sec -= 3600;
    if (is_old || (S_ISREG(file.st_mode) && is_switched_on("ctimes_are_an_hour_old")))
        file.st_ctim.tv_sec -= 3600;
    if (is_3fs && S_ISDIR(file.st_mode))
        file.st_ctim.tv_sec -= 86400;
    node->cached = file;
    return 0;
}

/* Takes the descriptor, which keeps the inode's number from being used again. */
static struct node *adopt(int fd)
{
    struct stat file;
    if (fd < 0 || fstat(fd, &file) < 0)
        return NULL;
    struct node **chain = &chains[file.st_ino % CHAINS], *node = *chain;
    while (node && node->cached.st_ino != file.st_ino)
        node = node->next;
    if (node) {
        close(fd);
    } else {
        if (!(node = malloc(sizeof *node)))
            abort();
        *node = (struct node){.next = *chain, .fd = fd, .cached = file};
        snprintf(node->path, sizeof node->path, "/proc/self/fd/%d", fd);
        *chain = node;
    }
    fetch(node);
    return node;
}

/* A directory that still has names is left, since the mount is short-lived. */
static void release(struct node *node, uint64_t uses)
{
    if (!node || (node->uses -= uses) > 0 || node->names || node == root)
        return;
    struct node **link = &chains[node->cached.st_ino % CHAINS];
    while (*link != node)
        link = &(*link)->next;
    *link = node->next;
    close(node->fd);
    free(node);
}

static int revalidate(struct node *node)
{
    while (node->names) {
        struct name *name = node->names;
        node->names = name->next;
        release(name->node, 1);
        free(name);
    }
    return fetch(node);
}

static int find(struct node *parent, const char *text, struct node **found)
{
    struct name *name = parent->names;
    while (name && strcmp(name->text, text) != 0)
        name = name->next;
    if (name && !(name->node && name->node->is_stale)) {
        *found = name->node;
        return 0;
    }
    *found = adopt(openat(parent->fd, text, O_PATH | O_NOFOLLOW));
    if (!*found && errno != ENOENT)
        return errno;
    if (is_nfs) {
        if (!(name = malloc(sizeof *name)))
            abort();
        *name = (struct name){.next = parent->names, .node = *found};
        snprintf(name->text, sizeof name->text, "%s", text);
        parent->names = name;
        if (*found)
            (*found)->uses++;
    }
    return 0;
}

static struct fuse_entry_param entry_for(struct node *node)
{
    struct fuse_entry_param entry = {.attr_timeout = FOR_EVER,
                                     .entry_timeout = is_nfs ? 0 : FOR_EVER};
    if (node) {
        node->uses++;
        entry.ino = (fuse_ino_t)node;
        entry.attr = node->cached;
    }
    return entry;
}

static void on_lookup(fuse_req_t request, fuse_ino_t parent, const char *name)
{
    struct node *node = NULL;
    int error = find(node_of(parent), name, &node);
    struct fuse_entry_param entry = entry_for(node);
    error ? fuse_reply_err(request, error) : fuse_reply_entry(request, &entry);
}

static void on_forget(fuse_req_t request, fuse_ino_t number, uint64_t uses)
{
    release(node_of(number), uses);
    fuse_reply_none(request);
}

static void on_getattr(fuse_req_t request, fuse_ino_t number, struct fuse_file_info *file)
{
    (void)file;
    struct node *node = node_of(number);
    int error = revalidate(node);
    error ? fuse_reply_err(request, error) : fuse_reply_attr(request, &node->cached, FOR_EVER);
}

static void on_setattr(fuse_req_t request, fuse_ino_t number, struct stat *wanted, int which,
                       struct fuse_file_info *file)
{
    struct node *node = node_of(number);
    struct timespec times[] = {{.tv_nsec = UTIME_OMIT}, wanted->st_mtim};
    if (which & FUSE_SET_ATTR_MTIME_NOW)
        times[1].tv_nsec = UTIME_NOW;
    if (S_ISDIR(node->cached.st_mode) && is_switched_on("directories_keep_times"))
        fuse_reply_err(request, EIO);
    else if (((which & FUSE_SET_ATTR_MODE) && chmod(node->path, wanted->st_mode) < 0) ||
             ((which & FUSE_SET_ATTR_SIZE) && truncate(node->path, wanted->st_size) < 0) ||
             ((which & FUSE_SET_ATTR_MTIME) && utimensat(AT_FDCWD, node->path, times, 0) < 0))
        fuse_reply_err(request, errno);
    else
        on_getattr(request, number, file);
}

/* The error of a call that changed a directory, or tried to. */
static int changed(fuse_ino_t directory, int result)
{
    int error = result < 0 ? errno : 0, stale = revalidate(node_of(directory));
    return error && stale ? stale : error;
}

static void on_mkdir(fuse_req_t request, fuse_ino_t parent, const char *name, mode_t mode)
{
    int error = changed(parent, mkdirat(node_of(parent)->fd, name, mode));
    struct node *node = error ? NULL : adopt(openat(node_of(parent)->fd, name, O_PATH));
    struct fuse_entry_param entry = entry_for(node);
    node ? fuse_reply_entry(request, &entry) : fuse_reply_err(request, error ? error : lost);
}

static void on_unlink(fuse_req_t request, fuse_ino_t parent, const char *name)
{
    fuse_reply_err(request, changed(parent, unlinkat(node_of(parent)->fd, name, 0)));
}

static void on_rmdir(fuse_req_t request, fuse_ino_t parent, const char *name)
{
    fuse_reply_err(request, changed(parent, unlinkat(node_of(parent)->fd, name, AT_REMOVEDIR)));
}

static void on_rename(fuse_req_t request, fuse_ino_t from, const char *name, fuse_ino_t to,
                      const char *new_name, unsigned flags)
{
    int error = 0;
    if (!is_switched_on("renames_are_put_off"))
        error = changed(from, renameat2(node_of(from)->fd, name, node_of(to)->fd, new_name, flags));
    revalidate(node_of(to));
    fuse_reply_err(request, !error && is_switched_on("renames_are_sent_twice") ? ENOENT : error);
}

static bool is_3fs_reader(const struct fuse_file_info *file)
{
    return is_3fs && (file->flags & O_ACCMODE) == O_RDONLY;
}

static void set_up(struct fuse_file_info *file, int fd)
{
    file->fh = (uint64_t)fd;
    file->direct_io = is_nfs || is_3fs_reader(file);
    file->keep_cache = !is_nfs;
}

static void on_create(fuse_req_t request, fuse_ino_t parent, const char *name, mode_t mode,
                      struct fuse_file_info *file)
{
    int fd = openat(node_of(parent)->fd, name, (file->flags & O_EXCL) | O_CREAT | O_RDWR, mode);
    int error = changed(parent, fd);
    struct fuse_entry_param entry = entry_for(error ? NULL : adopt(dup(fd)));
    set_up(file, fd);
    error ? fuse_reply_err(request, error) : fuse_reply_create(request, &entry, file);
}

static void on_open(fuse_req_t request, fuse_ino_t number, struct fuse_file_info *file)
{
    struct node *node = node_of(number);
    int error = is_3fs_reader(file) ? 0 : revalidate(node);
    int fd = error ? -1 : open(node->path, file->flags & O_ACCMODE);
    set_up(file, fd);
    fd < 0 ? fuse_reply_err(request, error ? error : errno) : fuse_reply_open(request, file);
}

static void on_release(fuse_req_t request, fuse_ino_t number, struct fuse_file_info *file)
{
    (void)number;
    close((int)file->fh);
    fuse_reply_err(request, 0);
}

static void on_read(fuse_req_t request, fuse_ino_t number, size_t bytes, off_t offset,
                    struct fuse_file_info *file)
{
    struct fuse_bufvec data = FUSE_BUFVEC_INIT(bytes);
    data.buf[0].flags = FUSE_BUF_IS_FD | FUSE_BUF_FD_SEEK;
    data.buf[0].fd = (int)file->fh;
    data.buf[0].pos = offset;
    if (fetch(node_of(number)) == 0)
        fuse_reply_data(request, &data, 0);
    else
        is_3fs ? fuse_reply_buf(request, NULL, 0) : fuse_reply_err(request, lost);
}

static void on_write(fuse_req_t request, fuse_ino_t number, const char *data, size_t bytes,
                     off_t offset, struct fuse_file_info *file)
{
    ssize_t written = pwrite((int)file->fh, data, bytes, offset);
    int error = written < 0 ? errno : fetch(node_of(number));
    error ? fuse_reply_err(request, error) : fuse_reply_write(request, (size_t)written);
}

static void on_opendir(fuse_req_t request, fuse_ino_t number, struct fuse_file_info *file)
{
    int error = revalidate(node_of(number));
    DIR *listing = error ? NULL : opendir(node_of(number)->path);
    file->fh = (uint64_t)listing;
    listing ? fuse_reply_open(request, file) : fuse_reply_err(request, error ? error : errno);
}

static void on_readdir(fuse_req_t request, fuse_ino_t number, size_t room, off_t offset,
                       struct fuse_file_info *file)
{
    (void)number;
    char reply[4096];
    size_t used = 0;
    room = room < sizeof reply ? room : sizeof reply;
    seekdir((DIR *)file->fh, offset);
    for (const struct dirent *entry; (entry = readdir((DIR *)file->fh));) {
        struct stat kind = {.st_ino = entry->d_ino, .st_mode = (mode_t)DTTOIF(entry->d_type)};
        size_t bytes = fuse_add_direntry(request, reply + used, room - used, entry->d_name, &kind,
                                         entry->d_off);
        if (bytes > room - used)
            break;
        used += bytes;
    }
    fuse_reply_buf(request, reply, used);
}

static void on_releasedir(fuse_req_t request, fuse_ino_t number, struct fuse_file_info *file)
{
    (void)number;
    closedir((DIR *)file->fh);
    fuse_reply_err(request, 0);
}

static void on_statfs(fuse_req_t request, fuse_ino_t number)
{
    (void)number;
    struct statvfs space;
    fstatvfs(root->fd, &space) ? fuse_reply_err(request, errno)
                               : fuse_reply_statfs(request, &space);
}

static void on_init(void *state, struct fuse_conn_info *connection)
{
    (void)state;
    connection->want &= ~(unsigned)FUSE_CAP_AUTO_INVAL_DATA;
}

/* Not by libfuse, which will not mount over a dead mount. To take that away first would show the
 * bare directory for a moment, which a server's restart does not. */
static int mount_at(const char *point)
{
    char options[96];
    int fd = open("/dev/fuse", O_RDWR);
    snprintf(options, sizeof options, "fd=%d,rootmode=40000,user_id=%u,group_id=%u", fd, getuid(),
             getgid());
    return fd < 0 || mount("export", point, "fuse", MS_NOSUID | MS_NODEV, options) < 0 ? -1 : fd;
}

int main(int count, char **arguments)
{
    static const struct fuse_lowlevel_ops ops = {.init = on_init,
                                                 .lookup = on_lookup,
                                                 .forget = on_forget,
                                                 .getattr = on_getattr,
                                                 .setattr = on_setattr,
                                                 .mkdir = on_mkdir,
                                                 .unlink = on_unlink,
                                                 .rmdir = on_rmdir,
                                                 .rename = on_rename,
                                                 .create = on_create,
                                                 .open = on_open,
                                                 .release = on_release,
                                                 .read = on_read,
                                                 .write = on_write,
                                                 .opendir = on_opendir,
                                                 .readdir = on_readdir,
                                                 .releasedir = on_releasedir,
                                                 .statfs = on_statfs};
    if (count != 5)
        return 2;
    prctl(PR_SET_PDEATHSIG, SIGKILL); /* or a caller could wait for ever on one that is stopped */
    struct rlimit files;
    getrlimit(RLIMIT_NOFILE, &files);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
    umask(0);
    is_nfs = strcmp(arguments[1], "nfs") == 0;
    is_3fs = strcmp(arguments[1], "3fs") == 0;
    lost = is_3fs ? ENOENT : ESTALE;
    switches = open(arguments[4], O_PATH);
    root = adopt(open(arguments[2], O_PATH));
    int device = root ? mount_at(arguments[3]) : -1;
    if (device < 0) {
        perror("cannot mount: this user must be able to open /dev/fuse");
        return 1;
    }
    char name[32];
    snprintf(name, sizeof name, "/dev/fd/%d", device);
    struct fuse_args none = FUSE_ARGS_INIT(1, arguments);
    struct fuse_session *session = fuse_session_new(&none, &ops, sizeof ops, NULL);
    if (!session || fuse_session_mount(session, name) != 0)
        return 1;
    puts("mounted");
    fclose(stdout);
    return fuse_session_loop(session) != 0;
}
