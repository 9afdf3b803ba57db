/* hiredis is optional, so that only Valkey's users need it. Without it no client opens, and the
 * declarations here only let the rest compile. */
#ifndef UCM_TIER_VALKEY_HIREDIS_H
#define UCM_TIER_VALKEY_HIREDIS_H

#if UCM_HAS_HIREDIS

#include <hiredis/hiredis.h>

#else

#include <stddef.h>

enum {
    REDIS_OK,
    REDIS_REPLY_STRING,
    REDIS_REPLY_ARRAY,
    REDIS_REPLY_INTEGER,
    REDIS_REPLY_NIL,
    REDIS_REPLY_STATUS,
    REDIS_REPLY_ERROR
};

typedef struct redisReader redisReader;
typedef struct redisReply {
    int type;
    long long integer;
    size_t len, elements;
    char *str;
    struct redisReply **element;
} redisReply;

#define redisReaderCreate() NULL
#define redisReaderFeed(...) (-1)
#define redisReaderGetReply(...) (-1)
#define redisReaderFree(reader) ((void)(reader))
#define redisFormatCommandArgv(...) (-1)
#define redisFreeCommand(text) ((void)(text))
#define freeReplyObject(reply) ((void)(reply))

#endif

#endif
