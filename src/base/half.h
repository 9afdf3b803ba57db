/* 16-bit floats, in any CPU's instructions. */
#ifndef UCM_BASE_HALF_H
#define UCM_BASE_HALF_H

#include <stdint.h>
#include <string.h>

#define UCM_HALF_MAX 65504.0F

static inline float ucm_float_of_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t ucm_bits_of_float(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* Infinities and NaNs come out as large numbers. */
static inline float ucm_float_of_half(uint16_t half)
{
    uint32_t magnitude = half & 0x7fffU;
    float value = magnitude < 0x400 ? (float)magnitude * 0x1p-24F
                                    : ucm_float_of_bits((magnitude << 13) + (112U << 23));
    return half & 0x8000 ? -value : value;
}

/* To the nearest, and ties to even. What is too large, or NaN, gives the largest. */
static inline uint16_t ucm_half_of_float(float value)
{
    uint32_t sign = ucm_bits_of_float(value) >> 16 & 0x8000;
    uint32_t bits = ucm_bits_of_float(value) & 0x7fffffff;
    if (bits >= ucm_bits_of_float(UCM_HALF_MAX))
        return (uint16_t)(sign | 0x7bff);
    if (bits < ucm_bits_of_float(0x1p-14F)) /* a float near one half has steps of 2^-24 */
        return (uint16_t)(sign | (ucm_bits_of_float(ucm_float_of_bits(bits) + 0.5F) & 0x7ff));
    return (uint16_t)(sign | (bits - (112U << 23) + 0xfff + (bits >> 13 & 1)) >> 13);
}

#endif
