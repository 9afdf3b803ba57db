/* Stands in for 3FS's client library, libhf3fs_api_shared.so, and notes each breach of its rules.
 * A mount is any directory on FUSE that holds `3fs-virt`.
 *
 * I/O is done as late as it may be, in any order, and sometimes only in part. Until then, the
 * memory of a read holds rubbish. The types are declared apart from UCM's, so that a mistake there
 * shows.
 */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/magic.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <time.h>
#include <unistd.h>

#pragma GCC diagnostic ignored "-Wmissing-prototypes" /* it is only ever opened at run time */

#define MOST_FILES 4096
#define MOST_ENTRIES 64
#define MOST_BUFFERS 256

struct memory {
    uint8_t *base; /* NULL: the place is free */
    bool has_name;
    unsigned daemon;
};

struct iov {
    uint8_t *base;
    struct memory *memory;
    char id[16], mount[256];
    size_t bytes, block_bytes;
    int numa;
};

struct request {
    uint8_t *at; /* NULL: the slot is free */
    size_t offset, bytes;
    int fd;
    bool is_submitted;
    const void *tag;
    const struct memory *memory;
};

struct ring {
    struct ring *next;
    unsigned daemon;
    int entries, in_flight;
    pthread_t user;
    struct request requests[MOST_ENTRIES];
};

struct ior {
    struct iov iov;
    struct ring *ring;
    char mount[256];
    bool reads;
    int batch, priority, batch_wait_ms;
    uint64_t flags;
};

struct cqe {
    int32_t index, reserved;
    int64_t result;
    const void *tag;
};

struct registration {
    bool is_taken, was_stranded;
    int copy, access;
    ino_t inode;
};

/* Mirrored in ds3fs.py. */
struct controls {
    _Atomic int32_t is_stalled, is_dead, daemon, io_error, creation_error;
    _Atomic int32_t files, buffers, most_buffers, named_buffers, rings, rings_made, most_in_flight;
    char breach[128];
} stand_in;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct registration files[MOST_FILES];
static struct memory memories[MOST_BUFFERS];
static struct ring *rings;
static unsigned seed;

/* With the lock. */
static bool holds(bool condition, const char *rule)
{
    if (!condition && !*stand_in.breach)
        snprintf(stand_in.breach, sizeof stand_in.breach, "%s", rule);
    return condition;
}

static int unlocked(int result)
{
    pthread_mutex_unlock(&lock);
    return result;
}

static bool is_mount(const char *path)
{
    char marker[PATH_MAX + 16];
    snprintf(marker, sizeof marker, "%s/3fs-virt", path);
    return access(marker, F_OK) == 0;
}

/* Whatever is made or destroyed is reported through the mount, which may hang. */
static void enter_through(const char *mount)
{
    struct statfs ignored;
    statfs(mount, &ignored);
    pthread_mutex_lock(&lock);
}

static int enter_to_create(const char *mount)
{
    bool is_known = is_mount(mount);
    enter_through(mount);
    return stand_in.is_dead ? -ENOTCONN : is_known ? -stand_in.creation_error : -ENOENT;
}

static bool overlaps_io(const uint8_t *at, size_t bytes)
{
    for (const struct ring *ring = rings; ring; ring = ring->next)
        for (const struct request *each = ring->requests; each < ring->requests + MOST_ENTRIES;
             each++)
            if (each->at && each->at < at + bytes && at < each->at + each->bytes)
                return true;
    return false;
}

static void use(struct ring *ring)
{
    holds(ring->in_flight == 0 || pthread_equal(ring->user, pthread_self()),
          "a ring serves one thread at a time");
    ring->user = pthread_self();
}

int hf3fs_extract_mount_point(char *mount, int size, const char *path)
{
    char place[PATH_MAX];
    bool exists = realpath(path, place) != NULL;
    pthread_mutex_lock(&lock);
    if (!unlocked(holds(exists, "the path of a mount point must exist")))
        return -1;
    for (char *slash; !is_mount(place); *slash = '\0')
        if (!(slash = strrchr(place, '/')))
            return -1;
    int bytes = (int)strlen(place) + 1;
    if (bytes <= size)
        memcpy(mount, place, (size_t)bytes);
    return bytes;
}

