/* Compiles only if the declarations in cuda_driver.h are those of the CUDA toolkit. */
#include "device/cuda_driver.h"

/* Otherwise it declares only the newest version of each call. */
#define __CUDA_API_VERSION_INTERNAL
#include <cuda.h>

#define SAME_TYPE(name, parameters) \
    _Static_assert(__builtin_types_compatible_p(__typeof__(name), cu_result parameters), #name);
UCM_CUDA_CALLS(SAME_TYPE)
UCM_CUDA_OPTIONAL_CALLS(SAME_TYPE)

_Static_assert(sizeof(struct cu_copy_attributes) == sizeof(CUmemcpyAttributes), "attributes");
_Static_assert(offsetof(struct cu_copy_attributes, flags) == offsetof(CUmemcpyAttributes, flags),
               "flags");

#define SAME_VALUE(name) _Static_assert((int)UCM_##name == (int)name, #name)
SAME_VALUE(CU_STREAM_NON_BLOCKING);
SAME_VALUE(CU_EVENT_BLOCKING_SYNC);
SAME_VALUE(CU_EVENT_DISABLE_TIMING);
SAME_VALUE(CU_MEMHOSTREGISTER_PORTABLE);
SAME_VALUE(CU_STREAM_CAPTURE_MODE_RELAXED);
SAME_VALUE(CU_MEMCPY_SRC_ACCESS_ORDER_STREAM);
SAME_VALUE(CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE);
SAME_VALUE(CUDA_ERROR_OUT_OF_MEMORY);
SAME_VALUE(CUDA_ERROR_NOT_SUPPORTED);
