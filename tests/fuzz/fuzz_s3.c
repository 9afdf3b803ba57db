/* What S3 reads other than records: the credentials file, addresses, and a server's headers. */
#include "fuzz.h"
#include "tier/s3/response.h"

#define WORD "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_"

static bool is_made_of(const char *text, const char *characters)
{
    return text[strspn(text, characters)] == '\0';
}

static bool fits_in_a_header(const char *text)
{
    while (*text > ' ' && *text <= '~')
        text++;
    return *text == '\0';
}

static void check_profile(const char *start, const char *text)
{
    static struct ucm_s3_profile profile;
    memset(&profile, 0, sizeof profile);
    char *file = NULL;
    REQUIRE(asprintf(&file, "%s%s", start, text) >= 0);
    int rc = ucm_s3_profile_parse(file, "kv", &profile);
    REQUIRE(rc == 0 || rc == -EINVAL);
    REQUIRE(fits_in_a_header(profile.keys.id) && fits_in_a_header(profile.keys.token));
    REQUIRE(strstr(file, profile.keys.token) && (strstr(file, "kv") || !*profile.keys.token));
    free(file);
}

static void check_address(const char *url, const char *endpoint, uint64_t addressing)
{
    static const struct ucm_s3_profile profile;
    struct ucm_s3_config config = {url, endpoint, "", (enum ucm_s3_addressing)(addressing % 3)};
    struct ucm_s3_address address;
    int rc = ucm_s3_address_parse(&config, &profile, &address);
    REQUIRE(rc == 0 || rc == -EINVAL);
    if (rc < 0)
        return;
    REQUIRE(is_made_of(address.host, WORD ".:[]") && is_made_of(address.path, WORD "./~%"));
    REQUIRE(strcmp(address.path + strlen(address.path) - 8, "/ucm-v1/") == 0);
}

static void check_response(const char *text)
{
    static const char *const starts[] = {
        "", "HTTP/1.1 ", "ETag:", "Content-Range:", "x-amz-bucket-region:", "<Code>", "<Region>"};
    for (size_t i = 0; i < UCM_COUNT(starts); i++) {
        struct ucm_s3_response response = {.status = UCM_S3_PARTIAL};
        char *line = NULL;
        REQUIRE(asprintf(&line, "%s%s", starts[i], text) >= 0);
        ucm_s3_response_add_header(&response, line);
        ucm_s3_response_add_error(&response, line);
        REQUIRE(is_made_of(response.code, WORD) && is_made_of(response.region, WORD));
        free(line);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct input input = {data, size};
    uint64_t addressing = take(&input, 1);
    char *text = take_text(&input), *url = NULL, *endpoint = NULL;
    check_profile("", text);
    check_profile("[profile kv]\naws_session_token", text);
    REQUIRE(asprintf(&url, "s3://%s", text) >= 0 && asprintf(&endpoint, "http://%s", text) >= 0);
    check_address(url, "", addressing);
    check_address("s3://bucket", endpoint, addressing);
    check_response(text);
    free(endpoint);
    free(url);
    free(text);
    return 0;
}
