#include "config/config.h"
#include "base/arguments.h"

#include "base/error.h"
#include "base/sys.h"
#include "base/util.h"

#include <ctype.h>
#include <stdlib.h>
#include <strings.h>

#define MAX_VALUE_BYTES 3072 /* leaves room for our own names within PATH_MAX */
#define MAX_THREADS 512
#define MAX_TIMEOUT_MS 86400000
#define MAX_AGE_SECONDS (3650 * 86400)

static const char *const tier_names[] = {"Posix", "NFS",    "DS3FS", "Cache",
                                         "S3",    "Valkey", "Empty", "Mooncake"};
static const char *const device_names[] = {"host", "cuda", "none"};

const char *ucm_tier_kind_name(enum ucm_tier_kind kind)
{
    return tier_names[kind];
}

bool ucm_is_key_of(const char *tier_name, const char *key)
{
    size_t length = strlen(tier_name);
    return strncasecmp(key, tier_name, length) == 0 && key[length] == '_';
}

static const char *skip_spaces(const char *text)
{
    while (isspace((unsigned char)*text))
        text++;
    return text;
}

/* The index of the word in text[0..length), whatever its case and the spaces around it, or -1. */
static int find_word(const char *const *words, size_t count, const char *text, size_t length)
{
    for (; length > 0 && isspace((unsigned char)*text); length--)
        text++;
    while (length > 0 && isspace((unsigned char)text[length - 1]))
        length--;
    for (size_t i = 0; i < count; i++)
        if (strlen(words[i]) == length && strncasecmp(words[i], text, length) == 0)
            return (int)i;
    return -1;
}

static bool has_tier(const struct ucm_pipeline *pipeline, enum ucm_tier_kind kind)
{
    for (size_t i = 0; i < pipeline->count; i++)
        if (pipeline->stages[i].kind == kind)
            return true;
    return false;
}

/* Returns where the name and the spaces after it end, or NULL. It may become a file's name. */
static const char *read_stage(const char *text, struct ucm_stage *stage)
{
    text = skip_spaces(text);
    size_t length = 0;
    while (isalnum((unsigned char)text[length]) || text[length] == '_')
        length++;
    if (length == 0 || length >= sizeof stage->name)
        return NULL;
    int known = find_word(tier_names, UCM_COUNT(tier_names), text, length);
    *stage = (struct ucm_stage){.kind = known < 0 ? UCM_TIER_MODULE : (enum ucm_tier_kind)known};
    memcpy(stage->name, known < 0 ? text : tier_names[known], length);
    return skip_spaces(text + length);
}

/* Each parser returns NULL, or what it expected instead. */

static const char *parse_pipeline(const char *text, void *field)
{
    struct ucm_pipeline *pipeline = field;
    pipeline->count = 0;
    for (;; text++) {
        struct ucm_stage stage;
        text = read_stage(text, &stage);
        if (!text || (*text != '|' && *text != '\0'))
            return "tiers from " UCM_TIER_NAMES ", joined as in Cache|Posix";
        for (size_t i = 0; i < pipeline->count; i++)
            if (strcasecmp(pipeline->stages[i].name, stage.name) == 0)
                return "each tier once";
        if (stage.kind == UCM_TIER_CACHE && pipeline->count > 0)
            return "Cache first";
        if (has_tier(pipeline, UCM_TIER_EMPTY))
            return "Empty last";
        if (pipeline->count == UCM_MAX_TIERS)
            return "four tiers at most";
        pipeline->stages[pipeline->count++] = stage;
        if (*text == '\0')
            return NULL;
    }
}

/* Not strtod, which follows the host program's locale. */
static const char *read_decimal(const char *text, double *value)
{
    const char *start = text;
    for (*value = 0; isdigit((unsigned char)*text); text++)
        *value = *value * 10 + (*text - '0');
    if (*text == '.' && isdigit((unsigned char)text[1])) {
        double scale = 1;
        for (text++; isdigit((unsigned char)*text); text++) {
            scale /= 10;
            *value += (*text - '0') * scale;
        }
    }
    return text == start ? NULL : text;
}

double ucm_private_parse_size(const char *text, double bare_unit)
{
    static const char *const units[] = {"",   "B",   "KB", "KiB", "MB", "MiB",
                                        "GB", "GiB", "TB", "TiB", "PB", "PiB"};
    const double scales[] = {bare_unit, 1,      1e3,  0x1p10, 1e6,  0x1p20,
                             1e9,       0x1p30, 1e12, 0x1p40, 1e15, 0x1p50};
    double number;
    const char *rest = read_decimal(skip_spaces(text), &number);
    int unit = rest ? find_word(units, UCM_COUNT(units), rest, strlen(rest)) : -1;
    return unit < 0 ? -1 : number * scales[unit];
}

