/* On x86 this file alone is compiled for AVX2, so it holds nothing but the kernels. */
#if defined(__AVX2__)
#define LANES 8
#elif defined(__aarch64__)
#define LANES 4
#else
#define LANES 1
#endif
#include "sparse/score_lanes.h"

const struct ucm_sparse_kernels ucm_sparse_simd_kernels = UCM_SPARSE_KERNELS;
