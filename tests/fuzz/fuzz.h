#ifndef UCM_TESTS_FUZZ_H
#define UCM_TESTS_FUZZ_H

#include "base/util.h"

#include <errno.h>
#include <stdlib.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* Not assert, which release builds leave out. */
#define REQUIRE(condition) require(condition, #condition, __LINE__)

static inline void require(bool holds, const char *condition, int line)
{
    if (holds)
        return;
    fprintf(stderr, "line %d: %s does not hold\n", line, condition);
    abort();
}

struct input {
    const uint8_t *data;
    size_t left;
};

/* An input that has run out gives zeros. */
static inline uint64_t take(struct input *input, size_t bytes)
{
    uint64_t value = 0;
    size_t taken = ucm_min(bytes, input->left);
    memcpy(&value, input->data, taken);
    input->data += taken;
    input->left -= taken;
    return value;
}

/* The rest, in memory that ends with it, so that a read past its end is caught. */
static inline char *take_text(struct input *input)
{
    char *text = strndup((const char *)input->data, input->left);
    REQUIRE(text != NULL);
    return text;
}

#endif
