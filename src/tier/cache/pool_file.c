/* Byte 0 of a pool's file, the join lock, is held by whoever joins, leaves or removes it. */
#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "base/placement.h"
#include "base/sys.h"
#include "python_abi.h"
#include "tier/cache/headroom.h"
#include "tier/cache/pool.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define POOL_MAGIC UINT64_C(0x4c4f4f504d4355) /* "UCMPOOL" */
#define JOIN_LOCK_BYTE 0
#define JOIN_LOCK_TIMEOUT (10 * UCM_SECOND)
#define ADOPTION_PERIOD (3600 * UCM_SECOND)
#define LARGEST_PAGE (64 * UCM_KIB)
#define MIN_ALIGNED_BUDGET (256 * UCM_MIB) /* that can spare up to a huge page */
#define MAPPING_STEP (256 * UCM_KIB)
#define LARGEST_DERIVED_BUDGET (32 * UCM_GIB) /* 64 MiB of page tables in each worker */
#define PLANNED_EXTENTS 131072
#define HISTORY_ENTRIES_PER_EXTENT 16
#define BYTES_PER_EXTENT                                                         \
    (sizeof(struct ucm_slot) + sizeof(uint64_t) + sizeof(struct ucm_heap_node) + \
     (4 + UCM_QUEUES) * sizeof(uint32_t))

static bool has_other_members(int fd)
{
    return ucm_bytes_are_locked(fd, ucm_member_lock_byte(0), UCM_POOL_MEMBERS);
}

static bool read_header(int fd, struct ucm_pool_header *header)
{
    return UCM_SYS(pread, fd, header, sizeof *header, 0) == sizeof *header &&
           header->magic == POOL_MAGIC;
}

/* 0 too if its header cannot be read. */
static uint32_t count_dirty(int fd)
{
    struct ucm_pool_header header = {0};
    return read_header(fd, &header) ? ucm_pool_dirty_records(&header) : 0;
}

/* Removes a pool whose members all died. With `spare_dirty`, not if its server may yet return to
 * write it back: then returns when it was last used, and otherwise 0. */
static int64_t reclaim_if_abandoned(int directory, const char *name, bool spare_dirty)
{
    int fd = UCM_SYS(openat, directory, name, O_RDWR | O_NOFOLLOW | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0)
        return 0;
    struct stat file = {0};
    bool spared = false;
    if (ucm_lock_byte(fd, JOIN_LOCK_BYTE, 0) == 0 && UCM_SYS(fstat, fd, &file) == 0 &&
        file.st_nlink > 0 && file.st_uid == geteuid() && !has_other_members(fd)) {
        uint32_t dirty = count_dirty(fd);
        spared = spare_dirty && dirty > 0 &&
                 llabs(ucm_wall_time() - ucm_nanoseconds(file.st_mtim)) < ADOPTION_PERIOD;
        bool removed = !spared && UCM_SYS(unlinkat, directory, name, 0) == 0;
        if (removed && dirty > 0)
            UCM_WARN("removed %s, a Cache pool that no process uses any more, with %u records "
                     "that had not reached its lower tiers",
                     name, dirty);
        else if (removed)
            UCM_INFO("removed %s, a Cache pool that no process uses any more", name);
    }
    ucm_unlock_and_close(fd);
    return spared ? ucm_nanoseconds(file.st_mtim) : 0;
}

struct sweep {
    const char *our_name;
    char spared[NAME_MAX + 1];
    int64_t spared_used_at;
};

/* Only the newest is spared, or a server with a new name at each start would fill memory. */
static int sweep_file(int directory, const char *name, void *state)
{
    struct sweep *sweep = state;
    if (!ucm_is_pool_name(name) || strcmp(name, sweep->our_name) == 0)
        return 0;
    int64_t used_at = reclaim_if_abandoned(directory, name, true);
    bool is_newest = used_at > sweep->spared_used_at;
    if (used_at != 0 && *sweep->spared)
        reclaim_if_abandoned(directory, is_newest ? sweep->spared : name, false);
    if (is_newest) {
        snprintf(sweep->spared, sizeof sweep->spared, "%s", name);
        sweep->spared_used_at = used_at;
    }
    return 0;
}

static int reclaim_for_the_engine(int directory, const char *name, void *path)
{
    if (ucm_is_pool_name(name) && ucm_headroom_is_lost(path))
        reclaim_if_abandoned(directory, name, false);
    return 0;
}

