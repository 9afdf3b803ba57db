/* Sparse attention on the host: which of its blocks a request attends to. For UCM's own Python
 * package, which checks the arguments. The calls keep no state, so any thread may make them. */
#ifndef UCM_SPARSE_SPARSE_H
#define UCM_SPARSE_SPARSE_H

#include "sparse/types.h"
#include "ucm/base.h"

#include <stdbool.h>

/* Refuses a shape that the kernels cannot take, or else completes it. Needs none of its memory. */
UCM_API int ucm_private_sparse_measure(struct ucm_sparse_model *model);

/* Notes each row's query, and summarises its blocks up to `end`. Strides are in elements. */
UCM_API void ucm_private_sparse_observe(const struct ucm_sparse_model *model,
                                        const struct ucm_sparse_batch *batch, int layer,
                                        const void *queries, int64_t token_stride,
                                        int64_t head_stride);

/* Scores each row's candidates and chooses the best, in their order. Of equals, the later win.
 * With `use_openmp`, it shares the work among the calling thread's OpenMP threads. */
UCM_API int ucm_private_sparse_select(const struct ucm_sparse_model *model,
                                      const struct ucm_sparse_batch *batch, int layer,
                                      bool use_openmp);

/* Writes each row's blocks over its row of `table`, with the partly filled one last. */
UCM_API void ucm_private_sparse_write_table(const struct ucm_sparse_model *model,
                                            const struct ucm_sparse_batch *batch, int layer,
                                            int *table, int table_stride);

/* One layer's slots, for a request whose candidates are not on the device. */
struct ucm_sparse_slots {
    int *holders; /* the block in each, or -1 */
    bool *live;   /* whether it is attended to */
    int count;
};

/* Makes the slots of the best `keep` candidates live, and gives slots to those that have none. If
 * there are spare slots, no live one is given away, so fewer blocks may change. Returns how many
 * slots need a load, and lists them in `loads`. */
UCM_API int ucm_private_sparse_assign(const float *scores, int first, int end, int keep,
                                      const struct ucm_sparse_slots *slots, int *loads);

#endif
