/* A stand-in for libcuda.so.1, for machines without a GPU.
 *
 * Each stream is a thread that runs its work late, by a random delay, so a missing wait shows as
 * wrong bytes. Device addresses fault when the host touches them. A call that breaks a rule of the
 * real driver fails and is counted. The scatter kernel is emulated in C: its PTX does not run here.
 */
#ifndef UCM_HARNESS_STAND_IN_DRIVER_H
#define UCM_HARNESS_STAND_IN_DRIVER_H

#include "device/cuda_driver.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* Host memory, plus this, is device memory. */
#define STAND_IN_DEVICE_BIAS (UINT64_C(1) << 62)

struct stand_in {
    atomic_bool no_compiler, no_device_memory, no_pinning, no_batches, fails_waits;
    atomic_int copies_until_failure; /* 0: none fails */

    atomic_int broken_rules, copies, pageable_copies, batches, launches, registrations;
    atomic_int calls;            /* that begin by making a context current */
    atomic_int waits_for_copies; /* on an event that follows one */
    atomic_int queued;           /* work that no stream has finished */
    atomic_int live_objects; /* streams, events, modules, allocations, registrations, contexts */
    _Atomic uint64_t device_bytes;
};
extern struct stand_in stand_in;

// NOLINTNEXTLINE(bugprone-macro-parentheses): a declarator
#define STAND_IN_DECLARE(name, parameters) cu_result name parameters;
UCM_CUDA_CALLS(STAND_IN_DECLARE)
UCM_CUDA_OPTIONAL_CALLS(STAND_IN_DECLARE)

/* Queues the engine's own work on a stream. */
void stand_in_enqueue(cu_stream stream, void (*work)(void *), void *argument);

#endif
