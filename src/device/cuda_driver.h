/* The part of the CUDA driver that we call, opened at run time so that no toolkit is needed.
 * tests/gpu/driver_abi.c holds these declarations to cuda.h. */
#ifndef UCM_DEVICE_CUDA_DRIVER_H
#define UCM_DEVICE_CUDA_DRIVER_H

#include <stddef.h>

typedef unsigned cu_result;
typedef unsigned long long cu_address;
typedef struct CUctx_st *cu_context;
typedef struct CUstream_st *cu_stream;
typedef struct CUevent_st *cu_event;
typedef struct CUmod_st *cu_module;
typedef struct CUfunc_st *cu_function;

enum {
    UCM_CU_STREAM_NON_BLOCKING = 1,
    UCM_CU_EVENT_BLOCKING_SYNC = 1,
    UCM_CU_EVENT_DISABLE_TIMING = 2,
    UCM_CU_MEMHOSTREGISTER_PORTABLE = 1,
    UCM_CU_STREAM_CAPTURE_MODE_RELAXED = 2,
    UCM_CU_MEMCPY_SRC_ACCESS_ORDER_STREAM = 1,
    UCM_CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE = 1,
    UCM_CUDA_ERROR_OUT_OF_MEMORY = 2,
    UCM_CUDA_ERROR_NOT_SUPPORTED = 801,
};

/* The driver's CUmemcpyAttributes. */
struct CUmemcpyAttributes_st;
struct cu_copy_attributes {
    unsigned source_order;
    int location_hints[4];
    unsigned flags;
};

/* Symbols are named with their version: the bare names keep 32-bit signatures. */
#define UCM_CUDA_CALLS(X)                                                                       \
    X(cuInit, (unsigned))                                                                       \
    X(cuGetErrorName, (cu_result, const char **))                                               \
    X(cuDeviceGet, (int *, int))                                                                \
    X(cuDevicePrimaryCtxRetain, (cu_context *, int))                                            \
    X(cuDevicePrimaryCtxRelease_v2, (int))                                                      \
    X(cuCtxPushCurrent_v2, (cu_context))                                                        \
    X(cuCtxPopCurrent_v2, (cu_context *))                                                       \
    X(cuThreadExchangeStreamCaptureMode, (unsigned *))                                          \
    X(cuStreamCreateWithPriority, (cu_stream *, unsigned, int))                                 \
    X(cuStreamDestroy_v2, (cu_stream))                                                          \
    X(cuStreamWaitEvent, (cu_stream, cu_event, unsigned))                                       \
    X(cuStreamSynchronize, (cu_stream))                                                         \
    X(cuEventCreate, (cu_event *, unsigned))                                                    \
    X(cuEventDestroy_v2, (cu_event))                                                            \
    X(cuEventRecord, (cu_event, cu_stream))                                                     \
    X(cuEventSynchronize, (cu_event))                                                           \
    X(cuMemAlloc_v2, (cu_address *, size_t))                                                    \
    X(cuMemFree_v2, (cu_address))                                                               \
    X(cuMemAllocHost_v2, (void **, size_t))                                                     \
    X(cuMemFreeHost, (void *))                                                                  \
    X(cuMemHostRegister_v2, (void *, size_t, unsigned))                                         \
    X(cuMemHostUnregister, (void *))                                                            \
    X(cuMemcpyHtoDAsync_v2, (cu_address, const void *, size_t, cu_stream))                      \
    X(cuMemcpyDtoHAsync_v2, (void *, cu_address, size_t, cu_stream))                            \
    X(cuModuleLoadData, (cu_module *, const void *))                                            \
    X(cuModuleUnload, (cu_module))                                                              \
    X(cuModuleGetFunction, (cu_function *, cu_module, const char *))                            \
    X(cuLaunchKernel, (cu_function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
                       unsigned, cu_stream, void **, void **))

/* From CUDA 12.8, in the version that CUDA 13's drivers have too. NULL in an older driver. */
#define UCM_CUDA_OPTIONAL_CALLS(X)                                       \
    X(cuMemcpyBatchAsync, (cu_address *, cu_address *, size_t *, size_t, \
                           struct CUmemcpyAttributes_st *, size_t *, size_t, size_t *, cu_stream))

struct ucm_cuda_driver {
// NOLINTNEXTLINE(bugprone-macro-parentheses): a declarator
#define UCM_CUDA_SLOT(name, parameters) cu_result(*name) parameters;
    UCM_CUDA_CALLS(UCM_CUDA_SLOT)
    UCM_CUDA_OPTIONAL_CALLS(UCM_CUDA_SLOT)
};

/* The driver stays loaded for the life of the process. */
int ucm_cuda_driver_open(struct ucm_cuda_driver *driver);

const char *ucm_cuda_error_name(const struct ucm_cuda_driver *driver, cu_result result);

#endif
