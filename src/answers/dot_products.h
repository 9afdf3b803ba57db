/* The dot product of one vector of codes with each of many. */
#ifndef UCM_ANSWERS_DOT_PRODUCTS_H
#define UCM_ANSWERS_DOT_PRODUCTS_H

#include <stddef.h>
#include <stdint.h>

#define UCM_DOT_STEP 32

/* `stride` is a multiple of UCM_DOT_STEP, and no code is -128. */
void ucm_dot_products(const int8_t *query, const int8_t *codes, size_t stride, size_t rows,
                      int32_t *out);
void ucm_dot_products_plain(const int8_t *query, const int8_t *codes, size_t stride, size_t rows,
                            int32_t *out);

#endif
