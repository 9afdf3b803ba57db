#ifndef UCM_SPARSE_ELEMENT_H
#define UCM_SPARSE_ELEMENT_H

#include "base/half.h"
#include "sparse/types.h"

static inline float ucm_element(int dtype, const void *array, int64_t index)
{
    if (dtype == UCM_FLOAT32)
        return ((const float *)array)[index];
    uint16_t bits = ((const uint16_t *)array)[index];
    return dtype == UCM_FLOAT16 ? ucm_float_of_half(bits) : ucm_float_of_bits((uint32_t)bits << 16);
}

#endif