void ucm_private_cache_reclaim(const char *directory)
{
    if (ucm_headroom_is_lost(directory))
        ucm_list_directory(directory, reclaim_for_the_engine, (void *)directory);
}

uint64_t ucm_private_cache_room(const char *directory)
{
    return ucm_measure_available(directory).max_budget;
}

/* Opens the file and takes its join lock. The last member may remove it meanwhile, so try again. */
static int open_and_lock(struct ucm_pool *pool, bool for_group)
{
    mode_t mode = for_group ? 0660 : 0600;
    for (int attempt = 0; attempt < 100; attempt++) {
        /* Linux refuses O_CREAT on another user's file in a sticky directory. */
        pool->fd = UCM_SYS(open, pool->path, O_RDWR | O_NOFOLLOW | O_CLOEXEC);
        if (pool->fd == -ENOENT)
            pool->fd = UCM_SYS(open, pool->path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, mode);
        if (pool->fd == -EEXIST)
            continue;
        struct stat file = {0};
        int rc =
            pool->fd < 0 ? pool->fd : ucm_lock_byte(pool->fd, JOIN_LOCK_BYTE, JOIN_LOCK_TIMEOUT);
        if (rc == 0)
            rc = UCM_SYS(fstat, pool->fd, &file);
        if (rc < 0)
            return UCM_FAIL(-rc,
                            "cannot open %s (%s): set cache_directory to a tmpfs that this "
                            "user can write",
                            pool->path, ucm_strerror(rc));
        if ((for_group ? file.st_gid != getegid() : file.st_uid != geteuid()) ||
            (file.st_mode & 0777 & ~mode) != 0)
            return UCM_FAIL(EACCES,
                            "%s is open to others, and KV reveals prompts: remove it, or "
                            "set another unique_id",
                            pool->path);
        if (file.st_nlink > 0) {
            UCM_SYS(fchmod, pool->fd, mode);
            ucm_close_on_fork(pool->fd);
            return 0;
        }
        ucm_close(pool->fd);
        pool->fd = -1;
    }
    return UCM_FAIL(EAGAIN, "%s keeps being removed: stop whatever removes it", pool->path);
}

static void plan_geometry(struct ucm_pool *pool, uint64_t budget)
{
    pool->extent_bytes = 16 * UCM_KIB;
    while (pool->extent_bytes < UCM_MIB && budget / pool->extent_bytes > PLANNED_EXTENTS)
        pool->extent_bytes *= 2;
    uint64_t most = budget / pool->extent_bytes;
    pool->history.set_count = (uint32_t)ucm_min(
        most * HISTORY_ENTRIES_PER_EXTENT / UCM_HISTORY_WAYS, UCM_HISTORY_MAX_SETS);
    pool->data_offset = ucm_round_up(
        UCM_IO_ALIGNMENT + most * BYTES_PER_EXTENT + ucm_history_bytes(pool->history.set_count),
        budget < MIN_ALIGNED_BUDGET ? LARGEST_PAGE : UCM_HUGE_PAGE_BYTES);
    pool->extents = (uint32_t)((budget - pool->data_offset) / pool->extent_bytes);
    pool->mapped_bytes = pool->data_offset + (size_t)pool->extents * pool->extent_bytes;
}

static int map_pool(struct ucm_pool *pool)
{
    pool->pin_counts = UCM_SYS_POINTER(calloc, pool->extents, sizeof *pool->pin_counts);
    if (!pool->pin_counts)
        return UCM_OUT_OF_MEMORY();
    uint8_t *base = ucm_map(pool->fd, pool->mapped_bytes);
    if (!base)
        return UCM_FAIL(ENOMEM, "cannot map %s (%s): lower cache_buffer_capacity_gb", pool->path,
                        ucm_strerror(-errno));
    UCM_SYS(madvise, base, pool->mapped_bytes, MADV_DONTFORK);
    UCM_SYS(madvise, base, pool->mapped_bytes, MADV_DONTDUMP);
    ucm_interleave(base, pool->mapped_bytes);

    pool->header = (struct ucm_pool_header *)base;
    pool->slots = (struct ucm_slot *)(base + UCM_IO_ALIGNMENT);
    pool->negative_cache = (_Atomic uint64_t *)(pool->slots + pool->extents);
    struct ucm_heap_node *nodes = (struct ucm_heap_node *)(pool->negative_cache + pool->extents);
    pool->next_extent = (uint32_t *)(nodes + pool->extents);
    pool->owners = pool->next_extent + pool->extents;
    pool->use_by_owner = pool->owners + pool->extents;
    pool->buckets = pool->use_by_owner + pool->extents;
    for (size_t i = 0; i < UCM_QUEUES; i++)
        pool->queues[i] = (struct ucm_heap){.count = &pool->header->queued[i],
                                            .items = pool->buckets + (i + 1) * pool->extents,
                                            .nodes = nodes};
    pool->data = base + pool->data_offset;
    pool->history.memory =
        (struct ucm_history_memory *)(pool->data - ucm_history_bytes(pool->history.set_count));
    return 0;
}