static const char *parse_size(const char *text, void *field)
{
    double bytes = ucm_private_parse_size(text, 0x1p30);
    if (bytes < 0)
        return "a number of GiB, or a size such as 512MiB or 2TB";
    if (bytes > 0x1p60 || (bytes > 0 && bytes < 0x1p20))
        return "a size from 1MiB to 1024PiB";
    *(uint64_t *)field = (uint64_t)bytes;
    return NULL;
}

double ucm_private_parse_seconds(const char *text)
{
    static const char *const units[] = {"", "s", "m", "min", "h", "d", "w"};
    const double scales[] = {1, 1, 60, 60, 3600, 86400, 604800};
    double number;
    const char *rest = read_decimal(skip_spaces(text), &number);
    int unit = rest ? find_word(units, UCM_COUNT(units), rest, strlen(rest)) : -1;
    return unit < 0 ? -1 : number * scales[unit];
}

static const char *parse_age(const char *text, void *field)
{
    double seconds = ucm_private_parse_seconds(text);
    if (seconds < 1 || seconds > MAX_AGE_SECONDS)
        return "a time from 1s to 3650d, such as 90m, 12h or 30d";
    *(int64_t *)field = (int64_t)(seconds * 1e9);
    return NULL;
}

static const char *parse_share(const char *text, void *field)
{
    double share;
    const char *rest = read_decimal(skip_spaces(text), &share);
    if (rest && *rest == '%') {
        share /= 100;
        rest = skip_spaces(rest + 1);
    }
    if (!rest || *rest || share <= 0 || share > 1)
        return "a share above 0 and up to 1, such as 0.25 or 25%";
    *(double *)field = share < 1 ? share : 0;
    return NULL;
}

static const char *read_whole(const char *text, unsigned most, unsigned *out)
{
    double value;
    const char *rest = read_decimal(skip_spaces(text), &value);
    if (!rest || value > most || value != (double)(unsigned)value)
        return NULL;
    *out = (unsigned)value;
    return skip_spaces(rest);
}

static bool is_whole(const char *text, unsigned least, unsigned most, unsigned *out)
{
    const char *rest = read_whole(text, most, out);
    return rest && *rest == '\0' && *out >= least;
}

static const char *parse_threads(const char *text, void *field)
{
    return is_whole(text, 1, MAX_THREADS, field) ? NULL : "a whole number from 1 to 512";
}

static const char *parse_timeout(const char *text, void *field)
{
    return is_whole(text, 1, MAX_TIMEOUT_MS, field) ? NULL : "milliseconds, from 1 to 86400000";
}

static const char *parse_ordinal(const char *text, void *field)
{
    return is_whole(text, 0, 1023, field) ? NULL : "a whole number from 0 to 1023";
}

static const char *parse_cores(const char *text, void *field)
{
    cpu_set_t *cores = field;
    for (;; text++) {
        unsigned first = 0;
        text = read_whole(text, CPU_SETSIZE - 1, &first);
        unsigned last = first;
        if (text && *text == '-')
            text = read_whole(text + 1, CPU_SETSIZE - 1, &last);
        if (!text || last < first || (*text != ',' && *text != '\0'))
            return "core numbers such as 0,2,4-7";
        for (unsigned core = first; core <= last; core++)
            CPU_SET(core, cores);
        if (*text == '\0')
            return NULL;
    }
}

static const char *parse_flag(const char *text, void *field)
{
    static const char *const words[] = {"false", "true", "no", "yes", "off", "on", "0", "1"};
    int word = find_word(words, UCM_COUNT(words), text, strlen(text));
    *(bool *)field = word % 2 == 1;
    return word < 0 ? "true or false" : NULL;
}

static const char *parse_device(const char *text, void *field)
{
    int kind = find_word(device_names, UCM_COUNT(device_names), text, strlen(text));
    if (kind < 0)
        return "host, cuda or none";
    *(enum ucm_device_kind *)field = (enum ucm_device_kind)kind;
    return NULL;
}

static const char *parse_addressing(const char *text, void *field)
{
    static const char *const words[] = {"auto", "path", "virtual"};
    int word = find_word(words, UCM_COUNT(words), text, strlen(text));
    if (word < 0)
        return "auto, path or virtual";
    *(enum ucm_s3_addressing *)field = (enum ucm_s3_addressing)word;
    return NULL;
}

