/* The lock is never held across a call that could hang. So what a thread learns from the file
 * system counts only if the bucket's `losses` are the same after the call as before it. */
#include "tier/file/index.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/sys.h"
#include "base/thread_pool.h"
#include "tier/file/key_set.h"
#include "tier/file/mount.h"
#include "tier/file/watch.h"

#include <stdlib.h>
#include <unistd.h>

/* A hit raises a record's rank, so no other host will evict it this soon. */
#define SHARED_TRUST (30 * UCM_SECOND)
#define TIMEOUT (2 * UCM_SECOND)
#define LOOK_AHEAD 16

enum phase { UNWATCHED, STARTING, WATCHED };

struct bucket {
    int watch; /* 0: not tried yet; below 0: why there is none */
    uint32_t losses;
    int64_t trusted_until; /* on a shared mount */
    bool wants_listing;
};

struct ucm_index {
    const struct ucm_directory *directory;
    struct ucm_thread_pool *filler;
    struct ucm_job fill;
    atomic_bool fill_posted, closing;

    pthread_mutex_t lock;
    enum phase phase;
    struct ucm_watch watch; /* while STARTING, it is the starting thread's alone */
    bool wants_buckets;
    struct bucket buckets[UCM_FAN_OUT];
    struct ucm_key_set keys[UCM_FAN_OUT];
};

void ucm_index_fill_soon(struct ucm_index *index)
{
    if (!atomic_exchange(&index->fill_posted, true))
        ucm_thread_pool_post(index->filler, UCM_PRIORITY_NORMAL, &index->fill);
}

/* ---- With the lock ---- */

static void remember(struct ucm_index *index, const ucm_id *key)
{
    unsigned number = ucm_bucket_of(key);
    if (index->directory->is_shared && ucm_now() > index->buckets[number].trusted_until) {
        ucm_key_set_clear(&index->keys[number]);
        index->buckets[number].trusted_until = ucm_now() + SHARED_TRUST;
    }
    ucm_key_set_add(&index->keys[number], key);
}

static void forget(struct ucm_index *index, const ucm_id *key)
{
    index->buckets[ucm_bucket_of(key)].losses++;
    ucm_key_set_remove(&index->keys[ucm_bucket_of(key)], key);
}

static void forget_bucket(struct ucm_index *index, unsigned number)
{
    struct bucket *bucket = &index->buckets[number];
    ucm_watch_drop(&index->watch, bucket->watch);
    *bucket = (struct bucket){.losses = bucket->losses + 1};
    ucm_key_set_clear(&index->keys[number]);
}

static void take_change(void *state, const struct ucm_change *change)
{
    struct ucm_index *index = state;
    struct bucket *bucket = &index->buckets[change->bucket];
    if (change->kind == UCM_CHANGE_BUCKET) {
        forget_bucket(index, change->bucket);
        bucket->wants_listing = true;
        ucm_index_fill_soon(index);
    } else if (change->kind == UCM_CHANGE_LOSS) {
        forget(index, &change->key);
    } else if (change->watch == bucket->watch) {
        remember(index, &change->key);
    }
}

static void take_changes(struct ucm_index *index)
{
    if (index->phase != WATCHED || ucm_watch_read(&index->watch, take_change, index))
        return;
    for (unsigned number = 0; number < UCM_FAN_OUT; number++)
        forget_bucket(index, number);
    ucm_watch_stop(&index->watch);
    index->phase = UNWATCHED;
}

/* ---- With the lock, which these let go of meanwhile ---- */

static bool watch_roots(struct ucm_index *index)
{
    if (index->phase != UNWATCHED)
        return index->phase == WATCHED;
    index->phase = STARTING;
    pthread_mutex_unlock(&index->lock);
    bool started = ucm_watch_start(&index->watch) == 0;
    pthread_mutex_lock(&index->lock);
    index->phase = started ? WATCHED : UNWATCHED;
    index->wants_buckets = started;
    if (started)
        ucm_index_fill_soon(index);
    return started;
}

static bool watch_bucket(struct ucm_index *index, unsigned number)
{
    struct bucket *bucket = &index->buckets[number];
    if (index->phase == WATCHED && bucket->watch == 0) {
        uint32_t losses = bucket->losses;
        pthread_mutex_unlock(&index->lock);
        int watch = ucm_watch_bucket(&index->watch, number);
        pthread_mutex_lock(&index->lock);
        if (bucket->losses == losses && bucket->watch == 0)
            bucket->watch = watch;
    }
    return bucket->watch > 0;
}

static void find_buckets(struct ucm_index *index)
{
    bool exists[UCM_FAN_OUT];
    index->wants_buckets = false;
    pthread_mutex_unlock(&index->lock);
    ucm_directory_find_buckets(index->directory, exists);
    pthread_mutex_lock(&index->lock);
    for (unsigned number = 0; number < UCM_FAN_OUT; number++)
        index->buckets[number].wants_listing |= exists[number];
}

struct listing {
    unsigned bucket;
    struct ucm_key_set keys;
};

static int list_file(int directory, const char *name, void *state)
{
    (void)directory;
    struct listing *listing = state;
    struct ucm_file_name file = ucm_parse_file_name(name);
    if (file.kind == UCM_FILE_RECORD && ucm_bucket_of(&file.key) == listing->bucket)
        ucm_key_set_add(&listing->keys, &file.key);
    return 0;
}

