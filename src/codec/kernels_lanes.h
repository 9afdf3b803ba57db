/* All the kernels, at the width LANES. */
#ifndef UCM_CODEC_KERNELS_LANES_H
#define UCM_CODEC_KERNELS_LANES_H

#include "codec/lossless_lanes.h"
#include "codec/lossy_lanes.h"

static void survey_tile(const struct ucm_tile *tile, const uint8_t *values,
                        struct ucm_survey *survey)
{
    if (ucm_codec_is_lossy(tile->codec))
        survey_range(tile, values, survey);
    else
        survey_exponents(tile, values, survey);
    survey->rows += tile->rows;
}

static bool make_table(const struct ucm_tile *tile, const struct ucm_survey *survey, uint8_t *table)
{
    if (ucm_codec_is_lossy(tile->codec))
        return choose_key_scales(tile, survey, table);
    choose_bases(tile, survey, table);
    return true;
}

static size_t encode_tile(const struct ucm_tile *tile, const uint8_t *values, uint8_t *stored)
{
    if (!ucm_codec_is_lossy(tile->codec))
        return encode_lossless(tile, values, stored);
    return tile->shape.element == UCM_ELEMENT_FP16 ? encode_lossy(tile, values, stored, true)
                                                   : encode_lossy(tile, values, stored, false);
}

static void decode_tile(const struct ucm_tile *tile, const uint8_t *stored, uint8_t *values)
{
    if (!ucm_codec_is_lossy(tile->codec))
        decode_lossless(tile, stored, values);
    else if (tile->shape.element == UCM_ELEMENT_FP16)
        decode_lossy(tile, stored, values, true);
    else
        decode_lossy(tile, stored, values, false);
}

#define UCM_CODEC_KERNELS                                 \
    {                                                     \
        survey_tile, make_table, encode_tile, decode_tile \
    }

#endif
