#define LANES 1
#include "sparse/score_lanes.h"

const struct ucm_sparse_kernels ucm_sparse_plain_kernels = UCM_SPARSE_KERNELS;

const struct ucm_sparse_kernels *ucm_sparse_kernels(const struct ucm_sparse_model *model)
{
    bool has_simd = true;
#ifdef __x86_64__ /* whatever has these has F16C too, which older compilers cannot ask for */
    has_simd = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#endif
    return has_simd && !model->is_plain ? &ucm_sparse_simd_kernels : &ucm_sparse_plain_kernels;
}
