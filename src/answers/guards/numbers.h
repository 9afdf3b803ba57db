/* Numbers in digits, in English words and in Chinese characters. */
#ifndef UCM_ANSWERS_GUARDS_NUMBERS_H
#define UCM_ANSWERS_GUARDS_NUMBERS_H

#include "answers/guards/words.h"

/* Returns how many of the words a number takes, or 0. Its key is the hash of its digits. A long
 * number in words comes out as several, which can only cause a miss. */
size_t ucm_number_read(const struct ucm_word *words, size_t count, uint64_t *key);

#endif
