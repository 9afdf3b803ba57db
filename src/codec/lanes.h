/* Vectors of LANES words. Define LANES first: a line is then handled in 16 / LANES steps. */
#ifndef UCM_CODEC_LANES_H
#define UCM_CODEC_LANES_H

#include "codec/codec.h"
#include "codec/sizes.h"

#define INLINE static inline __attribute__((always_inline))

typedef uint16_t word __attribute__((aligned(1), may_alias));
typedef uint16_t words __attribute__((vector_size(2 * LANES), aligned(1), may_alias));
typedef uint8_t octets __attribute__((vector_size(LANES), aligned(1), may_alias));

INLINE words load(const void *from, size_t index)
{
    return *(const words *)((const word *)from + index);
}

INLINE void store(void *to, size_t index, words value)
{
    *(words *)((word *)to + index) = value;
}

#endif
