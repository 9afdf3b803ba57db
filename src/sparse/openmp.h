/* A loop on the engine's own OpenMP threads. They spin between its operations, so threads of ours
 * would have to fight them for their cores. With no OpenMP in the process, it is a plain loop. */
#ifndef UCM_SPARSE_OPENMP_H
#define UCM_SPARSE_OPENMP_H

#include <stdbool.h>
#include <stddef.h>

void ucm_parallel_for(size_t count, bool use_openmp, void (*work)(void *state, size_t item),
                      void *state);

#endif
