/* On x86 this file is compiled for AVX-512, so it holds nothing but the kernel. */
#include "rope/span.h"

#ifdef __x86_64__
#define LANES 16
#include "rope/attend_lanes.h"

void ucm_attend_span_wide(const struct ucm_rope_span *span)
{
    attend_span(span);
}
#endif