int hf3fs_iovcreate(struct iov *iov, const char *mount, size_t bytes, size_t block_bytes, int numa)
{
    int rc = enter_to_create(mount);
    struct memory *memory = memories;
    while (memory < memories + MOST_BUFFERS && memory->base)
        memory++;
    if (rc < 0 || !holds(memory < memories + MOST_BUFFERS, "buffers are bounded"))
        return unlocked(rc < 0 ? rc : -EIO);
    uint8_t *base = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    *memory = (struct memory){base, true, (unsigned)stand_in.daemon};
    *iov = (struct iov){base, memory, .bytes = bytes, .block_bytes = block_bytes, .numa = numa};
    snprintf(iov->mount, sizeof iov->mount, "%s", mount);
    stand_in.named_buffers++;
    if (++stand_in.buffers > stand_in.most_buffers)
        stand_in.most_buffers = stand_in.buffers;
    return unlocked(0);
}

void hf3fs_iovunlink(struct iov *iov)
{
    pthread_mutex_lock(&lock);
    stand_in.named_buffers -= iov->memory->has_name;
    iov->memory->has_name = false;
    unlocked(0);
}

void hf3fs_iovdestroy(struct iov *iov)
{
    hf3fs_iovunlink(iov);
    enter_through(iov->mount);
    holds(!overlaps_io(iov->base, iov->bytes), "a buffer outlives the rings that use it");
    munmap(iov->base, iov->bytes);
    iov->memory->base = NULL;
    iov->memory = NULL;
    stand_in.buffers--;
    unlocked(0);
}

int hf3fs_iorcreate4(struct ior *ior, const char *mount, int entries, bool reads, int batch,
                     int batch_wait_ms, int numa, uint64_t flags)
{
    int rc = enter_to_create(mount);
    bool is_valid = holds(entries > 0 && entries <= MOST_ENTRIES && batch_wait_ms >= 0 && flags < 4,
                          "a ring's arguments are in range");
    struct ring *ring = rc == 0 && is_valid ? malloc(sizeof *ring) : NULL;
    if (!ring)
        return unlocked(rc < 0 ? rc : -EINVAL);
    *ring = (struct ring){.next = rings, .daemon = (unsigned)stand_in.daemon, .entries = entries};
    rings = ring;
    *ior = (struct ior){.iov.numa = numa, .ring = ring, .reads = reads, .batch = batch};
    snprintf(ior->mount, sizeof ior->mount, "%s", mount);
    stand_in.rings++;
    stand_in.rings_made++;
    return unlocked(0);
}

void hf3fs_iordestroy(struct ior *ior)
{
    enter_through(ior->mount);
    struct ring **link = &rings;
    while (*link != ior->ring)
        link = &(*link)->next;
    *link = ior->ring->next;
    free(ior->ring);
    ior->ring = NULL;
    stand_in.rings--;
    unlocked(0);
}

static bool is_served(int fd)
{
    struct statfs system;
    return fstatfs(fd, &system) == 0 && system.f_type == FUSE_SUPER_MAGIC;
}

static bool is_free(int fd)
{
    if (fd >= MOST_FILES || !files[fd].is_taken)
        return true;
    holds(files[fd].was_stranded, "a file is deregistered before its number is used again");
    return false;
}

/* It keeps a duplicate, whose number must be free too. */
int hf3fs_reg_fd(int fd, uint64_t flags)
{
    (void)flags;
    struct stat file;
    int copy = fd < MOST_FILES && is_served(fd) && fstat(fd, &file) == 0 ? dup(fd) : -1;
    if (copy < 0)
        return EBADF;
    pthread_mutex_lock(&lock);
    if (!is_free(fd) || !is_free(copy)) {
        unlocked(0);
        close(copy);
        return EINVAL;
    }
    files[fd] =
        (struct registration){true, false, copy, fcntl(fd, F_GETFL) & O_ACCMODE, file.st_ino};
    stand_in.files++;
    return unlocked(-copy);
}

/* Like the real one, it does nothing unless the file's daemon answers. */
void hf3fs_dereg_fd(int fd)
{
    struct statx file = {0};
    statx(fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_INO, &file);
    bool answers = is_served(fd), is_open = fcntl(fd, F_GETFD) >= 0;
    pthread_mutex_lock(&lock);
    struct registration *known = &files[fd];
    int copy = -1;
    if (known->is_taken) {
        holds(is_open && (!answers || known->was_stranded || file.stx_ino == known->inode),
              "a file is deregistered before it is closed");
        stand_in.files -= !known->was_stranded;
        known->is_taken = known->was_stranded = !answers;
        copy = answers ? known->copy : -1;
    }
    unlocked(0);
    if (copy >= 0)
        close(copy);
}

static bool is_below(const char *mount, int fd)
{
    char link[32], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return readlink(link, path, sizeof path - 1) > 0 && strncmp(path, mount, strlen(mount)) == 0;
}

