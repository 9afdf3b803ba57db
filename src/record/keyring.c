#include "record/keyring.h"

#include "base/error.h"
#include "base/sys.h"
#include "base/util.h"
#include "python_abi.h"

#include <fcntl.h>
#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <unistd.h>

#define MAX_FILE_BYTES 4096
#define SPACES " \t\r\n"
#define HOW "make each line with `openssl rand -hex 32`"

static bool derive(const uint8_t *secret, const void *input, size_t input_bytes, void *out,
                   size_t bytes)
{
    uint8_t digest[EVP_MAX_MD_SIZE] = {0};
    bool worked = HMAC(EVP_sha256(), secret, UCM_SECRET_BYTES, input, input_bytes, digest, NULL);
    memcpy(out, digest, bytes);
    OPENSSL_cleanse(digest, sizeof digest);
    return worked;
}

static int add_secret(struct ucm_keyring *keyring, const char *path, const char *word)
{
    if (keyring->count == UCM_MAX_SECRETS)
        return UCM_FAIL(EINVAL, "encryption_key_file %s has more than two keys: remove the oldest",
                        path);
    struct ucm_secret *secret = &keyring->secrets[keyring->count++];
    size_t bytes = 0;
    if (!OPENSSL_hexstr2buf_ex(secret->bytes, sizeof secret->bytes, &bytes, word, '\0') ||
        bytes != UCM_SECRET_BYTES)
        return UCM_FAIL(EINVAL, "key %zu in encryption_key_file %s is not 64 hex digits: " HOW,
                        keyring->count, path);
    if (!derive(secret->bytes, "id", strlen("id"), &secret->id, sizeof secret->id) ||
        !derive(secret->bytes, "mask", strlen("mask"), &secret->mask, sizeof secret->mask))
        return UCM_FAIL(EIO, "OpenSSL failed to derive a key");
    return 0;
}

static int parse(struct ucm_keyring *keyring, const char *path, char *text, size_t bytes)
{
    if (bytes > MAX_FILE_BYTES || strlen(text) != bytes || (uint8_t)text[0] >= 0x80)
        return UCM_FAIL(EINVAL,
                        "encryption_key_file %s is not plain ASCII of 4 KiB at most, with no "
                        "byte-order mark: " HOW,
                        path);
    int rc = 0;
    char *rest = NULL;
    for (char *word = strtok_r(text, SPACES, &rest); word && rc == 0;
         word = strtok_r(NULL, SPACES, &rest))
        rc = add_secret(keyring, path, word);
    if (rc == 0 && keyring->count == 0)
        return UCM_FAIL(EINVAL, "encryption_key_file %s has no key: " HOW, path);
    return rc;
}

int ucm_keyring_read(const char *path, struct ucm_keyring *keyring)
{
    *keyring = (struct ucm_keyring){0};
    if (!*path)
        return 0;
    char text[MAX_FILE_BYTES + 2] = "";
    int fd = UCM_SYS(open, path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    int rc = fd < 0 ? fd : UCM_SYS(pread, fd, text, sizeof text - 1, 0);
    if (fd >= 0)
        ucm_close(fd);
    /* The path is left out, since someone may have given the key itself. */
    rc = rc < 0 ? UCM_FAIL(EINVAL,
                           "cannot read encryption_key_file (%s): give the path of a file "
                           "that this user can read",
                           ucm_strerror(rc))
                : parse(keyring, path, text, (size_t)rc);
    OPENSSL_cleanse(text, sizeof text);
    return rc;
}

void ucm_keyring_erase(struct ucm_keyring *keyring)
{
    OPENSSL_cleanse(keyring, sizeof *keyring);
}

int ucm_private_key_ids(const char *path, uint64_t *ids)
{
    struct ucm_keyring keyring;
    int rc = ucm_keyring_read(path, &keyring);
    for (size_t i = 0; i < keyring.count; i++) {
        ids[i] = 0;
        memcpy(&ids[i], &keyring.secrets[i].id, sizeof keyring.secrets[i].id);
    }
    rc = rc < 0 ? rc : (int)keyring.count;
    ucm_keyring_erase(&keyring);
    return rc;
}

int ucm_keyring_derive(const struct ucm_keyring *keyring, struct ucm_secret_id id,
                       const ucm_id *tenant, const ucm_id *salt, uint8_t out[UCM_SECRET_BYTES])
{
    for (size_t i = 0; i < keyring->count; i++) {
        const struct ucm_secret *secret = &keyring->secrets[i];
        if (memcmp(&secret->id, &id, sizeof id) == 0)
            return derive(secret->bytes, tenant, sizeof *tenant, out, UCM_SECRET_BYTES) &&
                           derive(out, salt, sizeof *salt, out, UCM_SECRET_BYTES)
                       ? 0
                       : -EIO;
    }
    return -ENOKEY;
}
