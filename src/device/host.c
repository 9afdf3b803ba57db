#include "base/kernels.h"
#include "base/sys.h"
#include "base/util.h"
#include "device/device.h"

#include <sys/mman.h>
#include <unistd.h>

static int host_copy(struct ucm_device *device, enum ucm_direction direction,
                     const struct ucm_piece *pieces, size_t count)
{
    (void)device;
    const struct ucm_kernels *kernels = ucm_kernels();
    for (const struct ucm_piece *piece = pieces; piece < pieces + count; piece++) {
        uint8_t *engine = (uint8_t *)(uintptr_t)piece->engine;
        uint8_t *to = direction == UCM_TO_ENGINE ? engine : piece->host;
        const uint8_t *from = direction == UCM_TO_ENGINE ? piece->host : engine;
        if (piece->checksum)
            *piece->checksum = kernels->copy_and_checksum(*piece->checksum, to, from, piece->bytes);
        else
            kernels->copy(to, from, piece->bytes);
    }
    kernels->fence();
    return 0;
}

/* MS_ASYNC does nothing but find the mapping. */
static bool host_has_memory_at(uint64_t address)
{
    uint64_t page = address - address % (uint64_t)getpagesize();
    return UCM_SYS(msync, (void *)(uintptr_t)page, 1, MS_ASYNC) != -ENOMEM;
}

static void host_close(struct ucm_device *device)
{
    (void)device;
}

struct ucm_device *ucm_host_device(void)
{
    static const struct ucm_device_ops ops = {
        .copy = host_copy, .close = host_close, .has_memory_at = host_has_memory_at};
    /* Bytes just read from a file are still in the core's own cache at this step. */
    static struct ucm_device device = {.ops = &ops, .step_bytes = 192 * UCM_KIB};
    return &device;
}
