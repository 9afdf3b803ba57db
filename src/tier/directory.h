/* Where Posix keeps its files. docs/formats.md shows the tree. */
#ifndef UCM_TIER_DIRECTORY_H
#define UCM_TIER_DIRECTORY_H

#include "tier/tier.h"

#include <sys/types.h>

#define UCM_FAN_OUT 4096
#define UCM_TEMPORARY_SUFFIX ".tmp"

struct ucm_directory {
    /* Usually mounts of one file system. Each serves a fixed share of the buckets. */
    char *roots[UCM_MAX_DIRECTORIES];
    size_t root_count;
    mode_t file_mode, directory_mode;
};

struct ucm_path {
    char text[PATH_MAX];
};

/* Fails only if a root neither exists nor can be made. */
int ucm_directory_open(struct ucm_directory *directory, const struct ucm_directories *given,
                       bool for_group);
void ucm_directory_close(struct ucm_directory *directory);

unsigned ucm_bucket_of(const ucm_id *key);
void ucm_bucket_path(const struct ucm_directory *directory, unsigned bucket, struct ucm_path *path);
void ucm_record_path(const struct ucm_directory *directory, const ucm_id *key,
                     struct ucm_path *path);
/* What follows the key in a file's name, or NULL if the name is not one of ours. */
const char *ucm_parse_record_name(const char *name, ucm_id *key);

/* Opens with O_CREAT, making the file's directory if it has gone. Returns the descriptor. */
int ucm_directory_create_file(const struct ucm_directory *directory, const struct ucm_path *path,
                              int flags);

#endif
