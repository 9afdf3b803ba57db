/* Compiles only if the declarations in cuda_driver.h are those of the CUDA toolkit. */
#include "device/cuda_driver.h"

#include <cuda.h>

#define SAME_TYPE(name, parameters) \
    _Static_assert(__builtin_types_compatible_p(__typeof__(name), cu_result parameters), #name);
UCM_CUDA_CALLS(SAME_TYPE)

#define SAME_VALUE(name) _Static_assert((int)UCM_##name == (int)name, #name)
SAME_VALUE(CU_STREAM_NON_BLOCKING);
SAME_VALUE(CU_EVENT_BLOCKING_SYNC);
SAME_VALUE(CU_EVENT_DISABLE_TIMING);
SAME_VALUE(CU_MEMHOSTREGISTER_PORTABLE);
SAME_VALUE(CU_STREAM_CAPTURE_MODE_RELAXED);
SAME_VALUE(CUDA_ERROR_NOT_READY);
