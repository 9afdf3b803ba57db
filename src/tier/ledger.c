#include "tier/ledger.h"

#include "base/clock.h"
#include "base/kernels.h"
#include "base/sys.h"
#include "base/util.h"

#include <fcntl.h>
#include <unistd.h>

#define MAGIC "UCMLEDG1"
#define ENTRY_BYTE 0
#define LEASE_BYTE 1
#define PATIENCE (2 * UCM_SECOND)

static void ledger_path(const struct ucm_directory *directory, struct ucm_path *path)
{
    snprintf(path->text, sizeof path->text, "%s/ledger", directory->roots[0]);
}

/* Opened anew each time: the lock then parts threads too, and NFS drops what it had cached. */
static int open_locked(const struct ucm_directory *directory, off_t byte, int64_t patience)
{
    struct ucm_path path;
    ledger_path(directory, &path);
    int fd = ucm_directory_create_file(directory, &path, O_RDWR);
    if (fd < 0)
        return fd;
    ucm_keep_from_children(fd);
    /* On a mount with no locks the total may drift between scans, which is better than no cache. */
    if (ucm_lock_byte(fd, byte, patience) != -EAGAIN)
        return fd;
    ucm_close_unshared(fd);
    return -EAGAIN;
}

static uint32_t sum_of(const struct ucm_ledger_entry *entry)
{
    return ucm_crc32c(0, entry, offsetof(struct ucm_ledger_entry, sum));
}

static int read_entry(int fd, struct ucm_ledger_entry *entry)
{
    *entry = (struct ucm_ledger_entry){0};
    int got = UCM_SYS(pread, fd, entry, sizeof *entry, 0);
    if (got < 0)
        return got;
    bool whole = got == sizeof *entry && memcmp(entry->magic, MAGIC, sizeof entry->magic) == 0;
    return whole && entry->sum == sum_of(entry) ? 0 : -EBADMSG;
}

int ucm_ledger_begin(const struct ucm_directory *directory, struct ucm_ledger *ledger)
{
    ledger->fd = open_locked(directory, ENTRY_BYTE, PATIENCE);
    if (ledger->fd < 0)
        return ledger->fd;
    int rc = read_entry(ledger->fd, &ledger->entry);
    if (rc == -EBADMSG) {
        ledger->entry = (struct ucm_ledger_entry){.magic = MAGIC, .budget = UCM_DERIVED};
        rc = ucm_random(&ledger->entry.store_id, sizeof(ucm_id));
    }
    if (rc < 0)
        ucm_close_unshared(ledger->fd);
    return rc;
}

int ucm_ledger_commit(struct ucm_ledger *ledger)
{
    ledger->entry.sum = sum_of(&ledger->entry);
    int rc = UCM_SYS(pwrite, ledger->fd, &ledger->entry, sizeof ledger->entry, 0);
    ucm_close_unshared(ledger->fd);
    return rc < 0 ? rc : 0;
}

int ucm_ledger_peek(const struct ucm_directory *directory, struct ucm_ledger_entry *entry)
{
    struct ucm_path path;
    ledger_path(directory, &path);
    int fd = UCM_SYS(open, path.text, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return fd;
    int rc = read_entry(fd, entry);
    close(fd);
    return rc;
}

int ucm_ledger_take_lease(const struct ucm_directory *directory)
{
    return open_locked(directory, LEASE_BYTE, 0);
}
