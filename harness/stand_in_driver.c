#include "stand_in_driver.h"

#include "base/clock.h"
#include "base/util.h"
#include "device/cuda_kernel.h"

#include <stdlib.h>

// NOLINTBEGIN(misc-unused-parameters): the signatures are the driver's
#pragma GCC diagnostic ignored "-Wunused-parameter"

enum {
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    INVALID_DEVICE = 101,
    JIT_MISSING = 221,
    FAILED = 719
};
enum { MAX_REGIONS = 256 };

struct stand_in stand_in;

struct work {
    struct work *next;
    void (*run)(const struct work *work);
    void (*function)(void *);
    void *to;
    const void *from;
    size_t count;
    struct CUstream_st *awaited;
    bool is_prompt;
};

/* Never freed, since events refer to them. */
struct CUstream_st {
    struct CUstream_st *older;
    pthread_t thread;
    struct work *head, *tail;
    size_t submitted, finished;
    bool destroyed;
    atomic_bool has_copied;
};

struct CUevent_st {
    struct CUstream_st *stream;
    size_t mark;
    unsigned flags;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static struct CUstream_st *streams;
static struct {
    const char *start, *end;
} pinned[MAX_REGIONS];
static char singleton; /* the context, the module and the function */
static _Thread_local int context_depth;
static _Thread_local unsigned capture_mode;

static cu_result broken(const char *rule)
{
    fprintf(stderr, "stand-in driver: %s\n", rule);
    stand_in.broken_rules++;
    return INVALID_VALUE;
}

#define NEED_CONTEXT()      \
    if (context_depth == 0) \
    return broken("no context is current")

/* Calls that would invalidate a graph which another thread is capturing. */
#define NEED_RELAXED_MODE()                                                       \
    if (context_depth == 0 || capture_mode != UCM_CU_STREAM_CAPTURE_MODE_RELAXED) \
    return broken("an unsafe call without a context, or in the global capture mode")

static void *on_host(cu_address address)
{
    if (!(address & STAND_IN_DEVICE_BIAS))
        broken("a host address in place of a device's");
    return (void *)(uintptr_t)(address & ~STAND_IN_DEVICE_BIAS);
}

static void wait_for(const struct CUstream_st *stream, size_t mark)
{
    pthread_mutex_lock(&lock);
    while (stream && stream->finished < mark)
        pthread_cond_wait(&changed, &lock);
    pthread_mutex_unlock(&lock);
}

static void *run_stream(void *argument)
{
    struct CUstream_st *stream = argument;
    unsigned seed = (unsigned)(uintptr_t)stream;
    pthread_mutex_lock(&lock);
    while (stream->head || !stream->destroyed) {
        struct work *work = stream->head;
        if (!work) {
            pthread_cond_wait(&changed, &lock);
            continue;
        }
        stream->head = work->next;
        pthread_mutex_unlock(&lock);
        if (!work->is_prompt)
            ucm_sleep(rand_r(&seed) % 300 * UCM_MICROSECOND);
        work->run(work);
        free(work);
        stand_in.queued--;
        pthread_mutex_lock(&lock);
        stream->finished++;
        pthread_cond_broadcast(&changed);
    }
    pthread_mutex_unlock(&lock);
    return NULL;
}

static cu_result submit(struct CUstream_st *stream, struct work given)
{
    struct work *work = stream ? malloc(sizeof *work) : NULL;
    if (!work)
        return broken("work on the default stream would stall the engine");
    *work = given;
    stand_in.queued++;
    pthread_mutex_lock(&lock);
    *(stream->head ? &stream->tail->next : &stream->head) = work;
    stream->tail = work;
    stream->submitted++;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
    return 0;
}

static void run_function(const struct work *work)
{
    work->function(work->to);
}

static void run_wait(const struct work *work)
{
    wait_for(work->awaited, work->count);
}

static void run_copy(const struct work *work)
{
    memcpy(work->to, work->from, work->count);
}

static void run_kernel(const struct work *work)
{
    const struct ucm_move *moves = work->from;
    for (const struct ucm_move *move = moves; move < moves + work->count; move++) {
        if ((move->to | move->from | move->bytes) % UCM_MOVE_ALIGNMENT != 0)
            broken("a misaligned vector access");
        memcpy(on_host(move->to), on_host(move->from), move->bytes);
    }
}

void stand_in_enqueue(cu_stream stream, void (*work)(void *), void *argument)
{
    submit(stream, (struct work){.run = run_function, .function = work, .to = argument});
}

cu_result cuInit(unsigned flags)
{
    return 0;
}

cu_result cuGetErrorName(cu_result result, const char **name)
{
    *name = "CUDA_ERROR_FROM_THE_STAND_IN";
    return 0;
}

cu_result cuDeviceGet(int *device, int ordinal)
{
    *device = ordinal;
    return ordinal == 0 ? 0 : INVALID_DEVICE;
}

cu_result cuDevicePrimaryCtxRetain(cu_context *context, int device)
{
    *context = (cu_context)&singleton;
    stand_in.live_objects++;
    return 0;
}

cu_result cuDevicePrimaryCtxRelease_v2(int device)
{
    stand_in.live_objects--;
    return 0;
}

cu_result cuCtxPushCurrent_v2(cu_context context)
{
    context_depth++;
    stand_in.calls++;
    return 0;
}

cu_result cuCtxPopCurrent_v2(cu_context *context)
{
    NEED_CONTEXT();
    context_depth--;
    return 0;
}

cu_result cuThreadExchangeStreamCaptureMode(unsigned *mode)
{
    unsigned previous = capture_mode;
    capture_mode = *mode;
    *mode = previous;
    return 0;
}

cu_result cuStreamCreateWithPriority(cu_stream *out, unsigned flags, int priority)
{
    struct CUstream_st *stream = calloc(1, sizeof *stream);
    if (!stream)
        return OUT_OF_MEMORY;
    if (flags != UCM_CU_STREAM_NON_BLOCKING)
        broken("a blocking stream would stall the engine's default stream");
    pthread_mutex_lock(&lock);
    stream->older = streams;
    streams = stream;
    pthread_mutex_unlock(&lock);
    pthread_create(&stream->thread, NULL, run_stream, stream);
    stand_in.live_objects++;
    *out = stream;
    return 0;
}

cu_result cuStreamDestroy_v2(cu_stream stream)
{
    pthread_mutex_lock(&lock);
    stream->destroyed = true;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
    pthread_join(stream->thread, NULL);
    stand_in.live_objects--;
    return 0;
}

cu_result cuStreamWaitEvent(cu_stream stream, cu_event event, unsigned flags)
{
    NEED_CONTEXT();
    return submit(stream,
                  (struct work){.run = run_wait, .awaited = event->stream, .count = event->mark});
}

cu_result cuStreamSynchronize(cu_stream stream)
{
    struct CUevent_st end = {0};
    cuEventRecord(&end, stream);
    wait_for(end.stream, end.mark);
    return 0;
}

cu_result cuEventCreate(cu_event *event, unsigned flags)
{
    NEED_CONTEXT();
    *event = calloc(1, sizeof **event);
    if (!*event)
        return OUT_OF_MEMORY;
    (*event)->flags = flags;
    stand_in.live_objects++;
    return 0;
}

cu_result cuEventDestroy_v2(cu_event event)
{
    free(event);
    stand_in.live_objects--;
    return 0;
}

cu_result cuEventRecord(cu_event event, cu_stream stream)
{
    pthread_mutex_lock(&lock);
    *event = (struct CUevent_st){stream, stream ? stream->submitted : 0, event->flags};
    pthread_mutex_unlock(&lock);
    return 0;
}

cu_result cuEventSynchronize(cu_event event)
{
    NEED_RELAXED_MODE();
    if (!(event->flags & UCM_CU_EVENT_BLOCKING_SYNC))
        broken("a wait that spins on a core");
    if (stand_in.fails_waits)
        return FAILED;
    stand_in.waits_for_copies += event->stream && event->stream->has_copied;
    wait_for(event->stream, event->mark);
    return 0;
}

cu_result cuMemAlloc_v2(cu_address *address, size_t bytes)
{
    NEED_RELAXED_MODE();
    if (stand_in.no_device_memory)
        return OUT_OF_MEMORY;
    *address = (uintptr_t)malloc(bytes) | STAND_IN_DEVICE_BIAS;
    stand_in.live_objects++;
    stand_in.device_bytes += bytes;
    return 0;
}

cu_result cuMemFree_v2(cu_address address)
{
    free(on_host(address));
    stand_in.live_objects--;
    return 0;
}

/* Sets the first region that starts at `start`. */
static cu_result set_region(const void *start, const char *memory, size_t bytes)
{
    pthread_mutex_lock(&lock);
    size_t i = 0;
    while (i < MAX_REGIONS && pinned[i].start != start)
        i++;
    if (i < MAX_REGIONS) {
        pinned[i].start = memory;
        pinned[i].end = memory ? memory + bytes : NULL;
        stand_in.live_objects += memory ? 1 : -1;
    }
    pthread_mutex_unlock(&lock);
    return i < MAX_REGIONS ? 0 : broken("no such pinned region");
}

cu_result cuMemHostRegister_v2(void *memory, size_t bytes, unsigned flags)
{
    NEED_RELAXED_MODE();
    stand_in.registrations++;
    return stand_in.no_pinning ? OUT_OF_MEMORY : set_region(NULL, memory, bytes);
}

cu_result cuMemHostUnregister(void *memory)
{
    return set_region(memory, NULL, 0);
}

cu_result cuMemAllocHost_v2(void **memory, size_t bytes)
{
    NEED_RELAXED_MODE();
    *memory = calloc(bytes, 1);
    return set_region(NULL, *memory, bytes);
}

cu_result cuMemFreeHost(void *memory)
{
    cu_result result = set_region(memory, NULL, 0);
    free(memory);
    return result;
}

enum place { PAGEABLE, PINNED, ASTRIDE };

static enum place place_of(const char *host, size_t bytes)
{
    bool inside = false, astride = false;
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < MAX_REGIONS; i++) {
        if (!pinned[i].start || host >= pinned[i].end || host + bytes <= pinned[i].start)
            continue;
        inside = true;
        astride |= host < pinned[i].start || host + bytes > pinned[i].end;
    }
    pthread_mutex_unlock(&lock);
    return astride ? ASTRIDE : inside ? PINNED : PAGEABLE;
}

