/* For preloaded libraries that replace libc's functions. */
#ifndef UCM_HARNESS_PRELOAD_H
#define UCM_HARNESS_PRELOAD_H

#include <dlfcn.h>
#include <stdarg.h>

static inline void *next_definition(void *_Atomic *known, const char *name)
{
    if (!*known)
        *known = dlsym(RTLD_NEXT, name);
    return *known;
}

/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types and parameter lists. */

/* Defines the symbol `name`, under a C name that no header's prototype can clash with. */
#define REPLACE(type, name, parameters, ...)                     \
    type shim_##name parameters __asm__(#name);                  \
    type shim_##name parameters                                  \
    {                                                            \
        static void *_Atomic known;                              \
        type(*real) parameters = next_definition(&known, #name); \
        __VA_ARGS__                                              \
    }
#define REPLACE_BOTH(type, name, ...) \
    REPLACE(type, name, __VA_ARGS__) REPLACE(type, name##64, __VA_ARGS__)
#define OPTIONAL(type, name, after) \
    va_list rest;                   \
    va_start(rest, after);          \
    type name = va_arg(rest, type); \
    va_end(rest);

/* NOLINTEND(bugprone-macro-parentheses) */

#endif
