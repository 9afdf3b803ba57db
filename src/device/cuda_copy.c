/* The GPU's copy engines run beside the model, whereas a kernel of ours waits for the model's. So
 * pieces move by DMA, unless they are so small that starting a DMA for each would cost more. Those
 * share a DMA through a staging buffer, and one kernel. */
#include "device/cuda_copy.h"

#include "base/sys.h"

#include <stdlib.h>

/* The least that is worth a DMA of its own. vLLM measured the second on an H100. */
#define SINGLE_DMA_BYTES UCM_MIB
#define BATCHED_DMA_BYTES (28 * UCM_KIB)
#define MOVE_BYTES (32 * UCM_KIB) /* for one block of threads */
#define KERNEL_THREADS 256

struct transfer {
    struct ucm_cuda *cuda;
    const struct ucm_cuda_channel *channel;
    enum ucm_direction direction;
    cu_result result; /* the first error; nothing is queued after it */

    /* Those from the first on have yet to be queued. */
    cu_address *hosts, *devices;
    size_t *sizes;
    size_t first_dma, dma_count;
    size_t first_move, move_count;
    size_t staged_bytes;
};

static cu_result queue_batch(const struct transfer *transfer)
{
    struct cu_copy_attributes attributes = {.source_order = UCM_CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
                                            .flags =
                                                UCM_CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE};
    size_t first = transfer->first_dma, first_with_attributes = 0, failed = 0;
    cu_address *hosts = transfer->hosts + first, *devices = transfer->devices + first;
    bool loads = transfer->direction == UCM_TO_ENGINE;
    return transfer->cuda->driver.cuMemcpyBatchAsync(
        loads ? devices : hosts, loads ? hosts : devices, transfer->sizes + first,
        transfer->dma_count - first, (void *)&attributes, &first_with_attributes, 1, &failed,
        transfer->channel->stream);
}

static cu_result queue_one(const struct transfer *transfer, size_t dma)
{
    const struct ucm_cuda_driver *driver = &transfer->cuda->driver;
    void *host = (void *)(uintptr_t)transfer->hosts[dma];
    cu_address device = transfer->devices[dma];
    cu_stream stream = transfer->channel->stream;
    return transfer->direction == UCM_TO_ENGINE
               ? driver->cuMemcpyHtoDAsync_v2(device, host, transfer->sizes[dma], stream)
               : driver->cuMemcpyDtoHAsync_v2(host, device, transfer->sizes[dma], stream);
}

static void queue_dmas(struct transfer *transfer)
{
    if (transfer->result == 0 && transfer->dma_count > transfer->first_dma + 1 &&
        atomic_load(&transfer->cuda->has_batches)) {
        cu_result result = queue_batch(transfer);
        if (result == UCM_CUDA_ERROR_NOT_SUPPORTED) {
            atomic_store(&transfer->cuda->has_batches, false);
        } else {
            transfer->result = result;
            transfer->first_dma = transfer->dma_count;
        }
    }
    for (; transfer->first_dma < transfer->dma_count; transfer->first_dma++)
        if (transfer->result == 0)
            transfer->result = queue_one(transfer, transfer->first_dma);
}

static void queue_kernel(struct transfer *transfer)
{
    struct ucm_move *table = transfer->channel->moves + transfer->first_move;
    unsigned count = (unsigned)(transfer->move_count - transfer->first_move);
    void *arguments[] = {(void *)&table};
    if (transfer->result == 0 && count > 0)
        transfer->result = transfer->cuda->driver.cuLaunchKernel(
            transfer->cuda->kernel, count, 1, 1, KERNEL_THREADS, 1, 1, 0, transfer->channel->stream,
            arguments, NULL);
    transfer->first_move = transfer->move_count;
}

/* The stream's order lets what follows use the staging buffer again. */
static void queue_all(struct transfer *transfer)
{
    if (transfer->direction == UCM_FROM_ENGINE)
        queue_kernel(transfer);
    queue_dmas(transfer);
    queue_kernel(transfer);
    transfer->staged_bytes = 0;
}

