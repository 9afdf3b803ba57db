/* A store's settings, parsed and checked. */
#ifndef UCM_CONFIG_CONFIG_H
#define UCM_CONFIG_CONFIG_H

#include "base/log.h"
#include "codec/tile.h"

#include <sched.h>
#include <stdbool.h>

#define UCM_MAX_TIERS 4
#define UCM_MAX_DIRECTORIES 64
#define UCM_DERIVED UINT64_MAX /* a budget that was not given */

#define UCM_TIER_NAME_BYTES 64
#define UCM_TIER_NAMES "Cache, Posix, NFS, DS3FS, S3, Valkey, Mooncake and Empty"

enum ucm_tier_kind {
    UCM_TIER_POSIX,
    UCM_TIER_NFS,
    UCM_TIER_DS3FS,
    UCM_DISK_KINDS,
    UCM_TIER_CACHE = UCM_DISK_KINDS,
    UCM_TIER_S3,
    UCM_TIER_VALKEY,
    UCM_TIER_EMPTY,
    UCM_TIER_BRIDGE, /* Mooncake, or the one that `bridge_tier` names */
    UCM_TIER_MODULE,
};
enum ucm_s3_addressing { UCM_S3_AUTO, UCM_S3_PATH, UCM_S3_VIRTUAL };
enum ucm_device_kind { UCM_DEVICE_HOST, UCM_DEVICE_CUDA, UCM_DEVICE_NONE };

struct ucm_stage {
    enum ucm_tier_kind kind;
    char name[UCM_TIER_NAME_BYTES];
};

struct ucm_pipeline {
    struct ucm_stage stages[UCM_MAX_TIERS];
    size_t count;
};

struct ucm_directories {
    const char *paths[UCM_MAX_DIRECTORIES];
    size_t count;
};

struct ucm_disk_config {
    struct ucm_directories directories;
    uint64_t capacity, daily_writes; /* 0 is unlimited */
};

/* Text that was not given is empty. */
struct ucm_s3_config {
    const char *url, *endpoint, *region;
    enum ucm_s3_addressing addressing;
};

/* The same. */
struct ucm_valkey_config {
    const char *url, *prefix, *username, *password_file, *ca_file, *cert_file, *key_file;
};

/* Its strings are borrowed from the settings. */
struct ucm_config {
    struct ucm_pipeline pipeline;
    const struct ucm_setting *settings;
    size_t setting_count;
    struct ucm_disk_config disks[UCM_DISK_KINDS];
    struct ucm_s3_config s3;
    struct ucm_valkey_config valkey;
    const char *cache_directory, *unique_id, *tier_directory, *encryption_key_file;
    const char *bridge_tier, *bridge_id; /* the Python package's own */
    uint64_t cache_capacity;
    enum ucm_codec compression;
    int64_t max_age_ns;  /* 0: no limit */
    double tenant_quota; /* a share of each tier; 0: none */
    enum ucm_device_kind device;
    unsigned device_id, timeout_ms, copy_threads, io_threads;
    bool io_direct, share_with_group, cache_persist;
    cpu_set_t cores;
};

int ucm_config_parse(const struct ucm_setting *settings, size_t count, struct ucm_config *config);

/* A store for lookups alone would only repeat what its workers print. */
static inline enum ucm_log_level ucm_start_up_level(const struct ucm_config *config)
{
    return config->device == UCM_DEVICE_NONE ? UCM_LOG_DEBUG : UCM_LOG_INFO;
}

const char *ucm_tier_kind_name(enum ucm_tier_kind kind);
/* Whether a key starts with the tier's name and an underscore. */
bool ucm_is_key_of(const char *tier_name, const char *key);

#endif
