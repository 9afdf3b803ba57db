#include "tier/s3/sign.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/sys.h"
#include "base/util.h"

#include <openssl/evp.h>
#include <openssl/hmac.h>

#define ALGORITHM "AWS4-HMAC-SHA256"
#define PAYLOAD "UNSIGNED-PAYLOAD"
#define PAYLOAD_LINE "x-amz-content-sha256:" PAYLOAD
#define HEADERS "host;x-amz-content-sha256;x-amz-date"
#define DIGEST_BYTES 32

struct digest {
    uint8_t bytes[DIGEST_BYTES];
};

struct digest_text {
    char text[2 * DIGEST_BYTES + 1];
};

static struct digest_text in_hex(const struct digest *digest)
{
    struct digest_text hex = {{0}};
    for (size_t i = 0; i < DIGEST_BYTES; i++) {
        hex.text[2 * i] = "0123456789abcdef"[digest->bytes[i] >> 4];
        hex.text[2 * i + 1] = "0123456789abcdef"[digest->bytes[i] & 15];
    }
    return hex;
}

static bool hmac(const void *key, size_t key_bytes, const char *text, struct digest *out)
{
    return UCM_SYS_POINTER(HMAC, EVP_sha256(), key, (int)key_bytes, (const uint8_t *)text,
                           strlen(text), out->bytes, NULL) != NULL;
}

static bool sign(const char *secret, const char *day, const char *region, const char *to_sign,
                 struct digest *out)
{
    char first_key[UCM_S3_KEY_BYTES + 4];
    snprintf(first_key, sizeof first_key, "AWS4%s", secret);
    bool ok = hmac(first_key, strlen(first_key), day, out);
    const char *steps[] = {region, "s3", "aws4_request", to_sign};
    for (size_t i = 0; i < UCM_COUNT(steps) && ok; i++) {
        struct digest key = *out;
        ok = hmac(&key, sizeof key, steps[i], out);
    }
    return ok;
}

int ucm_s3_sign(const struct ucm_s3_address *address, const struct ucm_s3_keys *keys,
                const char *method, const char *path, const char *query,
                struct ucm_s3_signature *signature, const char **lines)
{
    time_t now = ucm_wall_time() / UCM_SECOND;
    struct tm utc;
    char moment[20], day[12], scope[128], to_sign[256];
    if (!UCM_SYS_POINTER(gmtime_r, &now, &utc))
        return UCM_FAIL(EIO, "the system gives no date");
    strftime(moment, sizeof moment, "%Y%m%dT%H%M%SZ", &utc);
    strftime(day, sizeof day, "%Y%m%d", &utc);
    snprintf(scope, sizeof scope, "%s/%s/s3/aws4_request", day, address->region);

    bool has_token = *keys->token;
    const char *headers = has_token ? HEADERS ";x-amz-security-token" : HEADERS;
    snprintf(signature->host, sizeof signature->host, "host:%s", address->host);
    snprintf(signature->date, sizeof signature->date, "x-amz-date:%s", moment);
    snprintf(signature->token, sizeof signature->token, "x-amz-security-token:%s", keys->token);

    char canonical[sizeof *signature + UCM_S3_PATH_BYTES + UCM_S3_QUERY_BYTES + 256];
    snprintf(canonical, sizeof canonical,
             "%s\n%s\n%s\n%s\n" PAYLOAD_LINE "\n%s\n%s%s\n%s\n" PAYLOAD, method, path, query,
             signature->host, signature->date, has_token ? signature->token : "",
             has_token ? "\n" : "", headers);
    struct digest digest = {{0}};
    bool ok = EVP_Digest(canonical, strlen(canonical), digest.bytes, NULL, EVP_sha256(), NULL);
    snprintf(to_sign, sizeof to_sign, ALGORITHM "\n%s\n%s\n%s", moment, scope,
             in_hex(&digest).text);
    if (!ok || !sign(keys->secret, day, address->region, to_sign, &digest))
        return UCM_FAIL(EIO, "OpenSSL failed to sign a request");
    snprintf(signature->authorization, sizeof signature->authorization,
             "Authorization: " ALGORITHM " Credential=%s/%s, SignedHeaders=%s, Signature=%s",
             keys->id, scope, headers, in_hex(&digest).text);

    const char *all[UCM_S3_MAX_SIGNED_LINES] = {signature->host, (PAYLOAD_LINE), signature->date,
                                                signature->authorization, signature->token};
    memcpy(lines, all, sizeof all);
    return UCM_S3_MAX_SIGNED_LINES - !has_token;
}
