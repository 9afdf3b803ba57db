#include "answers/scrub.h"

#include <pthread.h>
#include <stdint.h>
#include <string.h>

/* Of a table's leaf page, in SQLite's file format. */
enum { LEAF_TYPE = 0x0D, CELL_COUNT_AT = 3, CONTENT_START_AT = 5, HEADER_BYTES = 8 };
enum { SMALLEST_PAGE = 512, LARGEST_PAGE = 65536 };

/* Overflow and freelist pages start with a page's number, which must not look like LEAF_TYPE. */
static const char page_limit[] = "PRAGMA max_page_count = 218103807"; /* 0x0CFFFFFF */

static pthread_mutex_t methods_lock = PTHREAD_MUTEX_INITIALIZER;
static const sqlite3_io_methods *plain;
static sqlite3_io_methods scrubbing;

static size_t read_u16(const uint8_t *bytes)
{
    return (size_t)bytes[0] << 8 | bytes[1];
}

static int write_scrubbed(sqlite3_file *file, const void *data, int bytes, sqlite3_int64 offset)
{
    const uint8_t *page = data;
    if (bytes < SMALLEST_PAGE || bytes > LARGEST_PAGE || page[0] != LEAF_TYPE)
        return plain->xWrite(file, data, bytes, offset);
    uint8_t copy[LARGEST_PAGE];
    memcpy(copy, page, (size_t)bytes);
    size_t start = HEADER_BYTES + 2 * read_u16(page + CELL_COUNT_AT);
    size_t end = read_u16(page + CONTENT_START_AT);
    if (start < end && end <= (size_t)bytes)
        memset(copy + start, 0, end - start);
    return plain->xWrite(file, copy, bytes, offset);
}

int ucm_scrub_writes(sqlite3 *database)
{
    sqlite3_file *file;
    int code = sqlite3_file_control(database, "main", SQLITE_FCNTL_FILE_POINTER, (void *)&file);
    if (code != SQLITE_OK)
        return code;
    pthread_mutex_lock(&methods_lock);
    if (!plain) {
        plain = file->pMethods;
        scrubbing = *plain;
        scrubbing.xWrite = write_scrubbed;
    }
    if (file->pMethods == plain)
        file->pMethods = &scrubbing;
    pthread_mutex_unlock(&methods_lock);
    return sqlite3_exec(database, page_limit, NULL, NULL, NULL);
}
