#include "tier/file/ledger.h"

#include "base/clock.h"
#include "base/kernels.h"
#include "base/log.h"
#include "base/sys.h"
#include "base/util.h"
#include "tier/file/mount.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAGIC "UCMLEDG1"
#define ENTRY_BYTE 0
#define SCAN_BYTE 1
#define TIMEOUT (2 * UCM_SECOND)
#define MAX_BYTES (UINT64_C(1) << 61)

static const struct ucm_lockfile_spec entry_spec = {"entry", TIMEOUT, TIMEOUT / 4 * 3};
static const struct ucm_lockfile_spec scan_spec = {"scan", 0, 10 * UCM_SECOND};

static void ledger_path(const struct ucm_directory *directory, struct ucm_path *path)
{
    snprintf(path->text, sizeof path->text, "%s/ledger", directory->roots[0]);
}

static int open_file(const struct ucm_directory *directory)
{
    struct ucm_path path;
    ledger_path(directory, &path);
    if (directory->is_shared)
        ucm_mount_refresh_quickly(path.text);
    struct stat file = {0};
    if (UCM_SYS(lstat, path.text, &file) == 0 && !S_ISREG(file.st_mode) &&
        ucm_clear_path(&path) == 0)
        UCM_WARN_LIMITED("%s was not a file: making it again", path.text);
    return ucm_directory_create_file(directory, &path, O_RDWR);
}

/* Reopened each time: the lock then excludes threads too, and NFS drops what it had cached. */
static int open_locked(const struct ucm_directory *directory, off_t byte, int64_t timeout)
{
    int fd = open_file(directory);
    if (fd < 0)
        return fd;
    ucm_close_on_fork(fd);
    /* On a mount with no locks the total may drift between scans, which is better than no cache. */
    if (ucm_lock_byte(fd, byte, timeout) != -EAGAIN)
        return fd;
    ucm_unlock_and_close(fd);
    return -EAGAIN;
}

static int take_lock(const struct ucm_directory *directory, off_t byte,
                     const struct ucm_lockfile_spec *spec, struct ucm_ledger_lock *lock)
{
    int rc = ucm_lockfile_take(directory, spec, &lock->lockfile);
    if (rc < 0)
        return rc;
    lock->fd = open_locked(directory, byte, spec->timeout);
    if (lock->fd >= 0)
        return 0;
    ucm_lockfile_release(&lock->lockfile);
    return lock->fd;
}

/* In this order, because it is the close that sends what was written to the server. */
void ucm_ledger_unlock(const struct ucm_ledger_lock *lock)
{
    ucm_unlock_and_close(lock->fd);
    ucm_lockfile_release(&lock->lockfile);
}

static uint32_t checksum_of(const struct ucm_ledger_entry *entry)
{
    return ucm_crc32c(0, entry, offsetof(struct ucm_ledger_entry, checksum));
}

int ucm_ledger_parse(const void *bytes, size_t count, struct ucm_ledger_entry *entry)
{
    if (count < sizeof *entry)
        return -EBADMSG;
    memcpy(entry, bytes, sizeof *entry);
    bool intact = memcmp(entry->magic, MAGIC, sizeof entry->magic) == 0 &&
                  entry->checksum == checksum_of(entry);
    bool in_range =
        entry->used <= MAX_BYTES &&
        (entry->budget == 0 || (entry->budget >= UCM_MIB && entry->budget <= MAX_BYTES));
    return intact && in_range ? 0 : -EBADMSG;
}

struct contents {
    struct ucm_ledger_entry entry;
    struct ucm_ledger_writes writes;
    struct ucm_ledger_credit credit;
};

static uint32_t checksum_of_writes(const struct ucm_ledger_writes *writes)
{
    return ucm_crc32c(0, writes, offsetof(struct ucm_ledger_writes, checksum));
}

static bool are_intact(const struct ucm_ledger_writes *writes)
{
    return writes->checksum == checksum_of_writes(writes) &&
           (uint64_t)writes->paid_until <= 2 * MAX_BYTES;
}

static uint32_t checksum_of_credit(const struct ucm_ledger_credit *credit)
{
    return ucm_crc32c(0, credit, offsetof(struct ucm_ledger_credit, checksum));
}

static bool is_intact(const struct ucm_ledger_credit *credit)
{
    return credit->checksum == checksum_of_credit(credit) && credit->bytes[0] <= MAX_BYTES &&
           credit->bytes[1] <= MAX_BYTES;
}

static int read_contents(const struct ucm_directory *directory, int fd, struct ucm_ledger *ledger)
{
    if (directory->is_shared) /* some mounts keep a file's pages from one open to the next */
        (void)UCM_SYS_CODE(posix_fadvise, fd, 0, 0, POSIX_FADV_DONTNEED);
    struct contents found = {0};
    int got = UCM_SYS(pread, fd, &found, sizeof found, 0);
    ledger->writes = are_intact(&found.writes) ? found.writes : (struct ucm_ledger_writes){0};
    ledger->credit = is_intact(&found.credit) ? found.credit : (struct ucm_ledger_credit){0};
    return got < 0 ? got : ucm_ledger_parse(&found, (size_t)got, &ledger->entry);
}

int ucm_ledger_begin(const struct ucm_directory *directory, struct ucm_ledger *ledger)
{
    int rc = take_lock(directory, ENTRY_BYTE, &entry_spec, &ledger->lock);
    if (rc < 0)
        return rc;
    rc = read_contents(directory, ledger->lock.fd, ledger);
    if (rc == -EBADMSG) {
        ledger->entry = (struct ucm_ledger_entry){.magic = MAGIC, .budget = UCM_DERIVED};
        rc = ucm_random(&ledger->entry.store_id, sizeof(ucm_id));
    }
    if (rc < 0)
        ucm_ledger_unlock(&ledger->lock);
    return rc;
}

int ucm_ledger_commit(struct ucm_ledger *ledger)
{
    ledger->entry.checksum = checksum_of(&ledger->entry);
    ledger->writes.checksum = checksum_of_writes(&ledger->writes);
    ledger->credit.checksum = checksum_of_credit(&ledger->credit);
    struct contents contents = {ledger->entry, ledger->writes, ledger->credit};
    int rc = UCM_SYS(pwrite, ledger->lock.fd, &contents, sizeof contents, 0);
    ucm_ledger_unlock(&ledger->lock);
    if (rc < 0)
        return rc;
    return rc == sizeof contents ? 0 : -ENOSPC;
}

int ucm_ledger_peek(const struct ucm_directory *directory, struct ucm_ledger_entry *entry,
                    struct ucm_ledger_writes *writes)
{
    struct ucm_path path;
    ledger_path(directory, &path);
    int fd = UCM_SYS(open, path.text, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (fd < 0)
        return fd;
    struct ucm_ledger found = {0};
    int rc = read_contents(directory, fd, &found);
    ucm_close(fd);
    *entry = found.entry;
    if (writes)
        *writes = found.writes;
    return rc;
}

int ucm_ledger_lock_scan(const struct ucm_directory *directory, struct ucm_ledger_lock *scan_lock)
{
    return take_lock(directory, SCAN_BYTE, &scan_spec, scan_lock);
}