static void drain(struct transfer *transfer)
{
    const struct ucm_cuda_driver *driver = &transfer->cuda->driver;
    const struct ucm_cuda_channel *channel = transfer->channel;
    queue_all(transfer);
    /* Waiting on this event sleeps; waiting on the stream spins on a core that the engine needs. */
    cu_result result = driver->cuEventRecord(channel->drained, channel->stream);
    if (result == 0)
        result = driver->cuEventSynchronize(channel->drained);
    if (result != 0)
        driver->cuStreamSynchronize(channel->stream);
    if (transfer->result == 0)
        transfer->result = result;
    transfer->first_move = transfer->move_count = 0;
}

/* Adds the moves between the piece and the staging buffer, and returns its place there. */
static cu_address stage(struct transfer *transfer, const struct ucm_piece *piece)
{
    if (transfer->move_count + ucm_divide_up(piece->bytes, MOVE_BYTES) > UCM_CUDA_MAX_MOVES)
        drain(transfer); /* the stream may not have read the table yet */
    if (transfer->staged_bytes + piece->bytes > UCM_CUDA_STAGING_BYTES)
        queue_all(transfer);
    cu_address staged = transfer->channel->staging + transfer->staged_bytes;
    transfer->staged_bytes += piece->bytes;
    for (size_t at = 0; at < piece->bytes; at += MOVE_BYTES) {
        uint64_t bytes = ucm_min(MOVE_BYTES, piece->bytes - at);
        transfer->channel->moves[transfer->move_count++] =
            transfer->direction == UCM_TO_ENGINE
                ? (struct ucm_move){piece->engine + at, staged + at, bytes}
                : (struct ucm_move){staged + at, piece->engine + at, bytes};
    }
    return staged;
}

static void add_dma(struct transfer *transfer, const struct ucm_piece *piece, cu_address device)
{
    size_t last = transfer->dma_count - 1;
    if (piece->continues && transfer->dma_count > transfer->first_dma &&
        transfer->devices[last] + transfer->sizes[last] == device) {
        transfer->sizes[last] += piece->bytes;
        return;
    }
    transfer->hosts[transfer->dma_count] = (uintptr_t)piece->host;
    transfer->devices[transfer->dma_count] = device;
    transfer->sizes[transfer->dma_count++] = piece->bytes;
}

/* Joins the pieces that follow each other on both sides, and returns their number. */
static size_t join(const struct ucm_piece *pieces, size_t count, struct ucm_piece *run)
{
    size_t joined = 1;
    for (*run = pieces[0]; joined < count && pieces[joined].continues &&
                           pieces[joined].engine == run->engine + run->bytes;
         joined++)
        run->bytes += pieces[joined].bytes;
    return joined;
}

static size_t least_for_dma(const struct transfer *transfer)
{
    if (!transfer->channel->staging)
        return 0;
    return atomic_load(&transfer->cuda->has_batches) ? BATCHED_DMA_BYTES : SINGLE_DMA_BYTES;
}

cu_result ucm_cuda_copy(struct ucm_cuda *cuda, const struct ucm_cuda_channel *channel,
                        enum ucm_direction direction, const struct ucm_piece *pieces, size_t count)
{
    struct transfer transfer = {.cuda = cuda, .channel = channel, .direction = direction};
    transfer.hosts = UCM_SYS_POINTER(calloc, count, 2 * sizeof(cu_address) + sizeof(size_t));
    if (!transfer.hosts)
        return UCM_CUDA_ERROR_OUT_OF_MEMORY;
    transfer.devices = transfer.hosts + count;
    transfer.sizes = (size_t *)(transfer.devices + count);

    size_t least = least_for_dma(&transfer);
    for (size_t done = 0; done < count && transfer.result == 0;) {
        struct ucm_piece run;
        done += join(pieces + done, count - done, &run);
        bool suits_kernel = run.bytes < least && (run.engine | run.bytes) % UCM_MOVE_ALIGNMENT == 0;
        add_dma(&transfer, &run, suits_kernel ? stage(&transfer, &run) : run.engine);
    }
    drain(&transfer);
    free(transfer.hosts);
    return transfer.result;
}
