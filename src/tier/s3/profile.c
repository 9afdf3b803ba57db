#include "tier/s3/profile.h"

#include "base/error.h"
#include "base/sys.h"
#include "base/util.h"

#include <fcntl.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#define MAX_FILE_BYTES UCM_MIB
#define BYTE_ORDER_MARK "\xEF\xBB\xBF"

#define FIELD(member) \
    offsetof(struct ucm_s3_profile, member), sizeof((struct ucm_s3_profile *)0)->member

static const struct field {
    const char *key, *variables[2];
    size_t offset, bytes;
} fields[] = {
    {"aws_access_key_id", {"AWS_ACCESS_KEY_ID"}, FIELD(keys.id)},
    {"aws_secret_access_key", {"AWS_SECRET_ACCESS_KEY"}, FIELD(keys.secret)},
    {"aws_session_token", {"AWS_SESSION_TOKEN"}, FIELD(keys.token)},
    {"region", {"AWS_REGION", "AWS_DEFAULT_REGION"}, FIELD(region)},
    {"endpoint_url", {"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"}, FIELD(endpoint)},
    {"ca_bundle", {"AWS_CA_BUNDLE"}, FIELD(ca_bundle)},
};

struct text {
    const char *start, *end;
};

static bool is_blank(char c)
{
    return c == ' ' || c == '\t' || c == '\r' || c == '\n';
}

static struct text trimmed(const char *start, const char *end)
{
    while (start < end && is_blank(*start))
        start++;
    while (start < end && is_blank(end[-1]))
        end--;
    return (struct text){start, end};
}

static size_t length_of(struct text text)
{
    return (size_t)(text.end - text.start);
}

static struct text unquoted(const char *start, const char *end)
{
    struct text text = trimmed(start, end);
    if (length_of(text) >= 2 && strchr("\"'", *text.start) && text.end[-1] == *text.start)
        return (struct text){text.start + 1, text.end - 1};
    return text;
}

static struct text without_comment(const char *line, const char *end)
{
    const char *at = line;
    while (at < end && !(strchr("#;", *at) && (at == line || is_blank(at[-1]))))
        at++;
    return trimmed(line, at);
}

static bool starts_profile(struct text heading, const char *name)
{
    const char *end = memchr(heading.start, ']', length_of(heading));
    if (!end)
        return false;
    struct text title = trimmed(heading.start + 1, end);
    size_t word = strlen("profile");
    if (length_of(title) > word && !strncmp(title.start, "profile", word) &&
        is_blank(title.start[word]))
        title = unquoted(title.start + word, title.end);
    return length_of(title) == strlen(name) && !strncmp(title.start, name, length_of(title));
}

static int set_field(const struct field *field, const char *source, struct text value,
                     struct ucm_s3_profile *profile)
{
    if (length_of(value) >= field->bytes)
        return UCM_FAIL(EINVAL, "%s is too long: it may have %zu bytes", source, field->bytes - 1);
    /* The keys enter a request's headers. */
    for (const char *at = value.start; at < value.end && field->offset < sizeof profile->keys; at++)
        if (*at <= ' ' || *at > '~')
            return UCM_FAIL(
                EINVAL, "%s has a space or a character that is not ASCII: copy it again", source);
    char *place = (char *)profile + field->offset;
    memcpy(place, value.start, length_of(value));
    place[length_of(value)] = '\0';
    return 0;
}

static int set_key(struct text key, struct text value, struct ucm_s3_profile *profile)
{
    for (const struct field *field = fields; field < fields + UCM_COUNT(fields); field++)
        if (length_of(key) == strlen(field->key) &&
            !strncasecmp(key.start, field->key, length_of(key)))
            return set_field(field, field->key, value, profile);
    return 0;
}

int ucm_s3_profile_set(const char *key, const char *value, struct ucm_s3_profile *profile)
{
    return set_key(trimmed(key, key + strlen(key)), trimmed(value, value + strlen(value)), profile);
}

