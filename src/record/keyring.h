/* The secrets that records are encrypted with. They must reach no log and no file. */
#ifndef UCM_RECORD_KEYRING_H
#define UCM_RECORD_KEYRING_H

#include "ucm/base.h"

#include <stdbool.h>

#define UCM_SECRET_BYTES 32
#define UCM_MAX_SECRETS 2 /* each costs a miss another round of guesses */

/* Names a secret without revealing it. Zeros name none. */
struct ucm_secret_id {
    uint8_t bytes[6];
};

struct ucm_secret {
    uint8_t bytes[UCM_SECRET_BYTES];
    struct ucm_secret_id id;
    ucm_id mask; /* for records' names, so that nobody can test a guess at a prompt against them */
};

/* New records get the first. */
struct ucm_keyring {
    size_t count;
    struct ucm_secret secrets[UCM_MAX_SECRETS];
};

/* An empty path gives an empty keyring. */
int ucm_keyring_read(const char *path, struct ucm_keyring *keyring);
void ucm_keyring_erase(struct ucm_keyring *keyring);

/* The AES key of one record, derived from its tenant's. -ENOKEY if the secret is not there. */
int ucm_keyring_derive(const struct ucm_keyring *keyring, struct ucm_secret_id id,
                       const ucm_id *tenant, const ucm_id *salt, uint8_t out[UCM_SECRET_BYTES]);

#endif
