#define LANES 1
#include "rope/attend_lanes.h"

void ucm_attend_span_plain(const struct ucm_rope_span *span)
{
    attend_span(span);
}
