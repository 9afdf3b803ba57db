#include "answers/types.h"

#include "answers/database.h"
#include "answers/entries.h"
#include "answers/guards/guard.h"
#include "answers/sweeper.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/sys.h"
#include "base/util.h"

#include <pthread.h>
#include <stdlib.h>

#define MAX_SCANS 4

struct ucm_answers {
    struct ucm_entries *entries;
    struct ucm_sweeper *sweeper;
    uint64_t capacity;
    pthread_mutex_t vectors_lock; /* taken before the entries' own */
    struct ucm_vectors vectors;
};

int ucm_private_answers_open(const char *path, uint64_t capacity, ucm_answers **out)
{
    ucm_answers *answers = UCM_SYS_POINTER(calloc, 1, sizeof *answers);
    if (!answers)
        return UCM_OUT_OF_MEMORY();
    int rc = ucm_entries_open(path, capacity, &answers->entries);
    if (rc == 0 && (rc = ucm_sweeper_start(path, capacity, &answers->sweeper)) < 0)
        ucm_entries_close(answers->entries);
    if (rc < 0) {
        free(answers);
        return rc;
    }
    answers->capacity = capacity;
    pthread_mutex_init(&answers->vectors_lock, NULL);
    *out = answers;
    return 0;
}

void ucm_private_answers_close(ucm_answers *answers)
{
    ucm_sweeper_stop(answers->sweeper);
    ucm_entries_close(answers->entries);
    ucm_vectors_clear(&answers->vectors);
    pthread_mutex_destroy(&answers->vectors_lock);
    free(answers);
}

void ucm_private_answer_free(struct ucm_answer *answer)
{
    free(answer);
}

static int check_vector(const struct ucm_question *question)
{
    if (!question->vector || question->dimensions == 0 || question->dimensions > UCM_MAX_DIMENSIONS)
        return UCM_FAIL(EINVAL, "a vector has 1 to %d dimensions, not %u: use another embedder",
                        UCM_MAX_DIMENSIONS, question->dimensions);
    return 0;
}

int ucm_private_answers_put(ucm_answers *answers, const struct ucm_question *question,
                            const char *text, size_t text_bytes, const char *reply,
                            size_t reply_bytes, int64_t lifetime_ns)
{
    int rc = question->vector ? check_vector(question) : 0;
    if (rc < 0)
        return rc;
    return ucm_entries_put(answers->entries, question, (struct ucm_bytes){text, text_bytes},
                           (struct ucm_bytes){reply, reply_bytes}, lifetime_ns);
}

int64_t ucm_private_answers_remove(ucm_answers *answers, const ucm_id *tenant, const ucm_id *key)
{
    int64_t removed = ucm_sweeper_remove(answers->sweeper, tenant, key);
    if (removed > 1) {
        pthread_mutex_lock(&answers->vectors_lock);
        ucm_vectors_clear(&answers->vectors);
        pthread_mutex_unlock(&answers->vectors_lock);
    }
    return removed;
}

static int64_t purge(const char *path, const char *removal)
{
    sqlite3 *database;
    int rc = ucm_database_open(path, &database);
    if (rc < 0)
        return rc;
    rc = ucm_database_run(database, removal);
    int removed = sqlite3_changes(database);
    if (rc == 0)
        rc = ucm_database_run(database, "VACUUM"); /* rewrites every page */
    if (rc == 0)
        rc = ucm_database_truncate_log(database, 5 * UCM_SECOND);
    sqlite3_close(database);
    return rc < 0 ? rc : removed;
}

int64_t ucm_private_answers_purge(const char *path, int64_t used_before_ns)
{
    char removal[96];
    snprintf(removal, sizeof removal, "DELETE FROM entries WHERE used_at < %lld",
             (long long)used_before_ns);
    return purge(path, removal);
}

int64_t ucm_private_answers_erase(const char *path, const ucm_id *tag)
{
    char removal[160];
    snprintf(removal, sizeof removal,
             "DELETE FROM entries WHERE number NOT IN (SELECT number FROM tags WHERE tag != x'%s')",
             ucm_id_hex(tag).text);
    return purge(path, removal);
}

