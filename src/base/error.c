#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char message[1024];

int ucm_abi(void)
{
    return UCM_ABI;
}

const char *ucm_last_error(void)
{
    return message;
}

void ucm_set_error(const char *format, ...)
{
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
}

const char *ucm_strerror(int rc)
{
    static _Thread_local char text[128];
    return strerror_r(-rc, text, sizeof text);
}