static const char *parse_compression(const char *text, void *field)
{
    static const char *const words[UCM_CODECS] = {"none", "lossless", "int8", "k6v4"};
    int word = find_word(words, UCM_COUNT(words), text, strlen(text));
    bool is_on = false;
    if (word < 0 && parse_flag(text, &is_on)) /* YAML reads `off` as false */
        return "lossless, none, int8 or k6v4";
    *(enum ucm_codec *)field = word >= 0 ? (enum ucm_codec)word
                               : is_on   ? UCM_CODEC_LOSSLESS
                                         : UCM_CODEC_RAW;
    return NULL;
}

static const char *parse_text(const char *text, void *field)
{
    *(const char **)field = text;
    return *text ? NULL : "some text";
}

static const char *parse_directory(const char *text, void *field)
{
    struct ucm_directories *directories = field;
    if (directories->count == UCM_MAX_DIRECTORIES)
        return "64 directories at most";
    directories->paths[directories->count++] = text;
    return *text ? NULL : "a directory";
}

static const struct key {
    const char *name;
    const char *(*parse)(const char *text, void *field);
    size_t offset;
} keys[] = {
#define FIELD(member) offsetof(struct ucm_config, member)
    {"store_pipeline", parse_pipeline, FIELD(pipeline)},
    {"storage_backends", parse_directory, FIELD(disks[UCM_TIER_POSIX].directories)},
    {"posix_capacity_gb", parse_size, FIELD(disks[UCM_TIER_POSIX].capacity)},
    {"posix_daily_write_gb", parse_size, FIELD(disks[UCM_TIER_POSIX].daily_writes)},
    {"nfs_storage_backends", parse_directory, FIELD(disks[UCM_TIER_NFS].directories)},
    {"nfs_capacity_gb", parse_size, FIELD(disks[UCM_TIER_NFS].capacity)},
    {"nfs_daily_write_gb", parse_size, FIELD(disks[UCM_TIER_NFS].daily_writes)},
    {"ds3fs_storage_backends", parse_directory, FIELD(disks[UCM_TIER_DS3FS].directories)},
    {"ds3fs_capacity_gb", parse_size, FIELD(disks[UCM_TIER_DS3FS].capacity)},
    {"ds3fs_daily_write_gb", parse_size, FIELD(disks[UCM_TIER_DS3FS].daily_writes)},
    {"s3_url", parse_text, FIELD(s3.url)},
    {"s3_endpoint", parse_text, FIELD(s3.endpoint)},
    {"s3_region", parse_text, FIELD(s3.region)},
    {"s3_addressing", parse_addressing, FIELD(s3.addressing)},
    {"valkey_url", parse_text, FIELD(valkey.url)},
    {"valkey_prefix", parse_text, FIELD(valkey.prefix)},
    {"valkey_username", parse_text, FIELD(valkey.username)},
    {"valkey_password_file", parse_text, FIELD(valkey.password_file)},
    {"valkey_ca_file", parse_text, FIELD(valkey.ca_file)},
    {"valkey_cert_file", parse_text, FIELD(valkey.cert_file)},
    {"valkey_key_file", parse_text, FIELD(valkey.key_file)},
    {"tier_directory", parse_text, FIELD(tier_directory)},
    {"compression", parse_compression, FIELD(compression)},
    {"encryption_key_file", parse_text, FIELD(encryption_key_file)},
    {"max_age", parse_age, FIELD(max_age_ns)},
    {"tenant_quota", parse_share, FIELD(tenant_quota)},
    {"io_direct", parse_flag, FIELD(io_direct)},
    {"posix_data_trans_concurrency", parse_threads, FIELD(io_threads)},
    {"cache_buffer_capacity_gb", parse_size, FIELD(cache_capacity)},
    {"cache_directory", parse_text, FIELD(cache_directory)},
    {"cache_persist", parse_flag, FIELD(cache_persist)},
    {"cache_stream_number", parse_threads, FIELD(copy_threads)},
    {"unique_id", parse_text, FIELD(unique_id)},
    {"share_with_group", parse_flag, FIELD(share_with_group)},
    {"timeout_ms", parse_timeout, FIELD(timeout_ms)},
    {"cpu_affinity_cores", parse_cores, FIELD(cores)},
    {"device", parse_device, FIELD(device)},
    {"device_id", parse_ordinal, FIELD(device_id)},
    {"bridge_tier", parse_text, FIELD(bridge_tier)},
    {"bridge_id", parse_text, FIELD(bridge_id)},
};
#define PRIVATE_KEYS 2 /* the last */

