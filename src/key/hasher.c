/* SHA-256 uses OpenSSL's older calls: for inputs this short, EVP costs more than the hash. */
#define OPENSSL_SUPPRESS_DEPRECATED
#include "key/hasher.h"

#include "base/error.h"
#include "base/util.h"

#include <endian.h>
#include <openssl/evp.h>

int ucm_hasher_open(struct ucm_hasher *hasher, enum ucm_hash hash)
{
    if (hash != UCM_HASH_SHA256 && hash != UCM_HASH_MD5)
        return UCM_FAIL(EINVAL, "unknown hash %u: use UCM_HASH_SHA256", (unsigned)hash);
    *hasher = (struct ucm_hasher){0};
    if (hash == UCM_HASH_SHA256) {
        SHA256_Init(&hasher->sha256);
        return 0;
    }
    hasher->md5 = EVP_MD_CTX_new();
    if (!hasher->md5)
        return UCM_OUT_OF_MEMORY();
    if (!EVP_DigestInit_ex(hasher->md5, EVP_md5(), NULL)) {
        EVP_MD_CTX_free(hasher->md5);
        return UCM_FAIL(ENOTSUP,
                        "OpenSSL refuses this hash, as it does MD5 in FIPS mode: use sha256");
    }
    return 0;
}

static uint64_t prefix_of(enum ucm_tag tag, size_t bytes)
{
    return (uint64_t)bytes << 8 | (uint8_t)tag;
}

static void update(struct ucm_hasher *hasher, const void *data, size_t bytes)
{
    hasher->failed |= !(hasher->md5 ? EVP_DigestUpdate(hasher->md5, data, bytes)
                                    : SHA256_Update(&hasher->sha256, data, bytes));
}

void ucm_hasher_add(struct ucm_hasher *hasher, enum ucm_tag tag, const void *data, size_t bytes)
{
    uint64_t prefix = prefix_of(tag, bytes);
    update(hasher, &prefix, sizeof prefix);
    update(hasher, data, bytes);
}

void ucm_hasher_digest(struct ucm_hasher *hasher, ucm_id *out)
{
    uint8_t digest[EVP_MAX_MD_SIZE] = {0};
    if (hasher->md5) /* a NULL type spares OpenSSL 3 a search of its providers */
        hasher->failed |= !EVP_DigestFinal_ex(hasher->md5, digest, NULL) ||
                          !EVP_DigestInit_ex(hasher->md5, NULL, NULL);
    else
        hasher->failed |= !SHA256_Final(digest, &hasher->sha256) || !SHA256_Init(&hasher->sha256);
    memcpy(out->bytes, digest, sizeof out->bytes);
}

int ucm_hasher_close(struct ucm_hasher *hasher)
{
    EVP_MD_CTX_free(hasher->md5);
    return hasher->failed ? UCM_FAIL(EIO, "OpenSSL failed to compute a digest") : 0;
}

void ucm_digest_short_fields(enum ucm_tag tag, const void *fields, size_t bytes, size_t count,
                             ucm_id *out)
{
    uint8_t blocks[UCM_MAX_SHORT_FIELDS][SHA256_CBLOCK];
    SHA256_CTX states[UCM_MAX_SHORT_FIELDS];
    uint64_t prefix = prefix_of(tag, bytes), bits = htobe64(8 * (sizeof prefix + bytes));
    for (size_t i = 0; i < count; i++) {
        memset(blocks[i], 0, sizeof *blocks);
        memcpy(blocks[i], &prefix, sizeof prefix);
        memcpy(blocks[i] + sizeof prefix, (const char *)fields + i * bytes, bytes);
        blocks[i][sizeof prefix + bytes] = 0x80;
        memcpy(blocks[i] + sizeof *blocks - sizeof bits, &bits, sizeof bits);
        SHA256_Init(&states[i]);
    }
    /* With nothing in between, the CPU starts on each while it finishes the one before. */
    for (size_t i = 0; i < count; i++)
        SHA256_Transform(&states[i], blocks[i]);
    for (size_t i = 0; i < count; i++) {
        const SHA_LONG *h = states[i].h;
        uint32_t words[] = {htobe32(h[0]), htobe32(h[1]), htobe32(h[2]), htobe32(h[3])};
        memcpy(&out[i], words, sizeof *out);
    }
}
