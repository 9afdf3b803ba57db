#ifndef UCM_BASE_MEMORY_H
#define UCM_BASE_MEMORY_H

#include <stdint.h>

/* Memory that can be taken without swapping, within the limit of this process's cgroup and of each
 * one above it. */
uint64_t ucm_available_memory(void);

#endif
