#ifndef UCM_BASE_ERROR_H
#define UCM_BASE_ERROR_H

#include "ucm/base.h"

#include <errno.h>

void ucm_set_error(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Sets the thread's message and yields -code. */
#define UCM_FAIL(code, ...) (ucm_set_error(__VA_ARGS__), -(code))
#define UCM_OUT_OF_MEMORY() UCM_FAIL(ENOMEM, "out of memory")

/* The text of a negative errno, valid until this thread asks for another. */
const char *ucm_strerror(int rc);

#endif
