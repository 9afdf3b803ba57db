/* On x86 this file alone is compiled for AVX2, so it holds nothing but the kernels. */
#if defined(__AVX2__)
#include <immintrin.h>
#define LANES 16
#elif defined(__aarch64__)
#define LANES 8
#else
#define LANES 1
#endif
#include "codec/kernels_lanes.h"

const struct ucm_codec_kernels ucm_codec_simd_kernels = UCM_CODEC_KERNELS;