const char *ucm_private_setting_key(size_t index)
{
    return index < UCM_COUNT(keys) - PRIVATE_KEYS ? keys[index].name : NULL;
}

static const struct key *find_key(const char *name)
{
    for (const struct key *key = keys; key < keys + UCM_COUNT(keys); key++)
        if (strcmp(key->name, name) == 0)
            return key;
    return NULL;
}

static int apply(const struct ucm_setting *setting, struct ucm_config *config)
{
    if (!setting->key || !setting->value)
        return UCM_FAIL(EINVAL, "a setting has a NULL key or value");
    const struct key *key = find_key(setting->key);
    if (!key)
        return 0;
    const char *expected = strnlen(setting->value, MAX_VALUE_BYTES + 1) > MAX_VALUE_BYTES
                               ? "3072 bytes at most"
                               : key->parse(setting->value, (char *)config + key->offset);
    if (expected && ucm_is_key_of("valkey", key->name)) /* it may have a password */
        return UCM_FAIL(EINVAL, "%s is empty or too long: give %s", key->name, expected);
    if (expected)
        return UCM_FAIL(EINVAL, "%s is '%.200s': give %s", key->name, setting->value, expected);
    return 0;
}

static int check_key(const struct ucm_pipeline *pipeline, const char *name)
{
    for (size_t i = 0; i < pipeline->count; i++)
        if (pipeline->stages[i].kind == UCM_TIER_MODULE &&
            ucm_is_key_of(pipeline->stages[i].name, name))
            return 0;
    if (find_key(name))
        return 0;
    return UCM_FAIL(EINVAL, "unknown setting '%.200s': see docs/reference/settings.md", name);
}

/* An s3:// address among the directories of key is S3's. *url_key follows where it came from. */
static int take_s3_url(struct ucm_config *config, const char *key,
                       struct ucm_directories *directories, const char **url_key)
{
    size_t kept = 0;
    for (size_t i = 0; i < directories->count; i++) {
        const char *path = directories->paths[i];
        if (strncasecmp(path, "s3://", 5) != 0) {
            directories->paths[kept++] = path;
            continue;
        }
        if (*config->s3.url && strcmp(config->s3.url, path) != 0)
            return UCM_FAIL(EINVAL, "%s names a second bucket, after that in %s: give one", key,
                            *url_key);
        config->s3.url = path;
        *url_key = key;
    }
    directories->count = kept;
    return 0;
}

static bool keeps_below(const struct ucm_pipeline *pipeline)
{
    return pipeline->stages[pipeline->count - 1].kind != UCM_TIER_CACHE &&
           !has_tier(pipeline, UCM_TIER_EMPTY);
}

/* Upstream's guides also call DS3FS an S3 store. */
static int assign_bucket(struct ucm_config *config)
{
    struct ucm_pipeline *pipeline = &config->pipeline;
    struct ucm_directories *shared = &config->disks[UCM_TIER_POSIX].directories;
    struct ucm_directories *own = &config->disks[UCM_TIER_DS3FS].directories;
    const char *url_key = "s3_url";
    int rc = take_s3_url(config, "storage_backends", shared, &url_key);
    if (rc < 0 || (rc = take_s3_url(config, "ds3fs_storage_backends", own, &url_key)) < 0)
        return rc;
    bool is_unclaimed = *config->s3.url && !has_tier(pipeline, UCM_TIER_S3);
    bool has_directory =
        own->count > 0 || (shared->count > 0 && !has_tier(pipeline, UCM_TIER_POSIX));
    for (size_t i = 0; i < pipeline->count && is_unclaimed && !has_directory; i++)
        if (pipeline->stages[i].kind == UCM_TIER_DS3FS)
            pipeline->stages[i] = (struct ucm_stage){UCM_TIER_S3, "S3"};
    if (*config->s3.url && keeps_below(pipeline) && !has_tier(pipeline, UCM_TIER_S3))
        return UCM_FAIL(
            EINVAL, "%s names a bucket, but no tier takes it: give S3 a place in store_pipeline",
            url_key);
    return 0;
}

static int check_valkey_has_a_place(const struct ucm_config *config)
{
    if (*config->valkey.url && keeps_below(&config->pipeline) &&
        !has_tier(&config->pipeline, UCM_TIER_VALKEY))
        return UCM_FAIL(EINVAL, "valkey_url names a server, but no tier takes it: give Valkey a "
                                "place in store_pipeline");
    return 0;
}

