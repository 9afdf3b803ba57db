/* When SQLite moves rows between pages, it may leave copies in a page's unallocated space, which
 * secure_delete never clears. This zeroes that space in each page on its way to the file. */
#ifndef UCM_ANSWERS_SCRUB_H
#define UCM_ANSWERS_SCRUB_H

#include <sqlite3.h>

/* Before the connection first writes. It may be called again. Returns SQLite's code. */
int ucm_scrub_writes(sqlite3 *database);

#endif
