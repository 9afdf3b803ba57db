/* AES-256-GCM for a record as it is stored. Its shards are cut into chunks that each end in a tag,
 * so that a reader passes on no byte before it is authenticated. The header stays readable but for
 * its checksums, and is authenticated whole. */
#ifndef UCM_RECORD_ENCRYPTION_H
#define UCM_RECORD_ENCRYPTION_H

#include "base/util.h"
#include "record/header.h"

#define UCM_CHUNK_BYTES ((size_t)64 << 10)
#define UCM_CHUNK_DATA_BYTES (UCM_CHUNK_BYTES - UCM_TAG_BYTES)

/* Of a record whose shards take `bytes`, after encryption and without the header or padding. */
static inline uint64_t ucm_encrypted_bytes(uint64_t bytes)
{
    return bytes + ucm_divide_up(bytes, UCM_CHUNK_DATA_BYTES) * UCM_TAG_BYTES;
}

/* As stored, whether it is encrypted or not. */
uint64_t ucm_record_length(const struct ucm_header *header);

/* With the secret that its header names, into memory that the caller frees. */
int ucm_record_encrypt(const struct ucm_record_buffer *plain, const ucm_id *key,
                       const struct ucm_keyring *keyring, struct iovec *out);

struct ucm_cipher {
    struct evp_cipher_ctx_st *context;
    uint64_t data_bytes; /* in all the chunks */
};

/* Authenticates an encrypted header and decrypts its checksums. -EBADMSG if it is forged; -ENOKEY
 * if its secret is not there. Needs ucm_cipher_close, even if it fails. */
int ucm_cipher_open(struct ucm_cipher *cipher, const struct ucm_keyring *keyring,
                    struct ucm_header *header);
void ucm_cipher_close(struct ucm_cipher *cipher);

/* Without its tag. */
static inline size_t ucm_chunk_data_bytes(const struct ucm_cipher *cipher, uint64_t chunk)
{
    return ucm_min(UCM_CHUNK_DATA_BYTES, cipher->data_bytes - chunk * UCM_CHUNK_DATA_BYTES);
}

/* In place. -EBADMSG if it is damaged or forged. */
int ucm_decrypt_chunk(struct ucm_cipher *cipher, uint64_t chunk, uint8_t *bytes);

#endif