static int check_request(const struct ior *ior, const struct iov *iov, bool reads,
                         const struct request *request)
{
    const struct registration *file = &files[request->fd];
    size_t start = (size_t)(request->at - iov->base), block = iov->block_bytes;
    if (!holds(reads == ior->reads, "a ring has one direction") ||
        !holds(request->bytes > 0 && request->at >= iov->base &&
                   start + request->bytes <= iov->bytes,
               "a request lies inside its buffer") ||
        !holds(!block || start % block + request->bytes <= block, "a request lies in one block"))
        return -EINVAL;
    if (!holds(file->is_taken && !file->was_stranded, "a file is registered"))
        return -EBADF;
    if (!holds(file->access != (reads ? O_WRONLY : O_RDONLY), "a file is open for its use"))
        return -EACCES;
    holds(strcmp(ior->mount, iov->mount) == 0 && is_below(ior->mount, request->fd),
          "a ring, its buffer and its file are of one mount");
    holds(!overlaps_io(request->at, request->bytes), "memory with I/O in flight is left alone");
    return holds(ior->ring->in_flight < ior->ring->entries, "a ring is not overfilled") ? 0
                                                                                        : -EAGAIN;
}

int hf3fs_prep_io(const struct ior *ior, const struct iov *iov, bool reads, void *at, int fd,
                  size_t offset, uint64_t bytes, const void *tag)
{
    struct request request = {at, offset, bytes, fd, false, tag, iov->memory};
    struct ring *ring = ior->ring;
    pthread_mutex_lock(&lock);
    use(ring);
    int slot = check_request(ior, iov, reads, &request);
    if (slot < 0)
        return unlocked(slot);
    while (ring->requests[slot].at)
        slot++;
    request.fd = files[fd].copy;
    ring->requests[slot] = request;
    if (++ring->in_flight > stand_in.most_in_flight)
        stand_in.most_in_flight = ring->in_flight;
    if (reads)
        memset(at, 0xA5, bytes);
    return unlocked(slot);
}

int hf3fs_submit_ios(const struct ior *ior)
{
    pthread_mutex_lock(&lock);
    use(ior->ring);
    for (int slot = 0; slot < MOST_ENTRIES; slot++)
        ior->ring->requests[slot].is_submitted = true;
    return unlocked(0);
}

/* A daemon knows nothing that was made before it started. -1 if nothing can be done. */
static int choose_request(const struct ior *ior)
{
    const struct ring *ring = ior->ring;
    unsigned daemon = (unsigned)stand_in.daemon;
    if (stand_in.is_stalled || stand_in.is_dead || ring->daemon != daemon ||
        ring->in_flight < ior->batch)
        return -1;
    for (int tried = 0, first = rand_r(&seed) % ring->entries; tried < ring->entries; tried++) {
        const struct request *request = &ring->requests[(first + tried) % ring->entries];
        if (request->at && request->is_submitted && request->memory->daemon == daemon)
            return (int)(request - ring->requests);
    }
    return -1;
}

/* Lets go of the lock meanwhile. */
static struct cqe perform(const struct ior *ior, int slot)
{
    struct request *request = &ior->ring->requests[slot];
    size_t bytes = rand_r(&seed) % 4 ? request->bytes : 1 + (size_t)rand_r(&seed) % request->bytes;
    int64_t result = -stand_in.io_error;
    pthread_mutex_unlock(&lock);
    if (result == 0) {
        result = ior->reads ? pread(request->fd, request->at, bytes, (off_t)request->offset)
                            : pwrite(request->fd, request->at, bytes, (off_t)request->offset);
        result = result < 0 ? -errno : result;
    }
    pthread_mutex_lock(&lock);
    request->at = NULL;
    ior->ring->in_flight--;
    return (struct cqe){.index = slot, .result = result, .tag = request->tag};
}

int hf3fs_wait_for_ios(const struct ior *ior, struct cqe *cqes, int most, int least,
                       const struct timespec *deadline)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    pthread_mutex_lock(&lock);
    use(ior->ring);
    if (!holds(most > 0 && least <= ior->ring->in_flight, "a wait is for I/O in flight") ||
        !holds(deadline && deadline->tv_sec > now.tv_sec - 3600, "a wait ends, by the wall clock"))
        return unlocked(-EINVAL);
    int count = 0;
    while (count < most && (count < least || rand_r(&seed) % 2)) {
        int slot = choose_request(ior);
        if (slot < 0)
            break;
        cqes[count++] = perform(ior, slot);
    }
    unlocked(0);
    if (count < least)
        clock_nanosleep(CLOCK_REALTIME, TIMER_ABSTIME, deadline, NULL);
    return count;
}