static cu_result copy(cu_stream stream, void *to, const void *from, const char *host, size_t bytes,
                      bool in_batch)
{
    NEED_CONTEXT();
    enum place place = place_of(host, bytes);
    if (place == ASTRIDE)
        return broken("a copy that crosses the edge of a pinned region");
    if (stand_in.copies_until_failure > 0 && --stand_in.copies_until_failure == 0)
        return FAILED;
    stand_in.copies++;
    stand_in.pageable_copies += place == PAGEABLE;
    stream->has_copied = true;
    return submit(
        stream,
        (struct work){
            .run = run_copy, .to = to, .from = from, .count = bytes, .is_prompt = in_batch});
}

cu_result cuMemcpyHtoDAsync_v2(cu_address to, const void *from, size_t bytes, cu_stream stream)
{
    return copy(stream, on_host(to), from, from, bytes, false);
}

cu_result cuMemcpyDtoHAsync_v2(void *to, cu_address from, size_t bytes, cu_stream stream)
{
    return copy(stream, to, on_host(from), to, bytes, false);
}

/* Backwards, since a batch promises no order. */
// NOLINTBEGIN(readability-non-const-parameter)
cu_result cuMemcpyBatchAsync(cu_address *to, cu_address *from, size_t *sizes, size_t count,
                             struct CUmemcpyAttributes_st *attributes, size_t *firsts,
                             size_t attribute_count, size_t *failed, cu_stream stream)
