#include "answers/entries.h"

#include "answers/database.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/kernels.h"
#include "base/log.h"
#include "base/sys.h"
#include "base/util.h"

#include <stdlib.h>

#define PENDING_USES 1024
#define CATCH_UP_ROWS 1024
#define EXPIRY_ROWS 256

enum statement {
    BY_KEY,
    BY_NUMBER,
    NEWER,
    ADD_ENTRY,
    ADD_BODY,
    ADD_TAG,
    NOTE_USE,
    REMOVE,
    REMOVE_TENANT,
    REMOVE_NUMBER,
    EXPIRE,
    EVICT,
    STATEMENTS,
};

/* The checksum covers the columns before it. */
enum column { KEY, TENANT, SCOPE, VECTOR, QUESTION, TEXT, REPLY, CHECKSUM, NUMBER, STORED_AT };
#define SELECT                                                                         \
    "SELECT key, tenant, scope, vector, question, text, reply, sum, number, stored_at" \
    " FROM entries JOIN bodies USING (number) WHERE expires_at > ?1 AND "

static const char *const sources[STATEMENTS] = {
    [BY_KEY] = SELECT "key = ?2",
    [BY_NUMBER] = SELECT "partition = ?2 AND number = ?3",
    [NEWER] = "SELECT number, scope, expires_at, vector FROM entries JOIN bodies USING (number)"
              " WHERE partition = ?1 AND number > ?2 ORDER BY number LIMIT ?3",
    [ADD_ENTRY] = "INSERT INTO entries VALUES (NULL, ?1, ?2, ?3, ?4, ?5, ?6, ?5)",
    [ADD_BODY] = "INSERT INTO bodies VALUES (last_insert_rowid(), ?1, ?2, ?3, ?4, ?5)",
    [ADD_TAG] = "INSERT INTO tags VALUES (last_insert_rowid(), ?1)",
    [NOTE_USE] = "UPDATE entries SET used_at = ?1 WHERE number = ?2",
    [REMOVE] = "DELETE FROM entries WHERE key = ?2 AND tenant = ?1",
    [REMOVE_TENANT] = "DELETE FROM entries WHERE tenant = ?1",
    [REMOVE_NUMBER] = "DELETE FROM entries WHERE number = ?1",
    [EXPIRE] = "DELETE FROM entries WHERE number IN"
               " (SELECT number FROM entries WHERE expires_at <= ?1 LIMIT ?2)",
    [EVICT] = "DELETE FROM entries WHERE number ="
              " (SELECT number FROM entries ORDER BY used_at LIMIT 1)",
};

struct ucm_entries {
    pthread_mutex_t lock;
    sqlite3 *database;
    sqlite3_stmt *statements[STATEMENTS];
    uint64_t capacity;
    size_t use_count;
    struct {
        int64_t number, time;
    } uses[PENDING_USES];
};

static void bind_bytes(sqlite3_stmt *statement, int place, struct ucm_bytes bytes)
{
    sqlite3_bind_blob64(statement, place, bytes.data, bytes.size, SQLITE_STATIC);
}

static struct ucm_bytes bytes_of(const ucm_id *id)
{
    return (struct ucm_bytes){(const char *)id, id ? sizeof *id : 0};
}

static struct ucm_bytes column(sqlite3_stmt *statement, int place)
{
    const char *data = sqlite3_column_blob(statement, place);
    return (struct ucm_bytes){data, data ? (size_t)sqlite3_column_bytes(statement, place) : 0};
}

static uint32_t checksum_of(const struct ucm_bytes columns[CHECKSUM])
{
    uint32_t checksum = 0;
    for (size_t i = 0; i < CHECKSUM; i++) {
        uint64_t size = columns[i].size;
        checksum = ucm_crc32c(checksum, &size, sizeof size);
        checksum = size ? ucm_crc32c(checksum, columns[i].data, size) : checksum;
    }
    return checksum;
}

/* Runs a statement that gives no rows, and returns how many entries it changed. */
static int change(struct ucm_entries *entries, enum statement which)
{
    int rc = ucm_database_check(entries->database, sqlite3_step(entries->statements[which]));
    sqlite3_reset(entries->statements[which]);
    return rc < 0 ? rc : sqlite3_changes(entries->database);
}

static int expire(struct ucm_entries *entries, int most)
{
    sqlite3_bind_int64(entries->statements[EXPIRE], 1, ucm_wall_time());
    sqlite3_bind_int(entries->statements[EXPIRE], 2, most);
    return change(entries, EXPIRE);
}

