/* Where a file tier keeps its records. A bucket is the subdirectory for the keys that start with
 * the same three hex digits. docs/internals/formats.md shows the tree. */
#ifndef UCM_TIER_FILE_DIRECTORY_H
#define UCM_TIER_FILE_DIRECTORY_H

#include "config/config.h"
#include "ucm/tier.h"

#include <errno.h>
#include <limits.h>
#include <sys/types.h>

#define UCM_FAN_OUT 4096
#define UCM_BUCKET_BYTES 4096 /* what a bucket's own directory is taken to use */

struct ucm_directory {
    char *given[UCM_MAX_DIRECTORIES];
    /* Usually mounts of one file system. Each serves a fixed share of the buckets. */
    char *roots[UCM_MAX_DIRECTORIES];
    size_t root_count;
    mode_t file_mode, directory_mode;
    uint32_t kernel;
    /* For each root, the same for all processes that are sure to see each other's locks there. */
    uint32_t hosts[UCM_MAX_DIRECTORIES];
    bool is_shared; /* other hosts may change it, and this one caches what it has seen */
};

struct ucm_path {
    char text[PATH_MAX];
};

/* Touches no file of the store. Needs ucm_directory_close, even if it fails. */
int ucm_directory_init(struct ucm_directory *directory, const struct ucm_directories *given,
                       bool for_group);
/* Finds the roots. Fails only if one neither exists nor can be made, and may be called again. */
int ucm_directory_connect(struct ucm_directory *directory);
/* A read-only ucm_directory_connect, to be called once. -ENOENT if no root exists. */
int ucm_directory_find(struct ucm_directory *directory);
int ucm_directory_identify(char *const *paths, size_t count, const ucm_id *store_id, bool writable,
                           ucm_id *identity);
void ucm_directory_close(struct ucm_directory *directory);

static inline unsigned ucm_bucket_of(const ucm_id *key)
{
    return (unsigned)key->bytes[0] << 4 | key->bytes[1] >> 4;
}

/* What its buckets leave of a full budget. Few records have a bucket each, and many share them. */
static inline uint64_t ucm_room_for_records(uint64_t budget, uint64_t mean_bytes)
{
    uint64_t records = budget / (mean_bytes + UCM_BUCKET_BYTES);
    return budget - (records < UCM_FAN_OUT ? records : UCM_FAN_OUT) * UCM_BUCKET_BYTES;
}

static inline uint32_t ucm_host_of(const struct ucm_directory *directory, unsigned bucket)
{
    return directory->hosts[bucket % directory->root_count];
}

/* On NFS, a file that another host has removed is stale. A path that leads nowhere for any other
 * reason is repaired by the next write. */
static inline int ucm_absent_if_lost(int rc)
{
    return rc == -ESTALE || rc == -ENOTDIR || rc == -ELOOP ? -ENOENT : rc;
}

void ucm_bucket_path(const struct ucm_directory *directory, unsigned bucket, struct ucm_path *path);
void ucm_record_path(const struct ucm_directory *directory, const ucm_id *key,
                     struct ucm_path *path);
void ucm_lockfile_path(const struct ucm_directory *directory, const char *name,
                       struct ucm_path *path);
/* Marks the buckets that exist, of UCM_FAN_OUT. Returns how many do. */
int ucm_directory_find_buckets(const struct ucm_directory *directory, bool *exists);

enum ucm_file_kind { UCM_FILE_FOREIGN, UCM_FILE_RECORD, UCM_FILE_TEMPORARY };

struct ucm_file_name {
    enum ucm_file_kind kind;
    ucm_id key;
    uint32_t host; /* of a temporary file's writer */
};

struct ucm_file_name ucm_parse_file_name(const char *name);
/* -1 for a name that is no bucket's. */
int ucm_parse_bucket_name(const char *name);

/* Opens with O_CREAT, making the file's directory if it has gone. Returns the descriptor. */
int ucm_directory_create_file(const struct ucm_directory *directory, const struct ucm_path *path,
                              int flags);
/* Makes an empty file for a record to be written to, and returns its descriptor. Its first byte is
 * locked until that is closed, which tells it from what a killed writer left. */
int ucm_directory_create_temporary(const struct ucm_directory *directory, const ucm_id *key,
                                   struct ucm_path *path, bool *is_bucket_new);
/* Removes whatever is at the path. A directory that is not empty is only renamed. */
int ucm_clear_path(const struct ucm_path *path);

#endif
