#include "tier/file/quota.h"

#include "base/sys.h"
#include "base/util.h"
#include "record/audit.h"
#include "tier/file/parallel.h"

#include <fcntl.h>
#include <stdlib.h>

struct open_file {
    struct ucm_record_source source;
    int fd;
};

struct eviction {
    struct ucm_dir_scan *scan;
    struct ucm_owned_file *files;
    _Atomic uint64_t removed;
};

void ucm_quota_init(struct ucm_quota *quota, double share)
{
    quota->share = share;
    pthread_mutex_init(&quota->lock, NULL);
}

static uint64_t quota_bytes(const struct ucm_quota *quota, uint64_t limit)
{
    return (uint64_t)(quota->share * (double)limit);
}

uint64_t ucm_quota_unseen_tenths(struct ucm_quota *quota, uint32_t owner, uint64_t limit)
{
    uint64_t tenth = quota_bytes(quota, limit) / 10;
    return owner && tenth ? atomic_load(&quota->written[owner % UCM_QUOTA_COUNTERS]) / tenth : 0;
}

void ucm_quota_note_write(struct ucm_quota *quota, uint32_t owner, uint64_t bytes)
{
    if (owner)
        atomic_fetch_add(&quota->written[owner % UCM_QUOTA_COUNTERS], bytes);
}

void ucm_quota_begin_scan(struct ucm_quota *quota)
{
    quota->found.count = 0;
    for (size_t i = 0; i < UCM_QUOTA_COUNTERS; i++)
        quota->written_before[i] = atomic_load(&quota->written[i]);
}

void ucm_quota_end_scan(struct ucm_quota *quota)
{
    for (size_t i = 0; i < UCM_QUOTA_COUNTERS; i++)
        atomic_fetch_sub(&quota->written[i], quota->written_before[i]);
}

static int read_file(struct ucm_record_source *source, void *to, size_t bytes, uint64_t offset)
{
    return ucm_read_exactly(UCM_CONTAINER(source, struct open_file, source)->fd, to, bytes, offset);
}

/* False if it cannot be read now. */
static bool read_owner(int bucket, struct ucm_owned_file *file)
{
    struct open_file opened = {{.key = file->key, .bytes = file->bytes, .read = read_file},
                               UCM_SYS(openat, bucket, ucm_id_hex(&file->key).text,
                                       O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC)};
    if (opened.fd < 0)
        return false;
    (void)UCM_SYS_CODE(posix_fadvise, opened.fd, 0, 0, POSIX_FADV_RANDOM);
    struct ucm_record_info info;
    int rc = ucm_record_audit(&opened.source, false, &(struct ucm_keyring){0}, &info);
    ucm_close(opened.fd);
    file->owner = ucm_owner_of(&info.label.tenant);
    return rc == 0;
}

static int by_key(const void *left, const void *right)
{
    return memcmp(left, right, sizeof(ucm_id));
}

static int by_owner_and_order(const void *left, const void *right)
{
    const struct ucm_owned_file *a = left, *b = right;
    if (a->owner != b->owner)
        return a->owner < b->owner ? -1 : 1;
    return (a->order > b->order) - (a->order < b->order);
}

static const struct ucm_owned_file *find(const struct ucm_owned_files *files, const ucm_id *key)
{
    return files->count ? bsearch(key, files->files, files->count, sizeof *files->files, by_key)
                        : NULL;
}

static int append(struct ucm_owned_files *found, struct ucm_owned_file file)
{
    if (found->count == found->room) {
        size_t room = found->room + found->room / 2 + 1024;
        void *more = UCM_SYS_POINTER(realloc, found->files, room * sizeof *found->files);
        if (!more)
            return -ENOMEM;
        found->files = more;
        found->room = room;
    }
    found->files[found->count++] = file;
    return 0;
}

int ucm_quota_visit(void *state, int bucket, const struct ucm_candidate *file, int64_t order)
{
    struct ucm_quota *quota = state;
    const struct ucm_owned_file *known = find(&quota->known, &file->key);
    struct ucm_owned_file next = {file->key, order, (uint32_t)file->bytes,
                                  known ? known->owner : 0};
    if (!known && !read_owner(bucket, &next))
        return 0;
    pthread_mutex_lock(&quota->lock);
    int rc = append(&quota->found, next);
    pthread_mutex_unlock(&quota->lock);
    return rc;
}

/* A file has no bytes once it has gone. */
static bool evict_file(void *state, size_t i)
{
    struct eviction *eviction = state;
    struct ucm_dir_scan *scan = eviction->scan;
    struct ucm_owned_file *file = &eviction->files[i];
    if (!scan->should_continue(scan->state))
        return false;
    uint64_t freed =
        ucm_dir_scan_remove(scan, &(struct ucm_candidate){file->key, file->bytes}, file->order);
    if (freed > 0) {
        scan->total_bytes -= freed;
        eviction->removed += file->bytes;
        file->bytes = 0;
    }
    return true;
}

/* Removes files, from the first on, until `excess` bytes are gone. Returns how many are. */
static uint64_t evict_files(struct ucm_dir_scan *scan, struct ucm_owned_file *files, size_t count,
                            uint64_t excess)
{
    struct eviction eviction = {.scan = scan};
    for (size_t next = 0;
         next < count && eviction.removed < excess && scan->should_continue(scan->state);) {
        eviction.files = &files[next];
        size_t first = next;
        for (uint64_t planned = eviction.removed; next < count && planned < excess; next++)
            planned += files[next].bytes;
        ucm_for_each(scan->threads, scan->width, next - first, evict_file, &eviction);
    }
    return eviction.removed;
}

void ucm_quota_evict(struct ucm_quota *quota, struct ucm_dir_scan *scan, uint64_t limit)
{
    struct ucm_owned_files *known = &quota->known;
    free(known->files);
    *known = quota->found;
    quota->found = (struct ucm_owned_files){0};
    if (known->count == 0)
        return;
    qsort(known->files, known->count, sizeof *known->files, by_owner_and_order);
    uint64_t mean = 0;
    for (size_t i = 0; i < known->count; i++)
        mean += known->files[i].bytes;
    mean /= known->count;
    uint64_t most = quota_bytes(quota, ucm_room_for_records(limit, mean));
    for (size_t first = 0, end = 0; first < known->count && limit > 0; first = end) {
        uint32_t owner = known->files[first].owner;
        uint64_t used = 0;
        for (; end < known->count && known->files[end].owner == owner; end++)
            used += known->files[end].bytes;
        if (owner != 0 && used > most)
            evict_files(scan, &known->files[first], end - first, used - most / 10 * 9);
    }
    qsort(known->files, known->count, sizeof *known->files, by_key);
    uint32_t kept = 0;
    for (uint32_t nth = 0; nth < scan->count; nth++) {
        const struct ucm_owned_file *file = find(known, &scan->candidates[scan->items[nth]].key);
        if (!file || file->bytes > 0)
            scan->items[kept++] = scan->items[nth];
    }
    scan->count = kept;
}

void ucm_quota_free(struct ucm_quota *quota)
{
    pthread_mutex_destroy(&quota->lock);
    free(quota->found.files);
    free(quota->known.files);
}