int ucm_s3_profile_parse(const char *text, const char *name, struct ucm_s3_profile *profile)
{
    if (!strncmp(text, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)))
        text += strlen(BYTE_ORDER_MARK);
    bool is_ours = false;
    ptrdiff_t parent_indent = PTRDIFF_MAX; /* what is indented below "s3 =" belongs to that key */
    int rc = 0;
    for (const char *end; *text && rc == 0; text = *end ? end + 1 : end) {
        end = text + strcspn(text, "\r\n");
        struct text line = without_comment(text, end);
        if (length_of(line) > 0 && *line.start == '[') {
            is_ours = starts_profile(line, name);
            parent_indent = PTRDIFF_MAX;
            continue;
        }
        const char *sign = line.start + strcspn(line.start, "=:\r\n");
        if (!is_ours || sign >= line.end || line.start - text > parent_indent)
            continue;
        parent_indent = sign + 1 == line.end ? line.start - text : PTRDIFF_MAX;
        rc = set_key(trimmed(line.start, sign), unquoted(sign + 1, line.end), profile);
    }
    return rc;
}

static int read_text(const char *path, char *text)
{
    int fd = UCM_SYS(open, path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY), rc = fd;
    size_t bytes = 0;
    while (rc >= 0 && (rc = UCM_SYS(read, fd, text + bytes, MAX_FILE_BYTES - bytes)) > 0)
        bytes += (size_t)rc;
    if (fd >= 0)
        ucm_close(fd);
    if (rc < 0 && rc != -ENOENT && rc != -ENOTDIR)
        return UCM_FAIL(-rc, "%s", ucm_strerror(rc));
    if (bytes == MAX_FILE_BYTES || strlen(text) < bytes)
        return UCM_FAIL(EINVAL, "it is over 1 MiB or not UTF-8: save it as plain text");
    return 0;
}

static int read_file(const char *path, const char *name, struct ucm_s3_profile *profile)
{
    char *text = UCM_SYS_POINTER(calloc, MAX_FILE_BYTES + 1, 1), cause[256];
    if (!text)
        return UCM_OUT_OF_MEMORY();
    int rc = read_text(path, text);
    if (rc == 0)
        rc = ucm_s3_profile_parse(text, name, profile);
    free(text);
    if (rc == 0)
        return 0;
    snprintf(cause, sizeof cause, "%s", ucm_last_error());
    return UCM_FAIL(-rc, "S3: cannot read %s (%s)", path, cause);
}

/* Keys come as a set: a token from one place does not go with a secret from another. */
int ucm_s3_files_read(const struct ucm_s3_files *files, struct ucm_s3_profile *profile)
{
    memset(profile, 0, sizeof *profile);
    int rc = read_file(files->config, files->profile, profile);
    struct ucm_s3_keys from_config = profile->keys;
    memset(&profile->keys, 0, sizeof profile->keys);
    if (rc == 0)
        rc = read_file(files->credentials, files->profile, profile);
    if (!*profile->keys.id)
        profile->keys = from_config;
    return rc;
}

static struct text variable(const char *name)
{
    const char *value = name ? getenv(name) : NULL;
    if (!value)
        value = "";
    return trimmed(value, value + strlen(value));
}

bool ucm_s3_variables_have_keys(void)
{
    return length_of(variable("AWS_ACCESS_KEY_ID")) > 0 ||
           length_of(variable("AWS_SECRET_ACCESS_KEY")) > 0;
}

int ucm_s3_variables_read(struct ucm_s3_profile *profile)
{
    bool with_keys = ucm_s3_variables_have_keys();
    int rc = 0;
    if (with_keys)
        memset(&profile->keys, 0, sizeof profile->keys);
    for (const struct field *field = fields; field < fields + UCM_COUNT(fields) && !rc; field++) {
        const char *name = field->variables[length_of(variable(field->variables[0])) == 0];
        if (length_of(variable(name)) > 0 && (with_keys || field->offset >= sizeof profile->keys))
            rc = set_field(field, name, variable(name), profile);
    }
    return rc;
}

static void find_file(const char *name, const char *usual, char *path)
{
    const char *given = getenv(name), *home = getenv("HOME");
    if (!given || !*given)
        given = usual;
    bool is_at_home = home && !strncmp(given, "~/", 2);
    snprintf(path, PATH_MAX, "%s%s", is_at_home ? home : "", given + is_at_home);
}

void ucm_s3_files_find(struct ucm_s3_files *files)
{
    const char *name = getenv("AWS_PROFILE");
    snprintf(files->profile, sizeof files->profile, "%s", name && *name ? name : "default");
    find_file("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials", files->credentials);
    find_file("AWS_CONFIG_FILE", "~/.aws/config", files->config);
}
