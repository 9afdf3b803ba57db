/* Sparse attention on the host: which of its blocks a request attends to. The calls
 * keep no state, so any thread may make them. */
#ifndef UCM_SPARSE_SPARSE_H
#define UCM_SPARSE_SPARSE_H

#include "python_abi.h"
#include "sparse/types.h"

/* One layer's slots, for a request whose candidates are not on the device. */
struct ucm_sparse_slots {
    int *holders; /* the block in each, or -1 */
    bool *live;   /* whether it is attended to */
    int count;
};

#endif
