/* Each record has an AES key of its own, so a count serves as the nonce: 0 for the header, and from
 * 1 on for the chunks. */
#include "record/encryption.h"

#include "base/runs.h"
#include "base/sys.h"

#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <stdlib.h>

#define NONCE_BYTES 12

static uint64_t data_bytes_of(const struct ucm_header *header)
{
    return ucm_stored_offset(header, header->shard_count) - header->bytes;
}

uint64_t ucm_record_length(const struct ucm_header *header)
{
    uint64_t bytes = data_bytes_of(header);
    return header->bytes + ucm_round_up(header->is_encrypted ? ucm_encrypted_bytes(bytes) : bytes,
                                        UCM_IO_ALIGNMENT);
}

static int set_key(struct ucm_cipher *cipher, const struct ucm_keyring *keyring,
                   const struct ucm_header *header, bool encrypts)
{
    *cipher = (struct ucm_cipher){EVP_CIPHER_CTX_new(), data_bytes_of(header)};
    if (!cipher->context)
        return -ENOMEM;
    uint8_t key[UCM_SECRET_BYTES];
    int rc = ucm_keyring_derive(keyring, header->label.secret, &header->label.tenant, &header->salt,
                                key);
    if (rc == 0 &&
        !EVP_CipherInit_ex(cipher->context, EVP_aes_256_gcm(), NULL, key, NULL, encrypts))
        rc = -EIO;
    OPENSSL_cleanse(key, sizeof key);
    return rc;
}

void ucm_cipher_close(struct ucm_cipher *cipher)
{
    EVP_CIPHER_CTX_free(cipher->context);
    cipher->context = NULL;
}

static bool begin_message(struct ucm_cipher *cipher, uint64_t count)
{
    uint8_t nonce[NONCE_BYTES] = {0};
    memcpy(nonce, &count, sizeof count);
    return EVP_CipherInit_ex(cipher->context, NULL, NULL, NULL, nonce, -1);
}

/* With NULL for `to`, the bytes are only authenticated. */
static bool add(struct ucm_cipher *cipher, void *to, const void *from, size_t bytes)
{
    int written = 0;
    return EVP_CipherUpdate(cipher->context, to, &written, from, (int)bytes);
}

static int end_message(struct ucm_cipher *cipher, uint8_t *tag)
{
    EVP_CIPHER_CTX *context = cipher->context;
    uint8_t none[1];
    int written = 0;
    if (EVP_CIPHER_CTX_encrypting(context))
        return EVP_CipherFinal_ex(context, none, &written) &&
                       EVP_CIPHER_CTX_ctrl(context, EVP_CTRL_AEAD_GET_TAG, UCM_TAG_BYTES, tag) > 0
                   ? 0
                   : -EIO;
    if (EVP_CIPHER_CTX_ctrl(context, EVP_CTRL_AEAD_SET_TAG, UCM_TAG_BYTES, tag) <= 0)
        return -EIO;
    return EVP_CipherFinal_ex(context, none, &written) ? 0 : -EBADMSG;
}

/* In either direction. A checksum of plain bytes would let anyone test a guess at them. */
static int transform_header(struct ucm_cipher *cipher, struct ucm_header *header)
{
    size_t checksum_bytes = (size_t)header->shard_count * header->blocks * sizeof(uint32_t);
    struct iovec image = {UCM_SYS_POINTER(calloc, 1, header->bytes + checksum_bytes),
                          header->bytes};
    if (!image.iov_base)
        return -ENOMEM;
    struct ucm_header blanked = *header;
    memset(blanked.tag, 0, sizeof blanked.tag);
    blanked.checksums = (uint32_t *)((char *)image.iov_base + header->bytes);
    ucm_header_write(&blanked, &(struct ucm_record_buffer){.runs = &image});
    bool worked = begin_message(cipher, 0) && add(cipher, NULL, image.iov_base, image.iov_len) &&
                  add(cipher, header->checksums, header->checksums, checksum_bytes);
    free(image.iov_base);
    return worked ? end_message(cipher, header->tag) : -EIO;
}

int ucm_cipher_open(struct ucm_cipher *cipher, const struct ucm_keyring *keyring,
                    struct ucm_header *header)
{
    int rc = set_key(cipher, keyring, header, false);
    return rc < 0 ? rc : transform_header(cipher, header);
}

int ucm_decrypt_chunk(struct ucm_cipher *cipher, uint64_t chunk, uint8_t *bytes)
{
    size_t count = ucm_chunk_data_bytes(cipher, chunk);
    bool worked = begin_message(cipher, 1 + chunk) && add(cipher, bytes, bytes, count);
    return worked ? end_message(cipher, bytes + count) : -EIO;
}

static int encrypt_chunks(struct ucm_cipher *cipher, struct ucm_runs_cursor plain, uint8_t *out)
{
    int rc = 0;
    for (uint64_t chunk = 0; chunk * UCM_CHUNK_DATA_BYTES < cipher->data_bytes && rc == 0;
         chunk++) {
        bool worked = begin_message(cipher, 1 + chunk);
        for (size_t left = ucm_chunk_data_bytes(cipher, chunk); left > 0 && worked;) {
            struct iovec run = ucm_runs_next(&plain, left);
            worked = add(cipher, out, run.iov_base, run.iov_len);
            out += run.iov_len;
            left -= run.iov_len;
        }
        rc = worked ? end_message(cipher, out) : -EIO;
        out += UCM_TAG_BYTES;
    }
    return rc;
}

static int encrypt(struct ucm_cipher *cipher, struct ucm_header *header,
                   const struct ucm_record_buffer *plain, struct iovec *out)
{
    out->iov_len = ucm_record_length(header);
    uint8_t *memory = out->iov_base = ucm_buffer_allocate(out->iov_len);
    if (!memory)
        return -ENOMEM;
    memset(memory + out->iov_len - UCM_IO_ALIGNMENT, 0, UCM_IO_ALIGNMENT);
    int rc = transform_header(cipher, header);
    ucm_header_write(header, &(struct ucm_record_buffer){.runs = out});
    struct ucm_runs_cursor data = {plain->runs, header->bytes};
    return rc < 0 ? rc : encrypt_chunks(cipher, data, memory + header->bytes);
}

int ucm_record_encrypt(const struct ucm_record_buffer *plain, const ucm_id *key,
                       const struct ucm_keyring *keyring, struct iovec *out)
{
    *out = (struct iovec){0};
    struct ucm_header header;
    struct ucm_cipher cipher = {0};
    int rc = ucm_header_read(plain, plain->bytes, key, &header);
    if (rc == 0 && ucm_record_length(&header) != plain->bytes)
        rc = -EBADMSG;
    header.is_encrypted = true;
    if (rc == 0 && (rc = ucm_random(&header.salt, sizeof header.salt)) == 0 &&
        (rc = set_key(&cipher, keyring, &header, true)) == 0)
        rc = encrypt(&cipher, &header, plain, out);
    ucm_cipher_close(&cipher);
    ucm_header_free(&header);
    return rc;
}
