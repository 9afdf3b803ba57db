#define LANES 1
#include "codec/kernels_lanes.h"

const struct ucm_codec_kernels ucm_codec_plain_kernels = UCM_CODEC_KERNELS;
