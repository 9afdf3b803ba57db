/* Large pieces move by DMA. Small ones share one DMA to a staging buffer and a kernel, because a
 * DMA costs microseconds to start, in which the link could move tens of kilobytes. */
#include "base/kernels.h"
#include "device/cuda.h"

#define DMA_BYTES (64 * UCM_KIB)
#define KERNEL_THREADS 256

struct transfer {
    const struct ucm_cuda *cuda;
    const struct ucm_cuda_channel *channel;
    enum ucm_direction direction;
    cu_result result; /* the first error; nothing is queued after it */
    size_t moves_queued;
};

static void dma(struct transfer *transfer, uint8_t *host, cu_address device, size_t bytes)
{
    const struct ucm_cuda_driver *driver = &transfer->cuda->driver;
    cu_stream stream = transfer->channel->stream;
    if (transfer->result != 0)
        return;
    transfer->result = transfer->direction == UCM_TO_ENGINE
                           ? driver->cuMemcpyHtoDAsync_v2(device, host, bytes, stream)
                           : driver->cuMemcpyDtoHAsync_v2(host, device, bytes, stream);
}

static void drain(struct transfer *transfer)
{
    const struct ucm_cuda_driver *driver = &transfer->cuda->driver;
    const struct ucm_cuda_channel *channel = transfer->channel;
    /* Waiting on this event sleeps; waiting on the stream spins on a core that the engine needs. */
    cu_result result = driver->cuEventRecord(channel->drained, channel->stream);
    if (result == 0)
        result = driver->cuEventSynchronize(channel->drained);
    if (result != 0)
        driver->cuStreamSynchronize(channel->stream);
    if (transfer->result == 0)
        transfer->result = result;
    transfer->moves_queued = 0;
}

/* Runs the kernel between the staging buffer and the pieces, which lie in it back to back. */
static void launch(struct transfer *transfer, const struct ucm_piece *pieces, size_t count)
{
    const struct ucm_cuda_driver *driver = &transfer->cuda->driver;
    const struct ucm_cuda_channel *channel = transfer->channel;
    if (transfer->moves_queued + count > UCM_CUDA_MAX_MOVES)
        drain(transfer); /* the stream may not have read the table yet */
    if (transfer->result != 0)
        return;

    struct ucm_move *moves = channel->moves + transfer->moves_queued;
    transfer->moves_queued += count;
    uint64_t staged = channel->staging;
    for (size_t i = 0; i < count; staged += pieces[i++].bytes)
        moves[i] = transfer->direction == UCM_TO_ENGINE
                       ? (struct ucm_move){pieces[i].engine, staged, pieces[i].bytes}
                       : (struct ucm_move){staged, pieces[i].engine, pieces[i].bytes};

    cu_address table = channel->staging + UCM_CUDA_STAGING_BYTES;
    void *arguments[] = {&table};
    transfer->result =
        driver->cuMemcpyHtoDAsync_v2(table, moves, count * sizeof *moves, channel->stream);
    if (transfer->result == 0)
        transfer->result =
            driver->cuLaunchKernel(transfer->cuda->kernel, (unsigned)count, 1, 1, KERNEL_THREADS, 1,
                                   1, 0, channel->stream, arguments, NULL);
}

static bool suits_kernel(const struct ucm_piece *piece)
{
    return piece->bytes < DMA_BYTES && (piece->engine | piece->bytes) % UCM_MOVE_ALIGNMENT == 0;
}

/* Queues the longest run of pieces that one DMA can serve, and returns their number. */
static size_t queue_run(struct transfer *transfer, const struct ucm_piece *pieces, size_t count)
{
    size_t direct = 1, bytes = pieces[0].bytes;
    while (direct < count && pieces[direct].continues &&
           pieces[direct].engine == pieces[0].engine + bytes)
        bytes += pieces[direct++].bytes;

    size_t staged = 0, staged_bytes = 0;
    if (transfer->channel->staging && bytes < DMA_BYTES)
        while (staged < ucm_min(count, UCM_CUDA_MAX_MOVES) && suits_kernel(&pieces[staged]) &&
               (staged == 0 || pieces[staged].continues) &&
               staged_bytes + pieces[staged].bytes <= UCM_CUDA_STAGING_BYTES)
            staged_bytes += pieces[staged++].bytes;

    if (staged <= direct) {
        dma(transfer, pieces[0].host, pieces[0].engine, bytes);
        return direct;
    }
    if (transfer->direction == UCM_FROM_ENGINE)
        launch(transfer, pieces, staged);
    dma(transfer, pieces[0].host, transfer->channel->staging, staged_bytes);
    if (transfer->direction == UCM_TO_ENGINE)
        launch(transfer, pieces, staged);
    return staged;
}

static void extend_sums(const struct ucm_piece *pieces, size_t count)
{
    for (const struct ucm_piece *piece = pieces; piece < pieces + count; piece++)
        if (piece->sum)
            *piece->sum = ucm_crc32c(*piece->sum, piece->host, piece->bytes);
}

cu_result ucm_cuda_copy(const struct ucm_cuda *cuda, const struct ucm_cuda_channel *channel,
                        enum ucm_direction direction, const struct ucm_piece *pieces, size_t count,
                        cu_event fence)
{
    struct transfer transfer = {.cuda = cuda, .channel = channel, .direction = direction};
    transfer.result = cuda->driver.cuStreamWaitEvent(channel->stream, fence, 0);
    for (size_t done = 0; done < count && transfer.result == 0;)
        done += queue_run(&transfer, pieces + done, count - done);

    if (direction == UCM_TO_ENGINE)
        extend_sums(pieces, count); /* while the DMA runs */
    drain(&transfer);
    if (direction == UCM_FROM_ENGINE)
        extend_sums(pieces, count);
    return transfer.result;
}