static int write_uses(struct ucm_entries *entries)
{
    int rc = 0;
    for (size_t i = 0; i < entries->use_count && rc >= 0; i++) {
        sqlite3_bind_int64(entries->statements[NOTE_USE], 1, entries->uses[i].time);
        sqlite3_bind_int64(entries->statements[NOTE_USE], 2, entries->uses[i].number);
        rc = change(entries, NOTE_USE);
    }
    entries->use_count = 0;
    return rc;
}

static int fit_budget(struct ucm_entries *entries)
{
    int rc = write_uses(entries);
    for (int removed = 1; rc >= 0 && removed > 0; removed = rc) {
        sqlite3_int64 used;
        rc = ucm_database_number(entries->database,
                                 "SELECT (page_count - freelist_count) * page_size FROM"
                                 " pragma_page_count, pragma_freelist_count, pragma_page_size",
                                 &used);
        if (rc < 0 || (uint64_t)used <= entries->capacity)
            break;
        rc = expire(entries, 1);
        rc = rc == 0 ? change(entries, EVICT) : rc;
    }
    return rc < 0 ? rc : 0;
}

static int trim(struct ucm_entries *entries, int most_expired)
{
    int rc = ucm_database_begin(entries->database);
    if (rc == 0)
        rc = expire(entries, most_expired);
    return ucm_database_end(entries->database, rc < 0 ? rc : fit_budget(entries));
}

int ucm_entries_open(const char *path, uint64_t capacity, struct ucm_entries **out)
{
    struct ucm_entries *entries = UCM_SYS_POINTER(calloc, 1, sizeof *entries);
    if (!entries)
        return UCM_OUT_OF_MEMORY();
    pthread_mutex_init(&entries->lock, NULL);
    entries->capacity = capacity;
    int rc = ucm_database_open(path, &entries->database);
    for (size_t i = 0; i < STATEMENTS && rc == 0; i++) {
        int code =
            sqlite3_prepare_v2(entries->database, sources[i], -1, &entries->statements[i], NULL);
        rc = ucm_database_check(entries->database, code);
    }
    if (rc < 0) {
        ucm_entries_close(entries);
        return rc;
    }
    if (trim(entries, -1) < 0) /* what is there can still be read */
        UCM_WARN("%s", ucm_last_error());
    *out = entries;
    return 0;
}

void ucm_entries_close(struct ucm_entries *entries)
{
    if (entries->use_count > 0)
        trim(entries, 0);
    for (size_t i = 0; i < STATEMENTS; i++)
        sqlite3_finalize(entries->statements[i]);
    sqlite3_close(entries->database);
    pthread_mutex_destroy(&entries->lock);
    free(entries);
}

static int remove_entries(struct ucm_entries *entries, const ucm_id *tenant, const ucm_id *key)
{
    enum statement which = key ? REMOVE : REMOVE_TENANT;
    bind_bytes(entries->statements[which], 1, bytes_of(tenant));
    if (key)
        bind_bytes(entries->statements[which], 2, bytes_of(key));
    return change(entries, which);
}

static int add(struct ucm_entries *entries, const struct ucm_question *question,
               const struct ucm_bytes columns[CHECKSUM], int64_t lifetime_ns)
{
    int64_t now = ucm_wall_time();
    sqlite3_stmt *entry = entries->statements[ADD_ENTRY], *body = entries->statements[ADD_BODY];
    bind_bytes(entry, 1, columns[KEY]);
    bind_bytes(entry, 2, columns[TENANT]);
    bind_bytes(entry, 3, bytes_of(question->vector ? &question->partition : NULL));
    bind_bytes(entry, 4, columns[SCOPE]);
    sqlite3_bind_int64(entry, 5, now);
    sqlite3_bind_int64(entry, 6, lifetime_ns > INT64_MAX - now ? INT64_MAX : now + lifetime_ns);
    sqlite3_bind_int64(body, 1, checksum_of(columns));
    for (int i = VECTOR; i < CHECKSUM; i++)
        bind_bytes(body, 2 + i - VECTOR, columns[i]);
    bind_bytes(entries->statements[ADD_TAG], 1, bytes_of(&question->tag));
    int rc = change(entries, ADD_ENTRY);
    rc = rc < 0 ? rc : change(entries, ADD_BODY);
    return rc < 0 ? rc : change(entries, ADD_TAG);
}

