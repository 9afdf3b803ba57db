/* On x86 this file is compiled for AVX2, so it holds nothing but the kernel. */
#if defined(__AVX2__)
#define LANES 8
#elif defined(__aarch64__)
#define LANES 4
#else
#define LANES 1
#endif
#include "rope/attend_lanes.h"

void ucm_attend_span_simd(const struct ucm_rope_span *span)
{
    attend_span(span);
}