static void unmap_pool(struct ucm_pool *pool)
{
    if (pool->header)
        munmap(pool->header, pool->mapped_bytes);
    free((void *)pool->pin_counts);
    pool->header = NULL;
    pool->pin_counts = NULL;
}

/* Without this, a full tmpfs is SIGBUS at the first store. The pool is mapped already. */
static int back_with_memory(struct ucm_pool *pool, size_t offset, size_t bytes)
{
    int rc;
    do
        rc = UCM_SYS(fallocate, pool->fd, 0, (off_t)offset, (off_t)bytes);
    while (rc == -EINTR);
    if (rc != -EOPNOTSUPP && rc != -ENOSYS && rc != -EPERM && rc != -EINVAL)
        return rc;
    /* Writing zeros instead could overwrite what another member has stored there meanwhile. */
    rc = UCM_SYS(madvise, (uint8_t *)pool->header + offset, bytes, MADV_POPULATE_WRITE);
    if (rc != -EINVAL)
        return rc < 0 ? -ENOSPC : 0;
    struct ucm_space space; /* before Linux 5.14 */
    return ucm_measure_space(pool->path, &space) == 0 && space.free_bytes >= bytes ? 0 : -ENOSPC;
}

/* The pool always grows to its budget, so one that is too large would bring the OOM killer. */
static uint64_t choose_budget(const struct ucm_config *config)
{
    struct ucm_available available = ucm_measure_available(config->cache_directory);
    if (config->cache_capacity == UCM_DERIVED)
        return ucm_min(ucm_min(available.memory / 4, available.space / 2), LARGEST_DERIVED_BUDGET);
    if (config->cache_capacity > available.max_budget && available.max_budget >= UCM_MIB)
        UCM_WARN("cache_buffer_capacity_gb asks for %.2f GiB, but the engine and other pools leave "
                 "%.2f GiB of memory and %.2f GiB of %s: Cache takes %.2f GiB",
                 ucm_gib(config->cache_capacity), ucm_gib(available.memory),
                 ucm_gib(available.space), config->cache_directory, ucm_gib(available.max_budget));
    return ucm_min(config->cache_capacity, available.max_budget);
}

static int create_pool(struct ucm_pool *pool, const struct ucm_config *config)
{
    int rc = UCM_SYS(ftruncate, pool->fd, 0);
    int lock = ucm_lock_pool_sizing(config->cache_directory);
    uint64_t budget = choose_budget(config);
    if (rc >= 0 && budget < UCM_MIB)
        rc = -ENOSPC;
    if (rc >= 0) {
        plan_geometry(pool, budget);
        rc = UCM_SYS(ftruncate, pool->fd, (off_t)pool->mapped_bytes);
    }
    ucm_unlock_pool_sizing(lock);
    if (rc >= 0 && (rc = map_pool(pool)) < 0)
        return rc;
    if (rc >= 0)
        rc = back_with_memory(pool, 0, pool->data_offset);
    if (rc < 0)
        return UCM_FAIL(-rc,
                        "cannot make Cache's pool in %s (%s): enlarge it (docker's --shm-size), "
                        "set cache_directory, or take Cache out of store_pipeline",
                        config->cache_directory, ucm_strerror(rc));
    *pool->header = (struct ucm_pool_header){
        .budget = budget, .asked = config->cache_capacity, .usable = pool->extents};
    return 0;
}

/* Plans the geometry that the header states. False if the file does not have it. */
static bool has_geometry(struct ucm_pool *pool, const struct ucm_pool_header *header)
{
    struct stat file = {0};
    if (UCM_SYS(fstat, pool->fd, &file) < 0 || header->budget < UCM_MIB ||
        header->budget - (uint64_t)file.st_size >= UCM_MIB)
        return false;
    plan_geometry(pool, header->budget);
    return pool->mapped_bytes == (size_t)file.st_size;
}

