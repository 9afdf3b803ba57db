#include "base/placement.h"

#include "base/sys.h"
#include "base/util.h"

#include <linux/mempolicy.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#define MAX_NODES 1024

static bool has_node(const uint64_t *nodes, unsigned long node)
{
    return nodes[node / 64] >> (node % 64) & 1;
}

/* A node with no CPU may be a GPU's own memory, or a slow expander's. The list is like 0-1,4. */
static bool pick_nodes_with_cpus(const uint64_t *allowed, uint64_t *picked)
{
    char list[256] = "";
    FILE *file = UCM_SYS_POINTER(fopen, "/sys/devices/system/node/has_cpu", "re");
    bool has_list = file && fgets(list, sizeof list, file), has_any = false;
    if (file)
        fclose(file);
    for (char *at = list; has_list && *at >= '0' && *at <= '9'; at += *at == ',') {
        unsigned long node = strtoull(at, &at, 10);
        unsigned long last = *at == '-' ? strtoull(at + 1, &at, 10) : node;
        for (; node <= last && node < MAX_NODES; node++) {
            picked[node / 64] |= (uint64_t)has_node(allowed, node) << (node % 64);
            has_any |= has_node(allowed, node);
        }
    }
    return has_any;
}

void ucm_interleave(void *memory, size_t bytes)
{
    int policy = 0;
    uint64_t allowed[MAX_NODES / 64] = {0}, nodes[MAX_NODES / 64] = {0};
    if (UCM_SYS(syscall, SYS_get_mempolicy, &policy, NULL, 0UL, NULL, 0UL) == 0 &&
        policy == MPOL_DEFAULT &&
        UCM_SYS(syscall, SYS_get_mempolicy, NULL, allowed, (size_t)MAX_NODES, NULL,
                (size_t)MPOL_F_MEMS_ALLOWED) == 0 &&
        pick_nodes_with_cpus(allowed, nodes))
        UCM_SYS(syscall, SYS_mbind, memory, bytes, (size_t)MPOL_INTERLEAVE, nodes,
                (size_t)MAX_NODES, 0U);
}

/* MADV_HUGEPAGE would do nothing where shmem_enabled is `never`, as it is by default. A collapse
 * works there too. It needs one page to start from, and is quick while the rest is a hole. */
void ucm_make_huge(uint8_t *memory, size_t bytes)
{
    for (size_t at = -(uintptr_t)memory % UCM_HUGE_PAGE_BYTES; at + UCM_HUGE_PAGE_BYTES <= bytes;
         at += UCM_HUGE_PAGE_BYTES) {
        int rc = UCM_SYS(madvise, memory + at, 1, MADV_POPULATE_WRITE);
        if (rc == 0)
            rc = UCM_SYS(madvise, memory + at, UCM_HUGE_PAGE_BYTES, MADV_COLLAPSE);
        if (rc < 0 && rc != -EAGAIN && rc != -EBUSY)
            return;
    }
}
