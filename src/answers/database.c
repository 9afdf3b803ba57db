#include "answers/database.h"

#include "answers/scrub.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/sys.h"
#include "base/util.h"

#include <fcntl.h>
#include <limits.h>
#include <linux/magic.h>
#include <sys/vfs.h>

#define APPLICATION 1430474049 /* "UCMA" */
#define FORMAT 1
#define TIMEOUT_MS 5000 /* a writer may have to wait for a checkpoint to sync a busy disk */
#define CHECKPOINT_TIMEOUT_MS 20 /* writers wait for as long */
#define QUOTED(number) #number
#define TEXT_OF(macro) QUOTED(macro)

/* Bodies have their own table, so that recording a use does not rewrite one. Numbers are never
 * reused, which lets a process ask for the entries that it has not seen. */
static const char schema[] =
    "CREATE TABLE entries (number INTEGER PRIMARY KEY AUTOINCREMENT, key BLOB NOT NULL UNIQUE,"
    " tenant BLOB NOT NULL, partition BLOB, scope BLOB NOT NULL, stored_at INTEGER NOT NULL,"
    " expires_at INTEGER NOT NULL, used_at INTEGER NOT NULL);"
    "CREATE TABLE bodies (number INTEGER PRIMARY KEY, sum INTEGER NOT NULL, vector BLOB,"
    " question BLOB, text BLOB, reply BLOB);"
    "CREATE INDEX by_tenant ON entries (tenant);"
    "CREATE INDEX by_partition ON entries (partition) WHERE partition IS NOT NULL;"
    "CREATE INDEX by_expiry ON entries (expires_at);"
    "CREATE INDEX by_use ON entries (used_at);"
    "CREATE TRIGGER removal AFTER DELETE ON entries"
    " BEGIN DELETE FROM bodies WHERE number = old.number; END;"
    "PRAGMA application_id = " TEXT_OF(APPLICATION) "; PRAGMA user_version = " TEXT_OF(FORMAT);

/* Apart from the schema, so that a file from before there were tags keeps its format. */
static const char tags[] =
    "CREATE TABLE IF NOT EXISTS tags (number INTEGER PRIMARY KEY, tag BLOB NOT NULL);"
    "CREATE TRIGGER IF NOT EXISTS tag_removal AFTER DELETE ON entries"
    " BEGIN DELETE FROM tags WHERE number = old.number; END";

/* A power cut may lose the latest answers, but leaves the file whole. */
static const char modes[] = "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
                            "PRAGMA secure_delete = ON; PRAGMA journal_size_limit = 4194304";

int ucm_database_check(sqlite3 *database, int code)
{
    if (code == SQLITE_OK || code == SQLITE_ROW || code == SQLITE_DONE)
        return 0;
    const char *path = sqlite3_db_filename(database, "main");
    const char *cause = sqlite3_errmsg(database);
    switch (code & 0xFF) {
    case SQLITE_NOMEM:
        return UCM_OUT_OF_MEMORY();
    case SQLITE_BUSY:
        return UCM_FAIL(EBUSY, "another process keeps the answer cache %s locked", path);
    case SQLITE_FULL:
        return UCM_FAIL(ENOSPC, "no room for the answer cache %s: free some, or lower its capacity",
                        path);
    case SQLITE_NOTADB:
    case SQLITE_CORRUPT:
        return UCM_FAIL(EBADMSG, "%s is damaged or is no answer cache (%s): move it away", path,
                        cause);
    default:
        return UCM_FAIL(EIO, "cannot use the answer cache %s (%s)", path, cause);
    }
}

int ucm_database_run(sqlite3 *database, const char *sql)
{
    return ucm_database_check(database, sqlite3_exec(database, sql, NULL, NULL, NULL));
}

int ucm_database_number(sqlite3 *database, const char *sql, sqlite3_int64 *out)
{
    sqlite3_stmt *statement;
    int rc = ucm_database_check(database, sqlite3_prepare_v2(database, sql, -1, &statement, NULL));
    if (rc == 0)
        rc = ucm_database_check(database, sqlite3_step(statement));
    *out = rc == 0 ? sqlite3_column_int64(statement, 0) : 0;
    sqlite3_finalize(statement);
    return rc;
}

int ucm_database_begin(sqlite3 *database)
{
    return ucm_database_run(database, "BEGIN IMMEDIATE");
}

int ucm_database_end(sqlite3 *database, int rc)
{
    if (rc >= 0) {
        int committed = ucm_database_run(database, "COMMIT");
        rc = committed < 0 ? committed : rc;
    }
    if (!sqlite3_get_autocommit(database))
        sqlite3_exec(database, "ROLLBACK", NULL, NULL, NULL);
    return rc;
}

static int checkpoint(sqlite3 *database, int mode)
{
    return ucm_database_check(database,
                              sqlite3_wal_checkpoint_v2(database, NULL, mode, NULL, NULL));
}