/* With no other member alive, nothing but the slots is worth trusting. */
static int start_pool(struct ucm_pool *pool, const struct ucm_config *config, bool adopt)
{
    int rc = adopt ? map_pool(pool) : 0;
    if (rc == 0 && adopt && !ucm_pool_adopt(pool)) {
        UCM_WARN("%s is damaged: starting with an empty Cache", pool->path);
        unmap_pool(pool);
        adopt = false;
    }
    if (rc == 0 && !adopt && (rc = create_pool(pool, config)) < 0)
        UCM_SYS(unlink, pool->path);
    if (rc < 0)
        return rc;
    atomic_store(&pool->header->lock, 0);
    ucm_pool_rebuild(pool);
    atomic_signal_fence(memory_order_seq_cst);
    pool->header->magic = POOL_MAGIC;
    return 0;
}

static int take_member_lock(struct ucm_pool *pool)
{
    int rc = -EAGAIN;
    for (pool->member = 0; pool->member < UCM_POOL_MEMBERS; pool->member++)
        if ((rc = ucm_lock_byte(pool->fd, ucm_member_lock_byte(pool->member), 0)) != -EAGAIN)
            break;
    if (rc == -EAGAIN)
        return UCM_FAIL(EUSERS, "%d stores already share %s: give some another unique_id",
                        UCM_POOL_MEMBERS, pool->path);
    if (rc == 0)
        rc = ucm_pool_lock(pool);
    if (rc < 0)
        return UCM_FAIL(-rc, "cannot lock %s (%s): end the stopped process that uses it",
                        pool->path, ucm_strerror(rc));
    ucm_pool_release_member(pool, pool->member); /* whoever had this number before */
    ucm_member_put(pool->header->members, pool->member, true);
    ucm_pool_unlock(pool);
    return 0;
}

static int attach(struct ucm_pool *pool, const struct ucm_config *config)
{
    struct ucm_pool_header found = {0};
    bool shared = has_other_members(pool->fd);
    bool exists = read_header(pool->fd, &found) && has_geometry(pool, &found);
    bool differs =
        exists && config->cache_capacity != UCM_DERIVED && config->cache_capacity != found.asked;
    if (shared && !exists)
        return UCM_FAIL(EIO, "%s is in use but unreadable: stop its users and remove it",
                        pool->path);

    bool adopt = exists && (!differs || shared || ucm_pool_has_dirty(&found));
    if (adopt && differs)
        UCM_WARN("cache_buffer_capacity_gb asks for %.2f GiB, but this host's pool was made "
                 "with %.2f GiB, which holds until all its users have stopped",
                 ucm_gib(config->cache_capacity), ucm_gib(found.budget));
    int rc = shared ? map_pool(pool) : start_pool(pool, config, adopt);
    return rc < 0 ? rc : take_member_lock(pool);
}

static void detach(struct ucm_pool *pool)
{
    unmap_pool(pool);
    if (pool->fd >= 0)
        ucm_unlock_and_close(pool->fd);
    pthread_mutex_destroy(&pool->thread_lock);
}

void ucm_pool_set_path(struct ucm_pool *pool, const struct ucm_config *config, const ucm_id *name)
{
    char file[96];
    bool group = config->share_with_group;
    snprintf(file, sizeof file, UCM_POOL_PREFIX "v%d-%c%u-%s", UCM_POOL_LAYOUT, group ? 'g' : 'u',
             group ? getegid() : geteuid(), ucm_id_hex(name).text);
    snprintf(pool->path, sizeof pool->path, "%s/%s", config->cache_directory, file);
}

bool ucm_pool_has_our_layout(const char *file_name)
{
    char start[32];
    int length = snprintf(start, sizeof start, UCM_POOL_PREFIX "v%d-", UCM_POOL_LAYOUT);
    return strncmp(file_name, start, (size_t)length) == 0;
}

int ucm_pool_join(struct ucm_pool *pool, const struct ucm_config *config, const ucm_id *name)
{
    ucm_pool_set_path(pool, config, name);
    const char *file = strrchr(pool->path, '/') + 1;
    ucm_list_directory(config->cache_directory, sweep_file, &(struct sweep){.our_name = file});

    pthread_mutex_init(&pool->thread_lock, NULL);
    pool->persists = config->cache_persist;
    pool->min_memory = ucm_private_available_memory() / 8;
    int rc = open_and_lock(pool, config->share_with_group);
    if (rc == 0)
        rc = attach(pool, config);
    if (rc < 0) {
        detach(pool);
        return rc;
    }
    ucm_unlock_byte(pool->fd, JOIN_LOCK_BYTE);
    ucm_pool_reap_dead_members(pool);
    return 0;
}

