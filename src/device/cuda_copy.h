/* What the CUDA device's set-up (cuda.c) and its copies (cuda_copy.c) share. */
#ifndef UCM_DEVICE_CUDA_COPY_H
#define UCM_DEVICE_CUDA_COPY_H

#include "base/util.h"
#include "device/cuda_driver.h"
#include "device/cuda_kernel.h"
#include "device/device.h"

#include <pthread.h>
#include <stdatomic.h>

/* Each direction has its own channels, so that loads never queue behind saves. */
#define UCM_CUDA_CHANNELS 4
#define UCM_CUDA_STAGING_BYTES                                        \
    (16 * UCM_MIB) /* a kernel may wait a millisecond for the model's \
                    */
#define UCM_CUDA_MAX_MOVES 16384

/* A stream and its buffers, used by one thread at a time. */
struct ucm_cuda_channel {
    cu_stream stream;
    cu_event drained;
    cu_address staging;     /* 0 means DMA alone */
    struct ucm_move *moves; /* in pinned memory, where the kernel reads them */
    bool busy;
};

struct ucm_cuda {
    struct ucm_device device;
    struct ucm_cuda_driver driver;
    int handle;
    cu_context context;
    cu_module module;
    cu_function kernel;
    cu_stream fence_stream; /* follows callers' events, which may not sleep or outlive their task */
    atomic_bool has_batches;

    pthread_mutex_t lock;
    pthread_cond_t channel_freed;
    struct ucm_cuda_channel channels[2][UCM_CUDA_CHANNELS];
};

/* With the context current. Returns when the channel's stream has drained. */
cu_result ucm_cuda_copy(struct ucm_cuda *cuda, const struct ucm_cuda_channel *channel,
                        enum ucm_direction direction, const struct ucm_piece *pieces, size_t count);

#endif