/* The first tier of files takes Posix's keys, as upstream's configs expect, unless Posix is there
 * to do so. Any other needs its own. */
static int assign_directories(struct ucm_config *config)
{
    const struct ucm_disk_config *shared = &config->disks[UCM_TIER_POSIX];
    bool is_taken = has_tier(&config->pipeline, UCM_TIER_POSIX);
    for (size_t i = 0; i < config->pipeline.count; i++) {
        enum ucm_tier_kind kind = config->pipeline.stages[i].kind;
        if (kind != UCM_TIER_NFS && kind != UCM_TIER_DS3FS)
            continue;
        struct ucm_disk_config *disk = &config->disks[kind];
        if (is_taken && disk->directories.count == 0)
            return UCM_FAIL(EINVAL,
                            "store_pipeline has several tiers of files: give %s a directory of "
                            "its own in %s_storage_backends",
                            tier_names[kind], kind == UCM_TIER_NFS ? "nfs" : "ds3fs");
        if (disk->directories.count == 0)
            disk->directories = shared->directories;
        if (!is_taken && disk->capacity == UCM_DERIVED)
            disk->capacity = shared->capacity;
        if (!is_taken && disk->daily_writes == 0)
            disk->daily_writes = shared->daily_writes;
        is_taken = true;
    }
    return 0;
}

static bool has_remote_tier(const struct ucm_pipeline *pipeline)
{
    size_t local = 0;
    for (size_t i = 0; i < pipeline->count; i++) {
        enum ucm_tier_kind kind = pipeline->stages[i].kind;
        local += kind == UCM_TIER_CACHE || kind == UCM_TIER_POSIX || kind == UCM_TIER_EMPTY;
    }
    return local < pipeline->count;
}

static unsigned default_copy_threads(const struct ucm_config *config)
{
    cpu_set_t cores = config->cores;
    if (CPU_COUNT(&cores) == 0)
        UCM_SYS(sched_getaffinity, 0, sizeof cores, &cores);
    /* It takes that many cores to checksum a dump at the speed of a GPU's link. */
    unsigned most = config->device == UCM_DEVICE_CUDA ? 12 : 8;
    return (unsigned)ucm_min(ucm_max((uint64_t)CPU_COUNT(&cores), 1), most);
}

int ucm_config_parse(const struct ucm_setting *settings, size_t count, struct ucm_config *config)
{
    if (!UCM_VALID_ARRAY(settings, count))
        return UCM_FAIL(EINVAL, "settings is NULL or misaligned, but its count is %zu", count);
    *config = (struct ucm_config){
        .pipeline = {{{UCM_TIER_CACHE, "Cache"}, {UCM_TIER_POSIX, "Posix"}}, 2},
        .settings = settings,
        .setting_count = count,
        .disks = {{.capacity = UCM_DERIVED}, {.capacity = UCM_DERIVED}, {.capacity = UCM_DERIVED}},
        .s3 = {.url = "", .endpoint = "", .region = ""},
        .valkey = {"", "ucm", "", "", "", "", ""},
        .cache_capacity = UCM_DERIVED,
        .cache_directory = "/dev/shm",
        .unique_id = "",
        .tier_directory = "",
        .encryption_key_file = "",
        .bridge_tier = "",
        .bridge_id = "",
        .compression = UCM_CODEC_LOSSLESS,
        .timeout_ms = 30000,
    };
    int rc = 0;
    for (size_t i = 0; i < count && rc == 0; i++)
        rc = apply(&settings[i], config);
    for (size_t i = 0; i < config->pipeline.count; i++) {
        struct ucm_stage *stage = &config->pipeline.stages[i];
        if (stage->kind == UCM_TIER_MODULE && strcasecmp(stage->name, config->bridge_tier) == 0)
            stage->kind = UCM_TIER_BRIDGE;
    }
    for (size_t i = 0; i < count && rc == 0; i++)
        rc = check_key(&config->pipeline, settings[i].key);
    if (rc < 0 || (rc = assign_bucket(config)) < 0 || (rc = check_valkey_has_a_place(config)) < 0)
        return rc;
    if (config->cache_capacity == 0) /* as upstream reads it */
        config->cache_capacity = UCM_DERIVED;
    if (config->copy_threads == 0)
        config->copy_threads = default_copy_threads(config);
    if (config->io_threads == 0) /* round trips need more reads in flight */
        config->io_threads = has_remote_tier(&config->pipeline) ? 32 : 8;
    return assign_directories(config);
}
