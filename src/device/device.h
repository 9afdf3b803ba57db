/* A device moves bytes between an engine's memory and the host's. Any thread may call. */
#ifndef UCM_DEVICE_DEVICE_H
#define UCM_DEVICE_DEVICE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum ucm_direction { UCM_TO_ENGINE, UCM_FROM_ENGINE };

struct ucm_piece {
    uint8_t *host;
    uint64_t engine;
    size_t bytes;
    uint32_t *checksum; /* if not NULL, a CRC-32C to extend over the host's bytes, in piece order */
    /* The host bytes directly follow the previous piece's, in the same allocation. Equal addresses
     * do not show that, and CUDA refuses a copy that spans two registrations. */
    bool continues;
};

/* The point in the engine's work that a copy must wait for. */
struct ucm_fence;

struct ucm_device {
    const struct ucm_device_ops *ops;
    size_t step_bytes;  /* the bytes that one call of `copy` should move */
    size_t group_bytes; /* the same from Cache, by joining records; 0 where that gains nothing */
};

struct ucm_device_ops {
    /* Returns when no byte moves any more, on failure too. */
    int (*copy)(struct ucm_device *device, enum ucm_direction direction,
                const struct ucm_piece *pieces, size_t count);
    void (*close)(struct ucm_device *device);

    /* In doubt, true. NULL where a copy with a wrong address only fails. */
    bool (*has_memory_at)(uint64_t address);
    /* NULL where the engine's work is done by the time it hands over an address. */
    int (*make_fence)(struct ucm_device *device, uint64_t stream, uint64_t event,
                      struct ucm_fence **out);
    /* Sleeps until the fence has passed, and frees it. */
    int (*await_fence)(struct ucm_device *device, struct ucm_fence *fence);
    /* Makes copies with this host memory fast. NULL if not needed. */
    int (*pin)(struct ucm_device *device, void *memory, size_t bytes);
    void (*unpin)(struct ucm_device *device, void *memory); /* before it is unmapped */
};

struct ucm_device *ucm_host_device(void);
int ucm_cuda_device_open(unsigned ordinal, struct ucm_device **out);

#endif
