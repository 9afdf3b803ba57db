/* What every part of libucmkv shares.
 *
 * A function that can fail returns a negative errno, and ucm_last_error() then names the cause.
 * A struct that starts with `size` may grow: set `size` to its sizeof and zero what you leave out.
 */
#ifndef UCM_BASE_H
#define UCM_BASE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define UCM_API extern "C" __attribute__((visibility("default")))
#else
#define UCM_API __attribute__((visibility("default")))
#endif

#define UCM_ABI 1

/* A block id, a namespace or a record key. */
typedef struct {
    uint8_t bytes[16];
} ucm_id;

/* The UCM_ABI that the library was built with. */
UCM_API int ucm_abi(void);

/* The message of this thread's latest failed call, valid until its next call. */
UCM_API const char *ucm_last_error(void);

#endif
