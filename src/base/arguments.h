/* Checks of the pointers that come through the public API. */
#ifndef UCM_BASE_ARGUMENTS_H
#define UCM_BASE_ARGUMENTS_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* Whether a pointer is neither NULL nor misaligned for its type. */
#define UCM_VALID_PTR(pointer) ucm_is_aligned_ptr(pointer, __alignof__(*(pointer)))
#define UCM_VALID_ARRAY(pointer, count) ((count) == 0 || UCM_VALID_PTR(pointer))

static inline bool ucm_is_aligned_ptr(const void *pointer, uintptr_t alignment)
{
    return pointer && (uintptr_t)pointer % alignment == 0;
}

/* The first field of each handle, for as long as its caller owns it. */
enum ucm_handle_kind {
    UCM_HANDLE_NONE,
    UCM_HANDLE_STORE = 0x55436d53,
    UCM_HANDLE_LAYOUT = 0x55436d4c,
    UCM_HANDLE_TASK = 0x55436d54,
};

static inline bool ucm_is_handle(const void *handle, enum ucm_handle_kind kind)
{
    return ucm_is_aligned_ptr(handle, sizeof(void *)) &&
           atomic_load((const atomic_uint *)handle) == kind;
}

#endif
