/* Large pieces move by DMA. Small ones share one DMA to a staging buffer and a kernel, because a
 * DMA costs microseconds to start, in which the link could move a hundred kilobytes. */
#include "device/cuda_copy.h"

#define DMA_BYTES UCM_MIB
#define MOVE_BYTES (32 * UCM_KIB) /* for one block of threads */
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

static size_t moves_for(const struct ucm_piece *piece)
{
    return ucm_divide_up(piece->bytes, MOVE_BYTES);
}

/* Runs the kernel between the staging buffer and the pieces, which lie in it back to back. */
static void launch(struct transfer *transfer, const struct ucm_piece *pieces, size_t count,
                   size_t move_count)
{
    const struct ucm_cuda_channel *channel = transfer->channel;
    if (transfer->moves_queued + move_count > UCM_CUDA_MAX_MOVES)
        drain(transfer); /* the stream may not have read the table yet */
    if (transfer->result != 0)
        return;

    struct ucm_move *table = channel->moves + transfer->moves_queued, *move = table;
    transfer->moves_queued += move_count;
    uint64_t staged = channel->staging;
    for (const struct ucm_piece *piece = pieces; piece < pieces + count; staged += piece++->bytes) {
        for (size_t at = 0; at < piece->bytes; at += MOVE_BYTES) {
            uint64_t bytes = ucm_min(MOVE_BYTES, piece->bytes - at);
            *move++ = transfer->direction == UCM_TO_ENGINE
                          ? (struct ucm_move){piece->engine + at, staged + at, bytes}
                          : (struct ucm_move){staged + at, piece->engine + at, bytes};
        }
    }
    void *arguments[] = {(void *)&table};
    transfer->result = transfer->cuda->driver.cuLaunchKernel(
        transfer->cuda->kernel, (unsigned)move_count, 1, 1, KERNEL_THREADS, 1, 1, 0,
        channel->stream, arguments, NULL);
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

    size_t staged = 0, staged_bytes = 0, moves = 0;
    if (transfer->channel->staging && bytes < DMA_BYTES)
        while (staged < count && suits_kernel(&pieces[staged]) &&
               (staged == 0 || pieces[staged].continues) &&
               staged_bytes + pieces[staged].bytes <= UCM_CUDA_STAGING_BYTES &&
               moves + moves_for(&pieces[staged]) <= UCM_CUDA_MAX_MOVES) {
            moves += moves_for(&pieces[staged]);
            staged_bytes += pieces[staged++].bytes;
        }

    if (staged <= direct) {
        dma(transfer, pieces[0].host, pieces[0].engine, bytes);
        return direct;
    }
    if (transfer->direction == UCM_FROM_ENGINE)
        launch(transfer, pieces, staged, moves);
    dma(transfer, pieces[0].host, transfer->channel->staging, staged_bytes);
    if (transfer->direction == UCM_TO_ENGINE)
        launch(transfer, pieces, staged, moves);
    return staged;
}

cu_result ucm_cuda_copy(const struct ucm_cuda *cuda, const struct ucm_cuda_channel *channel,
                        enum ucm_direction direction, const struct ucm_piece *pieces, size_t count,
                        cu_event fence)
{
    struct transfer transfer = {.cuda = cuda, .channel = channel, .direction = direction};
    transfer.result = cuda->driver.cuStreamWaitEvent(channel->stream, fence, 0);
    for (size_t done = 0; done < count && transfer.result == 0;)
        done += queue_run(&transfer, pieces + done, count - done);
    drain(&transfer);
    return transfer.result;
}