static bool path_is_still_ours(const struct ucm_pool *pool)
{
    struct stat file = {0};
    return UCM_SYS(fstat, pool->fd, &file) == 0 && file.st_nlink > 0;
}

void ucm_pool_leave(struct ucm_pool *pool)
{
    bool has_join_lock = ucm_lock_byte(pool->fd, JOIN_LOCK_BYTE, JOIN_LOCK_TIMEOUT) == 0;
    if (ucm_pool_lock(pool) == 0) {
        ucm_pool_release_member(pool, pool->member);
        bool is_dirty = ucm_pool_has_dirty(pool->header);
        ucm_pool_unlock(pool);
        if (has_join_lock && !is_dirty && !pool->persists && !has_other_members(pool->fd) &&
            path_is_still_ours(pool))
            UCM_SYS(unlink, pool->path);
    }
    detach(pool);
}

int ucm_pool_discard(const char *path)
{
    reclaim_if_abandoned(AT_FDCWD, path, false);
    if (UCM_SYS(access, path, F_OK) == -ENOENT)
        return 0;
    return UCM_FAIL(EBUSY,
                    "cannot tell what %s holds, as another version of UCM made it or it is "
                    "damaged: stop the servers that use it, and purge again as their user",
                    path);
}

int ucm_private_cache_free(const char *path, bool discards)
{
    int fd = UCM_SYS(open, path, O_RDWR | O_NOFOLLOW | O_CLOEXEC | O_NONBLOCK);
    if (fd == -ENOENT)
        return 0;
    struct stat file = {0};
    int rc = fd < 0 ? fd : ucm_lock_byte(fd, JOIN_LOCK_BYTE, JOIN_LOCK_TIMEOUT);
    if (rc == 0)
        rc = has_other_members(fd) ? -EBUSY : UCM_SYS(fstat, fd, &file);
    if (rc == 0 && !discards)
        rc = (int)ucm_min(count_dirty(fd), INT_MAX);
    if (rc == 0 && file.st_nlink > 0)
        rc = UCM_SYS(unlink, path);
    if (fd >= 0)
        ucm_unlock_and_close(fd);
    if (rc == -EBUSY)
        return UCM_FAIL(EBUSY, "a running process uses it: stop the servers that share it");
    return rc >= 0 ? rc
                   : UCM_FAIL(-rc, "cannot remove it (%s): run this as the server's user",
                              ucm_strerror(rc));
}

