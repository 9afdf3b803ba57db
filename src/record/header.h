/* A record's first bytes. Only record.c reads or writes them. */
#ifndef UCM_RECORD_HEADER_H
#define UCM_RECORD_HEADER_H

#include "ucm/base.h"

#define UCM_RECORD_MAGIC "UCMKVREC"
#define UCM_RECORD_FORMAT 1

/* Followed by each shard's size and each cell's checksum, as uint32_t. */
struct ucm_record_header {
    char magic[8];
    uint32_t checksum; /* of the rest of the header, its padding too */
    uint32_t format;
    ucm_id key;
    ucm_id name_space;
    uint32_t header_bytes;
    uint32_t blocks;
    uint32_t shards;
    uint32_t first_block; /* its place in the chain */
};
_Static_assert(sizeof(struct ucm_record_header) == 64, "layout changed: raise UCM_RECORD_FORMAT");

#endif
