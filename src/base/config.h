/* A store's settings, parsed and checked. */
#ifndef UCM_BASE_CONFIG_H
#define UCM_BASE_CONFIG_H

#include "base/log.h"
#include "ucm/store.h"

#include <sched.h>
#include <stdbool.h>

#define UCM_MAX_TIERS 4
#define UCM_MAX_DIRECTORIES 64
#define UCM_DERIVED UINT64_MAX /* a budget that was not given */

enum ucm_tier_kind { UCM_TIER_CACHE, UCM_TIER_POSIX, UCM_TIER_NFS, UCM_TIER_EMPTY };
enum ucm_device_kind { UCM_DEVICE_HOST, UCM_DEVICE_CUDA, UCM_DEVICE_NONE };

struct ucm_pipeline {
    enum ucm_tier_kind tiers[UCM_MAX_TIERS];
    size_t count;
};

struct ucm_directories {
    const char *paths[UCM_MAX_DIRECTORIES];
    size_t count;
};

struct ucm_disk_config {
    struct ucm_directories directories;
    uint64_t capacity; /* 0 is unlimited */
};

/* Its strings are borrowed from the settings. */
struct ucm_config {
    struct ucm_pipeline pipeline;
    struct ucm_disk_config posix, nfs;
    const char *cache_directory, *unique_id;
    uint64_t cache_capacity;
    enum ucm_device_kind device;
    unsigned device_id, timeout_ms, copy_threads, io_threads;
    bool io_direct, share_with_group;
    cpu_set_t cores;
};

int ucm_config_parse(const struct ucm_setting *settings, size_t count, struct ucm_config *config);

/* A store for lookups alone would only repeat what its workers print. */
static inline enum ucm_log_level ucm_start_up_level(const struct ucm_config *config)
{
    return config->device == UCM_DEVICE_NONE ? UCM_LOG_DEBUG : UCM_LOG_INFO;
}

const char *ucm_tier_kind_name(enum ucm_tier_kind kind);

/* Exported for the Python package alone, which names the nearest key to a misspelt one. */
UCM_API const char *ucm_private_setting_key(size_t index);

#endif