int ucm_entries_put(struct ucm_entries *entries, const struct ucm_question *question,
                    struct ucm_bytes text, struct ucm_bytes reply, int64_t lifetime_ns)
{
    struct ucm_bytes columns[CHECKSUM] = {
        [KEY] = bytes_of(&question->key),
        [TENANT] = bytes_of(&question->tenant),
        [SCOPE] = bytes_of(&question->scope),
        [TEXT] = text,
        [REPLY] = reply,
    };
    if (question->vector) {
        columns[VECTOR].data = (const char *)question->vector;
        columns[VECTOR].size = question->dimensions * sizeof(float);
        columns[QUESTION] = question->text;
    }
    uint64_t size = text.size + reply.size + columns[QUESTION].size;
    uint64_t most = ucm_min(UCM_MAX_ANSWER_BYTES, entries->capacity / 4);
    if (size > most)
        return UCM_FAIL(EINVAL,
                        "an answer of %llu bytes is not stored: the limit is %llu, which is 16 MiB "
                        "or a quarter of the capacity",
                        (unsigned long long)size, (unsigned long long)most);

    pthread_mutex_lock(&entries->lock);
    int rc = ucm_database_begin(entries->database);
    if (rc >= 0)
        rc = remove_entries(entries, &question->tenant, &question->key);
    if (rc >= 0)
        rc = add(entries, question, columns, lifetime_ns);
    rc = ucm_database_end(entries->database, rc < 0 ? rc : fit_budget(entries));
    pthread_mutex_unlock(&entries->lock);
    return rc;
}

int64_t ucm_entries_remove(struct ucm_entries *entries, const ucm_id *tenant, const ucm_id *key)
{
    pthread_mutex_lock(&entries->lock);
    int removed = remove_entries(entries, tenant, key);
    pthread_mutex_unlock(&entries->lock);
    return removed;
}

int ucm_entries_expire(struct ucm_entries *entries)
{
    int count;
    do { /* in pieces, so that puts get their turns */
        pthread_mutex_lock(&entries->lock);
        count = expire(entries, EXPIRY_ROWS);
        pthread_mutex_unlock(&entries->lock);
    } while (count == EXPIRY_ROWS);
    return count < 0 ? count : 0;
}

int ucm_entries_truncate_log(struct ucm_entries *entries, int64_t timeout_ns)
{
    pthread_mutex_lock(&entries->lock);
    int rc = ucm_database_truncate_log(entries->database, timeout_ns);
    pthread_mutex_unlock(&entries->lock);
    return rc;
}

static float similarity(const struct ucm_question *question, struct ucm_bytes vector)
{
    if (!question->vector || vector.size != question->dimensions * sizeof(float))
        return 0;
    float sum = 0;
    for (size_t i = 0; i < question->dimensions; i++) {
        float value; /* a blob has no alignment */
        memcpy(&value, vector.data + i * sizeof value, sizeof value);
        sum += value * question->vector[i];
    }
    return sum < 1 ? sum : 1;
}

static struct ucm_bytes copy_to(char **room, struct ucm_bytes bytes)
{
    struct ucm_bytes copy = {*room, bytes.size};
    if (bytes.size)
        memcpy(*room, bytes.data, bytes.size);
    *room += bytes.size;
    return copy;
}

static bool is_id(struct ucm_bytes bytes, const ucm_id *id)
{
    return bytes.size == sizeof *id && memcmp(bytes.data, id, sizeof *id) == 0;
}

/* SQLite notices damage to its own structure, but not to a value. */
static int read_row(sqlite3_stmt *row, const struct ucm_question *question, bool is_exact,
                    struct ucm_entry **out)
{
    struct ucm_bytes columns[CHECKSUM];
    for (int i = 0; i < CHECKSUM; i++)
        columns[i] = column(row, i);
    if (checksum_of(columns) != sqlite3_column_int64(row, CHECKSUM) ||
        columns[KEY].size != sizeof(ucm_id) || columns[SCOPE].size != sizeof(ucm_id) ||
        !is_id(columns[TENANT], &question->tenant) ||
        (is_exact && !is_id(columns[KEY], &question->key)))
        return -EBADMSG;

    size_t bytes = columns[QUESTION].size + columns[TEXT].size + columns[REPLY].size;
    struct ucm_entry *entry = UCM_SYS_POINTER(malloc, sizeof *entry + bytes);
    if (!entry)
        return UCM_OUT_OF_MEMORY();
    int64_t now = ucm_wall_time(), stored_at = sqlite3_column_int64(row, STORED_AT);
    char *room = (char *)(entry + 1);
    entry->number = sqlite3_column_int64(row, NUMBER);
    memcpy(&entry->scope, columns[SCOPE].data, sizeof(ucm_id));
    memcpy(&entry->answer.key, columns[KEY].data, sizeof(ucm_id));
    entry->answer.age_ns = stored_at > 0 && stored_at < now ? now - stored_at : 0;
    entry->answer.similarity = is_exact ? 1 : similarity(question, columns[VECTOR]);
    entry->answer.question = copy_to(&room, columns[QUESTION]);
    entry->answer.text = copy_to(&room, columns[TEXT]);
    entry->answer.reply = copy_to(&room, columns[REPLY]);
    *out = entry;
    return 0;
}