int ucm_private_answers_exact(ucm_answers *answers, const struct ucm_question *question,
                              struct ucm_answer **out)
{
    struct ucm_entry *entry;
    int rc = ucm_entries_by_key(answers->entries, question, &entry);
    if (rc < 0)
        return rc == -ENOENT ? 0 : rc;
    if (entry->answer.age_ns > question->max_age_ns) {
        free(entry);
        return 0;
    }
    ucm_entries_use(answers->entries, entry->number);
    *out = &entry->answer;
    return 1;
}

struct neighbours {
    size_t count;
    struct ucm_entry *entries[UCM_MAX_NEIGHBOURS];
};

static void release(struct neighbours *found)
{
    while (found->count > 0)
        free(found->entries[--found->count]);
}

static void insert_in_order(struct neighbours *found, struct ucm_entry *entry)
{
    size_t place = found->count++;
    for (; place > 0 && found->entries[place - 1]->answer.similarity < entry->answer.similarity;
         place--)
        found->entries[place] = found->entries[place - 1];
    found->entries[place] = entry;
}

/* Returns 1 if entries that have left the file may have hidden others. */
static int scan_once(ucm_answers *answers, const struct ucm_question *question, bool within_scope,
                     float min_similarity, struct neighbours *found)
{
    int64_t numbers[UCM_MAX_NEIGHBOURS];
    size_t count =
        ucm_vectors_nearest(&answers->vectors, question, within_scope, min_similarity, numbers);
    bool any_gone = false;
    for (size_t i = 0; i < count; i++) {
        struct ucm_entry *entry;
        int rc = ucm_entries_by_number(answers->entries, question, numbers[i], &entry);
        if (rc == -ENOENT) {
            ucm_vectors_drop(&answers->vectors, question, numbers[i]);
            any_gone = true;
        } else if (rc < 0) {
            return rc;
        } else if (entry->answer.similarity >= min_similarity &&
                   entry->answer.age_ns <= question->max_age_ns &&
                   (!within_scope || ucm_id_equal(&entry->scope, &question->scope))) {
            insert_in_order(found, entry);
        } else {
            free(entry);
        }
    }
    return any_gone && count == UCM_MAX_NEIGHBOURS;
}

static int search(ucm_answers *answers, const struct ucm_question *question, bool within_scope,
                  float min_similarity, struct neighbours *found)
{
    int rc = check_vector(question);
    if (rc < 0)
        return rc;
    pthread_mutex_lock(&answers->vectors_lock);
    /* The file has four bytes for each code, so by now many of these have left it. */
    if (answers->vectors.bytes > answers->capacity / 3)
        ucm_vectors_clear(&answers->vectors);
    rc = ucm_entries_catch_up(answers->entries, question, &answers->vectors);
    for (int scans = 0; rc >= 0 && scans < MAX_SCANS; scans++) {
        release(found);
        if ((rc = scan_once(answers, question, within_scope, min_similarity, found)) == 0)
            break;
    }
    pthread_mutex_unlock(&answers->vectors_lock);
    if (rc < 0)
        release(found);
    return rc < 0 ? rc : 0;
}

int ucm_private_answers_similar(ucm_answers *answers, const struct ucm_question *question,
                                float min_similarity, struct ucm_answer **out, const char **veto)
{
    struct neighbours found = {0};
    int rc = search(answers, question, true, min_similarity, &found);
    *veto = NULL;
    for (size_t i = 0; i < found.count && rc == 0; i++) {
        struct ucm_answer *answer = &found.entries[i]->answer;
        const char *objection =
            ucm_guard(question->text.data, question->text.size, answer->question.data,
                      answer->question.size, answer->similarity);
        *veto = objection && *veto ? *veto : objection;
        if (!objection) {
            ucm_entries_use(answers->entries, found.entries[i]->number);
            found.entries[i] = NULL;
            *out = answer;
            rc = 1;
        }
    }
    release(&found);
    return rc;
}

int ucm_private_answers_near(ucm_answers *answers, const struct ucm_question *question,
                             float min_similarity, struct ucm_answer **out)
{
    struct neighbours found = {0};
    int rc = search(answers, question, false, min_similarity, &found);
    for (size_t i = 0; i < found.count; i++)
        out[i] = &found.entries[i]->answer;
    return rc < 0 ? rc : (int)found.count;
}