int ucm_pool_observe(struct ucm_pool *pool, struct ucm_pool_header *header)
{
    pthread_mutex_init(&pool->thread_lock, NULL);
    pool->member = UCM_POOL_MEMBERS;
    pool->fd = UCM_SYS(open, pool->path, O_RDWR | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    int rc = pool->fd;
    if (rc < 0)
        ucm_set_error("cannot open %s (%s): run this as the server's user", pool->path,
                      ucm_strerror(rc));
    else if (!read_header(pool->fd, header) || !has_geometry(pool, header))
        rc = UCM_FAIL(EBADMSG,
                      "%s is damaged, or only just being made: try again, or remove it while no "
                      "server runs",
                      pool->path);
    else
        rc = map_pool(pool);
    if (rc < 0)
        detach(pool);
    return rc < 0 ? rc : has_other_members(pool->fd);
}

int ucm_pool_become_member(struct ucm_pool *pool)
{
    if (pool->member < UCM_POOL_MEMBERS)
        return 0;
    int rc = ucm_lock_byte(pool->fd, JOIN_LOCK_BYTE, JOIN_LOCK_TIMEOUT);
    if (rc < 0)
        return UCM_FAIL(-rc, "cannot lock %s (%s): end the stopped process that uses it",
                        pool->path, ucm_strerror(rc));
    struct ucm_pool now = {.fd = pool->fd};
    struct ucm_pool_header header = {0};
    if (!read_header(pool->fd, &header) || !has_geometry(&now, &header) ||
        now.mapped_bytes != pool->mapped_bytes || now.extents != pool->extents) {
        rc = UCM_FAIL(ESTALE, "%s has just been recreated: try again", pool->path);
    } else if (has_other_members(pool->fd)) {
        rc = take_member_lock(pool);
    } else if (ucm_pool_adopt(pool)) {
        atomic_store(&pool->header->lock, 0);
        ucm_pool_rebuild(pool);
        rc = take_member_lock(pool);
    } else {
        rc = UCM_FAIL(EBADMSG, "%s is damaged, and no process uses it: remove it", pool->path);
    }
    ucm_unlock_byte(pool->fd, JOIN_LOCK_BYTE);
    if (rc < 0)
        pool->member = UCM_POOL_MEMBERS;
    else
        ucm_pool_reap_dead_members(pool);
    return rc;
}

void ucm_pool_stop_observing(struct ucm_pool *pool)
{
    bool is_empty = false;
    if (pool->member < UCM_POOL_MEMBERS && ucm_pool_lock(pool) == 0) {
        ucm_pool_release_member(pool, pool->member);
        is_empty = pool->header->free_count == pool->header->fresh;
        ucm_pool_unlock(pool);
    }
    if (is_empty)
        ucm_pool_leave(pool);
    else
        detach(pool);
}

void ucm_pool_reap_dead_members(struct ucm_pool *pool)
{
    if (ucm_pool_lock(pool) < 0)
        return;
    /* Under the lock, because a new member takes its byte first and pins only afterwards. */
    for (unsigned member = 0; member < UCM_POOL_MEMBERS; member++)
        if (member != pool->member && ucm_member_in(pool->header->members, member) &&
            !ucm_bytes_are_locked(pool->fd, ucm_member_lock_byte(member), 1))
            ucm_pool_release_member(pool, member);
    bool is_dirty = ucm_pool_has_dirty(pool->header);
    ucm_pool_unlock(pool);
    if (is_dirty) /* stores to a mapping leave the file's time alone */
        UCM_SYS(futimens, pool->fd, NULL);
}

static void map_pages(uint8_t *memory, size_t bytes)
{
    /* In small steps, because the engine's own mmap and munmap wait for each. */
    for (size_t at = 0; at < bytes; at += MAPPING_STEP) {
        size_t step = ucm_min(MAPPING_STEP, bytes - at);
        /* Before Linux 5.14, locking is the way to map pages without a racing access. */
        if (UCM_SYS(madvise, memory + at, step, MADV_POPULATE_WRITE) < 0 &&
            UCM_SYS(mlock, memory + at, step) == 0)
            munlock(memory + at, step);
    }
}

void ucm_pool_map_tables(struct ucm_pool *pool)
{
    ucm_make_huge((uint8_t *)pool->header, pool->data_offset);
    map_pages((uint8_t *)pool->header, pool->data_offset);
}

/* Others may have taken what was spare when the budget was chosen. */
static int check_room_to_grow(const struct ucm_pool *pool)
{
    if (ucm_headroom_is_reached(pool->path))
        return -ENOSPC;
    return ucm_private_available_memory() < pool->min_memory ? -ENOMEM : 0;
}

size_t ucm_pool_grow(struct ucm_pool *pool, uint32_t first, bool touch)
{
    struct ucm_pool_header *header = pool->header;
    if (ucm_pool_lock(pool) < 0)
        return 0;
    uint32_t usable = header->usable, grown = header->grown;
    ucm_pool_unlock(pool);
    if (first >= usable)
        return 0;

    uint32_t end = (uint32_t)ucm_min((uint64_t)first + ucm_pool_segment_extents(pool), usable);
    size_t offset = first * pool->extent_bytes, bytes = (end - first) * pool->extent_bytes;
    int rc = first >= grown ? check_room_to_grow(pool) : 0;
    if (rc == 0 && touch)
        ucm_make_huge(pool->data + offset, bytes);
    if (rc == 0 && first >= grown)
        rc = back_with_memory(pool, pool->data_offset + offset, bytes);
    if (rc == 0 && touch)
        map_pages(pool->data + offset, bytes);

    if (ucm_pool_lock(pool) < 0)
        return 0;
    if (header->grown == first && rc < 0)
        header->usable = first;
    if (header->grown == first && header->usable > first)
        header->grown = end;
    grown = header->grown;
    ucm_pool_unlock(pool);
    if (grown > first)
        return bytes;
    UCM_WARN_LIMITED("Cache stops growing at %.2f GiB (%s): %s %s", ucm_gib(offset),
                     ucm_strerror(rc < 0 ? rc : -ENOSPC),
                     rc == -ENOMEM ? "free some memory for" : "enlarge the tmpfs under",
                     pool->path);
    return 0;
}