static int read_entry(struct ucm_entries *entries, const struct ucm_question *question,
                      enum statement which, int64_t number, struct ucm_entry **out)
{
    pthread_mutex_lock(&entries->lock);
    sqlite3_stmt *row = entries->statements[which];
    sqlite3_bind_int64(row, 1, ucm_wall_time());
    bind_bytes(row, 2, bytes_of(which == BY_KEY ? &question->key : &question->partition));
    if (which == BY_NUMBER)
        sqlite3_bind_int64(row, 3, number);
    int code = sqlite3_step(row);
    int rc = code == SQLITE_DONE ? -ENOENT : ucm_database_check(entries->database, code);
    if (code == SQLITE_ROW) {
        number = sqlite3_column_int64(row, NUMBER);
        rc = read_row(row, question, which == BY_KEY, out);
    }
    sqlite3_reset(row);
    if (code == SQLITE_ROW && rc == -EBADMSG) {
        UCM_WARN_LIMITED("an answer in %s is damaged, and is dropped",
                         sqlite3_db_filename(entries->database, "main"));
        sqlite3_bind_int64(entries->statements[REMOVE_NUMBER], 1, number);
        change(entries, REMOVE_NUMBER);
        rc = -ENOENT;
    }
    pthread_mutex_unlock(&entries->lock);
    return rc;
}

int ucm_entries_by_key(struct ucm_entries *entries, const struct ucm_question *question,
                       struct ucm_entry **out)
{
    return read_entry(entries, question, BY_KEY, 0, out);
}

int ucm_entries_by_number(struct ucm_entries *entries, const struct ucm_question *question,
                          int64_t number, struct ucm_entry **out)
{
    return read_entry(entries, question, BY_NUMBER, number, out);
}

void ucm_entries_use(struct ucm_entries *entries, int64_t number)
{
    pthread_mutex_lock(&entries->lock);
    if (entries->use_count == PENDING_USES) {
        trim(entries, 0);
        entries->use_count = 0; /* also if that failed */
    }
    entries->uses[entries->use_count].number = number;
    entries->uses[entries->use_count++].time = ucm_wall_time();
    pthread_mutex_unlock(&entries->lock);
}

/* Returns how many rows it read. */
static int read_vectors(struct ucm_entries *entries, const struct ucm_question *question,
                        struct ucm_vectors *vectors, int64_t *seen)
{
    sqlite3_stmt *row = entries->statements[NEWER];
    bind_bytes(row, 1, bytes_of(&question->partition));
    sqlite3_bind_int64(row, 2, *seen);
    sqlite3_bind_int(row, 3, CATCH_UP_ROWS);
    int count = 0, rc = 0, code = SQLITE_DONE;
    for (; rc == 0 && (code = sqlite3_step(row)) == SQLITE_ROW; count++) {
        struct ucm_bytes scope = column(row, 1), vector = column(row, 3);
        struct ucm_vector_label label = {.number = *seen = sqlite3_column_int64(row, 0),
                                         .expires_at = sqlite3_column_int64(row, 2)};
        if (scope.size != sizeof label.scope || vector.size != question->dimensions * sizeof(float))
            continue;
        float values[UCM_MAX_DIMENSIONS];
        memcpy(&label.scope, scope.data, scope.size);
        memcpy(values, vector.data, vector.size);
        rc = ucm_vectors_add(vectors, question, &label, values);
    }
    rc = rc < 0 ? rc : ucm_database_check(entries->database, code);
    sqlite3_reset(row);
    return rc < 0 ? rc : count;
}

int ucm_entries_catch_up(struct ucm_entries *entries, const struct ucm_question *question,
                         struct ucm_vectors *vectors)
{
    int64_t seen = ucm_vectors_newest(vectors, question);
    int count;
    do { /* in pieces, so that exact lookups get their turns */
        pthread_mutex_lock(&entries->lock);
        count = read_vectors(entries, question, vectors, &seen);
        pthread_mutex_unlock(&entries->lock);
    } while (count == CATCH_UP_ROWS);
    return count < 0 ? count : 0;
}
