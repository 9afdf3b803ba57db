#include "key/hasher.h"

#include "base/error.h"
#include "base/util.h"

#include <openssl/evp.h>

int ucm_hasher_open(struct ucm_hasher *hasher, enum ucm_hash hash)
{
    if (hash != UCM_HASH_SHA256 && hash != UCM_HASH_MD5)
        return UCM_FAIL(EINVAL, "unknown hash %u: use UCM_HASH_SHA256", (unsigned)hash);
    *hasher = (struct ucm_hasher){.context = EVP_MD_CTX_new()};
    if (!hasher->context)
        return UCM_OUT_OF_MEMORY();
    if (!EVP_DigestInit_ex(hasher->context, hash == UCM_HASH_MD5 ? EVP_md5() : EVP_sha256(),
                           NULL)) {
        EVP_MD_CTX_free(hasher->context);
        return UCM_FAIL(ENOTSUP,
                        "OpenSSL refuses this hash, as it does MD5 in FIPS mode: use sha256");
    }
    return 0;
}

void ucm_hasher_add(struct ucm_hasher *hasher, enum ucm_tag tag, const void *data, size_t bytes)
{
    uint64_t prefix = (uint64_t)bytes << 8 | (uint8_t)tag;
    hasher->failed |= !EVP_DigestUpdate(hasher->context, &prefix, sizeof prefix) ||
                      !EVP_DigestUpdate(hasher->context, data, bytes);
}

void ucm_hasher_take(struct ucm_hasher *hasher, ucm_id *out)
{
    uint8_t digest[EVP_MAX_MD_SIZE] = {0};
    /* A NULL type keeps the algorithm, and spares OpenSSL 3 a search of its providers. */
    hasher->failed |= !EVP_DigestFinal_ex(hasher->context, digest, NULL) ||
                      !EVP_DigestInit_ex(hasher->context, NULL, NULL);
    memcpy(out->bytes, digest, sizeof out->bytes);
}

int ucm_hasher_close(struct ucm_hasher *hasher)
{
    EVP_MD_CTX_free(hasher->context);
    return hasher->failed ? UCM_FAIL(EIO, "OpenSSL failed to compute a digest") : 0;
}