int ucm_database_truncate_log(sqlite3 *database, int64_t timeout_ns)
{
    int64_t deadline = ucm_now() + timeout_ns;
    int rc;
    sqlite3_busy_timeout(database, CHECKPOINT_TIMEOUT_MS);
    for (;; ucm_sleep(CHECKPOINT_TIMEOUT_MS * UCM_MILLISECOND)) {
        /* The first does the copying and syncing, and keeps no writer waiting. */
        rc = checkpoint(database, SQLITE_CHECKPOINT_PASSIVE);
        if (rc == 0)
            rc = checkpoint(database, SQLITE_CHECKPOINT_TRUNCATE);
        if (rc != -EBUSY || ucm_now() >= deadline)
            break;
    }
    sqlite3_busy_timeout(database, TIMEOUT_MS);
    sqlite3_db_release_memory(database); /* its cached pages are not scrubbed */
    if (rc == -EBUSY)
        return UCM_FAIL(
            EBUSY,
            "deleted answers no longer hit, but their text stays in the log of %s while "
            "another process holds a transaction on it: end that, and delete again",
            sqlite3_db_filename(database, "main"));
    return rc;
}

/* 1 for a file with nothing in it yet, and 0 for one of ours. */
static int identify(sqlite3 *database)
{
    const char *path = sqlite3_db_filename(database, "main");
    char query[256]; /* one, so that it sees one state of the file */
    snprintf(query, sizeof query,
             "SELECT CASE WHEN NOT EXISTS (SELECT 1 FROM sqlite_master) THEN 0"
             " WHEN application_id = %d THEN user_version ELSE -1 END"
             " FROM pragma_application_id, pragma_user_version",
             APPLICATION);
    sqlite3_int64 format;
    int rc = ucm_database_number(database, query, &format);
    if (rc < 0)
        return rc;
    if (format < 0)
        return UCM_FAIL(EINVAL, "%s is another program's database: give another path", path);
    if (format > FORMAT)
        return UCM_FAIL(EINVAL, "a newer UCM wrote %s: upgrade, or give another path", path);
    return format == 0;
}

static int prepare(sqlite3 *database)
{
    int rc = identify(database); /* before anything changes a file that is not ours */
    bool is_blank = rc == 1;
    if (is_blank)
        rc = ucm_database_run(database, "PRAGMA auto_vacuum = FULL");
    if (rc == 0)
        rc = ucm_database_run(database, modes);
    if (rc == 0)
        rc = ucm_database_check(database, ucm_scrub_writes(database));
    if (rc == 0 && is_blank) {
        rc = ucm_database_begin(database);
        if (rc == 0)
            rc = identify(database); /* another process may have been quicker */
        rc = ucm_database_end(database, rc == 1 ? ucm_database_run(database, schema) : rc);
    }
    return rc < 0 ? rc : ucm_database_run(database, tags);
}

/* Answers reveal prompts, so the file is private; SQLite gives its log the same mode. */
static int create(const char *path)
{
    char folder[PATH_MAX];
    if (path[0] != '/' || strlen(path) >= sizeof folder)
        return UCM_FAIL(EINVAL, "the answer cache needs an absolute path under %d bytes", PATH_MAX);
    snprintf(folder, sizeof folder, "%.*s", (int)(strrchr(path, '/') + 1 - path), path);
    int rc = ucm_make_directories(folder, 0700);
    struct statfs volume = {0};
    if (rc == 0 && UCM_SYS(statfs, folder, &volume) == 0 && volume.f_type == NFS_SUPER_MAGIC)
        return UCM_FAIL(EINVAL, "%s is on NFS, where hosts would damage it: give a local path",
                        path);
    if (rc == 0) {
        /* O_EXCL: closing a file that SQLite has open would drop this process's locks on it. */
        int fd = UCM_SYS(open, path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
        rc = fd >= 0 ? ucm_close(fd) : fd == -EEXIST ? 0 : fd;
    }
    if (rc < 0)
        return UCM_FAIL(-rc, "cannot make the answer cache %s (%s): give another path", path,
                        ucm_strerror(rc));
    return 0;
}

int ucm_database_open(const char *path, sqlite3 **out)
{
    int rc = create(path);
    if (rc < 0)
        return rc;
    sqlite3 *database;
    if (sqlite3_open_v2(path, &database, SQLITE_OPEN_READWRITE | SQLITE_OPEN_NOMUTEX, NULL)) {
        rc = UCM_FAIL(EIO, "cannot open the answer cache %s (%s): give a file that you may write",
                      path, sqlite3_errmsg(database));
    } else {
        sqlite3_busy_timeout(database, TIMEOUT_MS);
        /* SQLite does not wait by itself where two processes turn on its log at once. */
        int64_t deadline = ucm_now() + TIMEOUT_MS * UCM_MILLISECOND;
        while ((rc = prepare(database)) == -EBUSY && ucm_now() < deadline)
            ucm_sleep(UCM_MILLISECOND);
    }
    if (rc < 0) {
        sqlite3_close(database);
        return rc;
    }
    *out = database;
    return 0;
}
