/* The SQLite file: its format, its errors and its transactions. One thread at a time. */
#ifndef UCM_ANSWERS_DATABASE_H
#define UCM_ANSWERS_DATABASE_H

#include <sqlite3.h>
#include <stdint.h>

int ucm_database_open(const char *path, sqlite3 **out);

/* 0 for a code that is no error; otherwise a negative errno, with the thread's message set. */
int ucm_database_check(sqlite3 *database, int code);
int ucm_database_run(sqlite3 *database, const char *sql);
int ucm_database_number(sqlite3 *database, const char *sql, sqlite3_int64 *out);

int ucm_database_begin(sqlite3 *database);
/* Commits unless `rc` is an error, and returns the first error. */
int ucm_database_end(sqlite3 *database, int rc);

/* Moves the write-ahead log into the file. -EBUSY if others use it for longer than the timeout. */
int ucm_database_truncate_log(sqlite3 *database, int64_t timeout_ns);

#endif
