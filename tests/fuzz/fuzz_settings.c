/* The first byte picks a key and the rest is its value. What is accepted is read again another way.
 */
#include "config/config.h"
#include "fuzz.h"

#include <ctype.h>
#include <strings.h>

static void drop_spaces(char *text)
{
    char *to = text;
    for (; *text; text++)
        if (!isspace((unsigned char)*text))
            *to++ = *text;
    *to = '\0';
}

static void check_pipeline(const struct ucm_pipeline *pipeline, const char *text)
{
    REQUIRE(pipeline->count >= 1 && pipeline->count <= UCM_MAX_TIERS);
    char names[UCM_MAX_TIERS * UCM_TIER_NAME_BYTES] = "";
    unsigned seen = 0;
    for (size_t i = 0, length = 0; i < pipeline->count; i++) {
        enum ucm_tier_kind kind = pipeline->stages[i].kind;
        REQUIRE(kind == UCM_TIER_MODULE || !(seen >> kind & 1));
        REQUIRE(kind != UCM_TIER_CACHE || i == 0);
        REQUIRE(kind != UCM_TIER_EMPTY || i == pipeline->count - 1);
        seen |= 1U << kind;
        length += (size_t)snprintf(names + length, sizeof names - length, "%s%s", i ? "|" : "",
                                   pipeline->stages[i].name);
    }
    REQUIRE(strcasecmp(names, text) == 0);
}

static void check_size(uint64_t bytes, char *text)
{
    REQUIRE(bytes == 0 || (bytes >= UCM_MIB && bytes <= UINT64_C(1) << 60));
    char *unit = text + strspn(text, "0123456789.");
    double scale = *unit ? 1 : (double)UCM_GIB;
    const char *prefixes = "kmgtp", *prefix = *unit ? strchr(prefixes, tolower(*unit)) : NULL;
    for (const char *each = prefixes; prefix && each <= prefix; each++)
        scale *= tolower(unit[1]) == 'i' ? 1024 : 1000;
    *unit = '\0';
    double expected = strtod(text, NULL) * scale;
    REQUIRE((double)bytes >= expected * 0.999999 - 1 && (double)bytes <= expected * 1.000001);
}

static void check_whole(unsigned value, unsigned least, unsigned most, const char *text)
{
    REQUIRE(value >= least && value <= most);
    double expected = strtod(text, NULL);
    REQUIRE(value > expected - 1e-6 && value < expected + 1e-6);
}

static void check_value(const struct ucm_config *config, const char *key, char *text)
{
    drop_spaces(text);
    if (strcmp(key, "store_pipeline") == 0)
        check_pipeline(&config->pipeline, text);
    else if (strcmp(key, "posix_capacity_gb") == 0)
        check_size(config->disks[UCM_TIER_POSIX].capacity, text);
    else if (strcmp(key, "cache_buffer_capacity_gb") == 0)
        check_size(config->cache_capacity == UCM_DERIVED ? 0 : config->cache_capacity, text);
    else if (strcmp(key, "timeout_ms") == 0)
        check_whole(config->timeout_ms, 1, 86400000, text);
    else if (strcmp(key, "cache_stream_number") == 0)
        check_whole(config->copy_threads, 1, 512, text);
    else if (strcmp(key, "device_id") == 0)
        check_whole(config->device_id, 0, 1023, text);
    else if (strcmp(key, "io_direct") == 0)
        REQUIRE(config->io_direct == (strchr("tTyY1", *text) || strcasecmp(text, "on") == 0));
    else if (strcmp(key, "cpu_affinity_cores") == 0)
        REQUIRE(CPU_ISSET((size_t)(strtod(text, NULL) + 0.5), &config->cores));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct input input = {data, size};
    size_t keys = 1;
    while (ucm_private_setting_key(keys))
        keys++;
    const char *key = ucm_private_setting_key(take(&input, 1) % keys);
    char *text = take_text(&input);
    struct ucm_setting settings[] = {{"nfs_storage_backends", "/nfs"}, {key, text}};
    struct ucm_config config;
    int rc = ucm_config_parse(settings, UCM_COUNT(settings), &config);
    if (rc == 0)
        check_value(&config, key, text);
    else
        REQUIRE(rc == -EINVAL && strstr(ucm_last_error(), key) &&
                strstr(ucm_last_error(), ": give "));
    free(text);
    return 0;
}
