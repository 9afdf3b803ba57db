/* What the tests of faults share: calls that fail, processes that die, and what is left after. */
#ifndef UCM_TESTS_FAULTS_H
#define UCM_TESTS_FAULTS_H

#include "base/sys.h"
#include "support.h"

#define HANG 0

/* Makes the calls in a list such as "open rename" fail with an errno, or hang, until
 * `clear_faults`. */
void inject_fault(const char *calls, int code);
/* The same, but each takes this long first; with 0 for the errno it then goes through. */
void inject_slow_fault(const char *calls, int code, int64_t delay_ns);
void clear_faults(void);
extern _Atomic unsigned hanging, faults_injected;

/* Starts counting the library's warnings, with every limit on their rate fresh. */
void watch_warnings(void);
/* Asserts that the warnings since then all have these words, and came once in ten seconds. */
void assert_warned_once(const char *words);
void assert_no_warning(void);

/* Forks, and returns once the body has ended or called `report_ready`. The child then stays, to be
 * killed. TSan requires that this process has no threads. */
pid_t spawn(void (*body)(void));
void report_ready(void);
void kill_child(pid_t child);

/* Settings that make a store quick to open. */
extern const char *const few_threads[];

void flip(const char *path, off_t offset);
void remove_tree(const char *path);
size_t count_entries(const char *directory);
/* An engine whose blocks are on disk alone. */
struct engine *saved_engine(unsigned chain, size_t blocks, uint32_t record_blocks);

#endif
