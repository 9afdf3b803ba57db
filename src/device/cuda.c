#include "device/cuda_copy.h"

#include "base/error.h"
#include "base/kernels.h"
#include "base/log.h"
#include "base/sys.h"

#include <stdlib.h>

#define MOVES_BYTES (UCM_CUDA_MAX_MOVES * sizeof(struct ucm_move))
/* The driver cuts it to its range. Without it, our kernel waits for all of the model's that is
 * queued. */
#define HIGHEST_PRIORITY (-100)
#define SLEEPING_EVENT (UCM_CU_EVENT_BLOCKING_SYNC | UCM_CU_EVENT_DISABLE_TIMING)
#define STEP_BYTES (4 * UCM_MIB)

static struct ucm_cuda *as_cuda(struct ucm_device *device)
{
    return UCM_CONTAINER(device, struct ucm_cuda, device);
}

static const char *error_name(const struct ucm_cuda *cuda, cu_result result)
{
    return ucm_cuda_error_name(&cuda->driver, result);
}

/* Makes our context current until `leave`. While the engine captures a graph, an allocation or a
 * wait on any other thread would spoil the capture, unless that thread's mode is relaxed. */
static cu_result enter(const struct ucm_cuda *cuda, unsigned *mode)
{
    *mode = UCM_CU_STREAM_CAPTURE_MODE_RELAXED;
    cu_result result = cuda->driver.cuCtxPushCurrent_v2(cuda->context);
    if (result == 0)
        cuda->driver.cuThreadExchangeStreamCaptureMode(mode);
    return result;
}

static void leave(const struct ucm_cuda *cuda, unsigned mode)
{
    cu_context ours;
    cuda->driver.cuThreadExchangeStreamCaptureMode(&mode);
    cuda->driver.cuCtxPopCurrent_v2(&ours);
}

static struct ucm_cuda_channel *take_channel(struct ucm_cuda *cuda, enum ucm_direction direction)
{
    pthread_mutex_lock(&cuda->lock);
    for (;; pthread_cond_wait(&cuda->channel_freed, &cuda->lock)) {
        for (size_t i = 0; i < UCM_CUDA_CHANNELS; i++) {
            struct ucm_cuda_channel *channel = &cuda->channels[direction][i];
            if (!channel->busy) {
                channel->busy = true;
                pthread_mutex_unlock(&cuda->lock);
                return channel;
            }
        }
    }
}

static void return_channel(struct ucm_cuda *cuda, struct ucm_cuda_channel *channel)
{
    pthread_mutex_lock(&cuda->lock);
    channel->busy = false;
    pthread_cond_broadcast(&cuda->channel_freed);
    pthread_mutex_unlock(&cuda->lock);
}

static void extend_checksums(const struct ucm_piece *pieces, size_t count)
{
    for (const struct ucm_piece *piece = pieces; piece < pieces + count; piece++)
        if (piece->checksum)
            *piece->checksum = ucm_crc32c(*piece->checksum, piece->host, piece->bytes);
}

static int cuda_copy(struct ucm_device *device, enum ucm_direction direction,
                     const struct ucm_piece *pieces, size_t count)
{
    struct ucm_cuda *cuda = as_cuda(device);
    unsigned mode;
    cu_result result = enter(cuda, &mode);
    if (result == 0) {
        struct ucm_cuda_channel *channel = take_channel(cuda, direction);
        result = ucm_cuda_copy(cuda, channel, direction, pieces, count);
        return_channel(cuda, channel);
        leave(cuda, mode);
    }
    /* A core is slower than the link, so it must not hold a channel. */
    extend_checksums(pieces, count);
    if (result != 0)
        UCM_WARN_LIMITED("a copy to or from the GPU failed: %s", error_name(cuda, result));
    return result == 0 ? 0 : -EIO;
}

static cu_result record_fence(const struct ucm_cuda *cuda, cu_stream stream, cu_event given,
                              cu_event *out)
{
    const struct ucm_cuda_driver *driver = &cuda->driver;
    cu_result result = given ? driver->cuStreamWaitEvent(cuda->fence_stream, given, 0) : 0;
    if (result != 0 || (result = driver->cuEventCreate(out, SLEEPING_EVENT)) != 0)
        return result;
    result = driver->cuEventRecord(*out, given ? cuda->fence_stream : stream);
    if (result != 0)
        driver->cuEventDestroy_v2(*out);
    return result;
}