/* False if it lost a record meanwhile, and is to be listed again. */
static bool list_bucket(struct ucm_index *index, unsigned number)
{
    uint32_t losses = index->buckets[number].losses;
    if (!watch_bucket(index, number))
        return index->buckets[number].losses == losses;
    pthread_mutex_unlock(&index->lock);
    struct ucm_path path;
    struct listing listing = {.bucket = number};
    ucm_bucket_path(index->directory, number, &path);
    ucm_list_directory(path.text, list_file, &listing);
    pthread_mutex_lock(&index->lock);
    bool holds = index->buckets[number].losses == losses;
    if (holds)
        ucm_key_set_add_all(&index->keys[number], &listing.keys);
    ucm_key_set_clear(&listing.keys);
    return holds;
}

/* ---- Without the lock ---- */

static bool may_list(const struct ucm_index *index)
{
    return index->phase == WATCHED && !index->directory->is_shared && !atomic_load(&index->closing);
}

static void fill(struct ucm_job *job)
{
    struct ucm_index *index = UCM_CONTAINER(job, struct ucm_index, fill);
    atomic_store(&index->fill_posted, false);
    pthread_mutex_lock(&index->lock);
    if (watch_roots(index) && may_list(index) && index->wants_buckets)
        find_buckets(index);
    for (unsigned number = 0; number < UCM_FAN_OUT && may_list(index); number++) {
        if (!index->buckets[number].wants_listing)
            continue;
        index->buckets[number].wants_listing = false;
        if (!list_bucket(index, number)) {
            index->buckets[number].wants_listing = true;
            ucm_index_fill_soon(index);
        }
    }
    pthread_mutex_unlock(&index->lock);
}

void ucm_index_recall(struct ucm_index *index, const struct ucm_record_ref *refs, size_t count,
                      bool *found)
{
    pthread_mutex_lock(&index->lock);
    take_changes(index);
    int64_t now = index->phase == WATCHED && index->directory->is_shared ? ucm_now() : 0;
    for (size_t i = 0; i < count; i++) {
        if (i + LOOK_AHEAD < count) {
            const ucm_id *later = &refs[i + LOOK_AHEAD].key;
            ucm_key_set_prefetch(&index->keys[ucm_bucket_of(later)], later);
        }
        unsigned number = ucm_bucket_of(&refs[i].key);
        if (!found[i] && (now == 0 || now <= index->buckets[number].trusted_until))
            found[i] = ucm_key_set_has(&index->keys[number], &refs[i].key);
    }
    pthread_mutex_unlock(&index->lock);
}

void ucm_index_forget(struct ucm_index *index, const ucm_id *key)
{
    pthread_mutex_lock(&index->lock);
    take_changes(index); /* or a report of its arrival could bring it back */
    forget(index, key);
    pthread_mutex_unlock(&index->lock);
}

void ucm_index_maintain(struct ucm_index *index)
{
    pthread_mutex_lock(&index->lock);
    take_changes(index);
    pthread_mutex_unlock(&index->lock);
}

int ucm_index_check(struct ucm_index *index, const ucm_id *key)
{
    struct bucket *bucket = &index->buckets[ucm_bucket_of(key)];
    pthread_mutex_lock(&index->lock);
    bool is_watched = watch_roots(index) && watch_bucket(index, ucm_bucket_of(key));
    uint32_t losses = bucket->losses;
    pthread_mutex_unlock(&index->lock);

    struct ucm_path path;
    ucm_record_path(index->directory, key, &path);
    int rc = UCM_SYS(access, path.text, F_OK);
    if (index->directory->is_shared && ucm_is_gone(rc)) /* which may be old news */
        rc = ucm_mount_refresh(path.text);
    if (rc < 0)
        return rc;
    pthread_mutex_lock(&index->lock);
    if (is_watched && bucket->losses == losses)
        remember(index, key);
    if (bucket->watch == -ENOENT) /* another host has made it since */
        bucket->watch = 0;
    pthread_mutex_unlock(&index->lock);
    return 0;
}

int ucm_index_open(const struct ucm_directory *directory, const cpu_set_t *cores,
                   struct ucm_index **out)
{
    struct ucm_index *index = UCM_SYS_POINTER(calloc, 1, sizeof *index);
    if (!index)
        return UCM_OUT_OF_MEMORY();
    int rc = ucm_thread_pool_start("ucm-index", 1, cores, &index->filler);
    if (rc < 0) {
        free(index);
        return rc;
    }
    index->directory = directory;
    index->fill.run = fill;
    ucm_watch_init(&index->watch, directory);
    pthread_mutex_init(&index->lock, NULL);
    *out = index;
    return 0;
}

bool ucm_index_close(struct ucm_index *index)
{
    atomic_store(&index->closing, true);
    if (!ucm_thread_pool_drain(index->filler, ucm_now() + TIMEOUT))
        return false;
    ucm_thread_pool_free(index->filler);
    ucm_watch_close(&index->watch);
    for (unsigned number = 0; number < UCM_FAN_OUT; number++)
        ucm_key_set_clear(&index->keys[number]);
    pthread_mutex_destroy(&index->lock);
    free(index);
    return true;
}
