/* Where a Valkey tier's records are, and how to be let in. */
#ifndef UCM_TIER_VALKEY_ADDRESS_H
#define UCM_TIER_VALKEY_ADDRESS_H

#include "config/config.h"

#include <limits.h>

struct ucm_valkey_endpoint {
    char host[256];
    unsigned port;
};

/* Text that was not given is empty. */
struct ucm_valkey_address {
    struct ucm_valkey_endpoint seed;
    bool uses_tls;
    unsigned database;
    char prefix[72]; /* of every key */
    char username[256];
    char password_file[PATH_MAX], ca_file[PATH_MAX], cert_file[PATH_MAX], key_file[PATH_MAX];
};

struct ucm_valkey_key {
    char text[112];
};

/* No message repeats the URL, in which a user may have put a password. */
int ucm_valkey_address_parse(const struct ucm_valkey_config *config,
                             struct ucm_valkey_address *address);
int ucm_valkey_identify(const struct ucm_valkey_address *address, bool read_only, ucm_id *identity);

/* `name` has 32 characters at most. */
struct ucm_valkey_key ucm_valkey_key(const struct ucm_valkey_address *address, const char *name);

#endif