// NOLINTEND(readability-non-const-parameter)
{
    if (stand_in.no_batches)
        return UCM_CUDA_ERROR_NOT_SUPPORTED;
    if (attribute_count != 1 || firsts[0] != 0 || !failed ||
        ((struct cu_copy_attributes *)attributes)->source_order == 0)
        return broken("a batch with a copy that has no attributes");
    stand_in.batches++;
    cu_result result = 0;
    for (size_t i = count; i-- > 0 && result == 0;) {
        bool loads = to[i] & STAND_IN_DEVICE_BIAS;
        void *host = (void *)(uintptr_t)(loads ? from[i] : to[i]);
        result = loads ? copy(stream, on_host(to[i]), host, host, sizes[i], i + 1 < count)
                       : copy(stream, host, on_host(from[i]), host, sizes[i], i + 1 < count);
    }
    return result;
}

cu_result cuModuleLoadData(cu_module *module, const void *image)
{
    NEED_CONTEXT();
    if (stand_in.no_compiler)
        return JIT_MISSING;
    *module = (cu_module)&singleton;
    stand_in.live_objects++;
    return 0;
}

cu_result cuModuleUnload(cu_module module)
{
    stand_in.live_objects--;
    return 0;
}

cu_result cuModuleGetFunction(cu_function *function, cu_module module, const char *name)
{
    *function = (cu_function)&singleton;
    return 0;
}

cu_result cuLaunchKernel(cu_function function, unsigned blocks, unsigned y, unsigned z,
                         unsigned threads, unsigned ty, unsigned tz, unsigned shared,
                         cu_stream stream, void **arguments, void **extra)
{
    NEED_CONTEXT();
    if (!function || blocks == 0 || threads == 0 || threads > 1024)
        return broken("a launch with no function or an impossible shape");
    const char *table = *(const char **)arguments[0];
    if (place_of(table, blocks * sizeof(struct ucm_move)) != PINNED)
        return broken("a kernel that reads host memory which is not pinned");
    stand_in.launches++;
    return submit(stream, (struct work){.run = run_kernel, .from = table, .count = blocks});
}

// NOLINTEND(misc-unused-parameters)