static int cuda_make_fence(struct ucm_device *device, uint64_t stream, uint64_t event,
                           struct ucm_fence **out)
{
    struct ucm_cuda *cuda = as_cuda(device);
    cu_event ours = NULL;
    unsigned mode;
    cu_result result = enter(cuda, &mode);
    if (result == 0) {
        result =
            record_fence(cuda, (cu_stream)(uintptr_t)stream, (cu_event)(uintptr_t)event, &ours);
        leave(cuda, mode);
    }
    if (result != 0)
        return UCM_FAIL(EIO, "cannot record an event on the engine's stream: %s",
                        error_name(cuda, result));
    *out = (struct ucm_fence *)ours;
    return 0;
}

static int cuda_await_fence(struct ucm_device *device, struct ucm_fence *fence)
{
    struct ucm_cuda *cuda = as_cuda(device);
    unsigned mode;
    cu_result result = enter(cuda, &mode);
    if (result == 0) {
        result = cuda->driver.cuEventSynchronize((cu_event)fence);
        cuda->driver.cuEventDestroy_v2((cu_event)fence);
        leave(cuda, mode);
    }
    if (result != 0)
        UCM_WARN_LIMITED("waiting for the engine's stream failed: %s", error_name(cuda, result));
    return result == 0 ? 0 : -EIO;
}

static int cuda_pin(struct ucm_device *device, void *memory, size_t bytes)
{
    struct ucm_cuda *cuda = as_cuda(device);
    unsigned mode;
    cu_result result = enter(cuda, &mode);
    if (result == 0) {
        result = cuda->driver.cuMemHostRegister_v2(memory, bytes, UCM_CU_MEMHOSTREGISTER_PORTABLE);
        leave(cuda, mode);
    }
    if (result != 0)
        UCM_WARN_LIMITED("cannot pin host memory for the GPU (%s), so copies will be slower",
                         error_name(cuda, result));
    return result == 0 ? 0 : -EIO;
}

static void cuda_unpin(struct ucm_device *device, void *memory)
{
    struct ucm_cuda *cuda = as_cuda(device);
    unsigned mode;
    if (enter(cuda, &mode) == 0) {
        cuda->driver.cuMemHostUnregister(memory);
        leave(cuda, mode);
    }
}

static void close_channel(const struct ucm_cuda_driver *driver, struct ucm_cuda_channel *channel)
{
    if (channel->staging)
        driver->cuMemFree_v2(channel->staging);
    if (channel->moves)
        driver->cuMemFreeHost(channel->moves);
    if (channel->drained)
        driver->cuEventDestroy_v2(channel->drained);
    if (channel->stream)
        driver->cuStreamDestroy_v2(channel->stream);
}

static void cuda_close(struct ucm_device *device)
{
    struct ucm_cuda *cuda = as_cuda(device);
    unsigned mode;
    if (cuda->context && enter(cuda, &mode) == 0) {
        for (size_t i = 0; i < UCM_CUDA_CHANNELS; i++) {
            close_channel(&cuda->driver, &cuda->channels[UCM_TO_ENGINE][i]);
            close_channel(&cuda->driver, &cuda->channels[UCM_FROM_ENGINE][i]);
        }
        if (cuda->fence_stream)
            cuda->driver.cuStreamDestroy_v2(cuda->fence_stream);
        if (cuda->module)
            cuda->driver.cuModuleUnload(cuda->module);
        leave(cuda, mode);
    }
    if (cuda->context)
        cuda->driver.cuDevicePrimaryCtxRelease_v2(cuda->handle);
    pthread_cond_destroy(&cuda->channel_freed);
    pthread_mutex_destroy(&cuda->lock);
    free(cuda);
}

