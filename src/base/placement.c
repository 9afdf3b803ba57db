#include "base/placement.h"

#include "base/sys.h"

#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#define MAX_NODES 1024

void ucm_interleave(void *memory, size_t bytes)
{
    int policy = 0;
    uint64_t nodes[MAX_NODES / 64] = {0};
    if (UCM_SYS(syscall, SYS_get_mempolicy, &policy, NULL, 0UL, NULL, 0UL) == 0 &&
        policy == MPOL_DEFAULT &&
        UCM_SYS(syscall, SYS_get_mempolicy, NULL, nodes, (size_t)MAX_NODES, NULL,
                (size_t)MPOL_F_MEMS_ALLOWED) == 0)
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