static cu_result add_staging(const struct ucm_cuda_driver *driver, struct ucm_cuda_channel *channel)
{
    void *moves = NULL;
    cu_address staging = 0;
    cu_result result = driver->cuMemAllocHost_v2(&moves, MOVES_BYTES);
    if (result != 0)
        return result;
    channel->moves = moves;
    result = driver->cuMemAlloc_v2(&staging, UCM_CUDA_STAGING_BYTES);
    if (result == 0)
        channel->staging = staging;
    return result;
}

static cu_result open_channels(struct ucm_cuda *cuda)
{
    const struct ucm_cuda_driver *driver = &cuda->driver;
    /* The driver's compiler may be missing or off, and the engine may have taken all memory. */
    cu_result staging = driver->cuModuleLoadData(&cuda->module, UCM_MOVE_KERNEL_PTX);
    if (staging == 0)
        staging = driver->cuModuleGetFunction(&cuda->kernel, cuda->module, UCM_MOVE_KERNEL_NAME);

    for (size_t i = 0; i < (size_t)2 * UCM_CUDA_CHANNELS; i++) {
        struct ucm_cuda_channel *channel =
            &cuda->channels[i / UCM_CUDA_CHANNELS][i % UCM_CUDA_CHANNELS];
        cu_result result = driver->cuStreamCreateWithPriority(
            &channel->stream, UCM_CU_STREAM_NON_BLOCKING, HIGHEST_PRIORITY);
        if (result == 0)
            result = driver->cuEventCreate(&channel->drained, SLEEPING_EVENT);
        if (result != 0)
            return result;
        /* No request waits for a save, so it need not be quicker than a batch of DMAs. */
        if (staging == 0 && (i / UCM_CUDA_CHANNELS == UCM_TO_ENGINE || !driver->cuMemcpyBatchAsync))
            staging = add_staging(driver, channel);
    }
    if (staging != 0)
        UCM_WARN("no scatter kernel or staging buffer on the GPU (%s): pages will "
                 "move one DMA each, which is slower",
                 error_name(cuda, staging));
    return driver->cuStreamCreateWithPriority(&cuda->fence_stream, UCM_CU_STREAM_NON_BLOCKING,
                                              HIGHEST_PRIORITY);
}

static cu_result attach(struct ucm_cuda *cuda, unsigned ordinal)
{
    cu_result result = cuda->driver.cuInit(0);
    if (result == 0)
        result = cuda->driver.cuDeviceGet(&cuda->handle, (int)ordinal);
    if (result == 0) /* the context that torch and the CUDA runtime use */
        result = cuda->driver.cuDevicePrimaryCtxRetain(&cuda->context, cuda->handle);
    unsigned mode = 0;
    if (result == 0)
        result = enter(cuda, &mode);
    if (result == 0) {
        result = open_channels(cuda);
        leave(cuda, mode);
    }
    return result;
}

int ucm_cuda_device_open(unsigned ordinal, struct ucm_device **out)
{
    static const struct ucm_device_ops ops = {
        .copy = cuda_copy,
        .close = cuda_close,
        .make_fence = cuda_make_fence,
        .await_fence = cuda_await_fence,
        .pin = cuda_pin,
        .unpin = cuda_unpin,
    };
    struct ucm_cuda *cuda = UCM_SYS_POINTER(calloc, 1, sizeof *cuda);
    if (!cuda)
        return UCM_OUT_OF_MEMORY();
    cuda->device = (struct ucm_device){
        .ops = &ops, .step_bytes = STEP_BYTES, .group_bytes = UCM_CUDA_STAGING_BYTES};
    pthread_mutex_init(&cuda->lock, NULL);
    pthread_cond_init(&cuda->channel_freed, NULL);

    int rc = ucm_cuda_driver_open(&cuda->driver);
    atomic_init(&cuda->has_batches, cuda->driver.cuMemcpyBatchAsync != NULL);
    cu_result result = rc == 0 ? attach(cuda, ordinal) : 0;
    if (result != 0)
        rc = UCM_FAIL(ENODEV, "cannot use CUDA device %u (%s): check device_id and nvidia-smi",
                      ordinal, error_name(cuda, result));
    if (rc < 0) {
        cuda_close(&cuda->device);
        return rc;
    }
    *out = &cuda->device;
    return 0;
}
