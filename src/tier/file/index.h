/* The records that a directory is known to hold, so that a hit costs no call of the file system.
 *
 * It is a hint: a record that it lacks may still exist. It holds only records whose removal inotify
 * will report, which covers every process of this host. Other hosts go unseen, so on a shared mount
 * it holds only what was found there in the last few seconds. */
#ifndef UCM_TIER_FILE_INDEX_H
#define UCM_TIER_FILE_INDEX_H

#include "tier/file/directory.h"

struct ucm_index;

/* Touches no file. `directory` must outlive the index. */
int ucm_index_open(const struct ucm_directory *directory, const cpu_set_t *cores,
                   struct ucm_index **out);
/* False if a listing hangs: the index, and its directory, must then be left as they are. */
bool ucm_index_close(struct ucm_index *index);

/* ---- These never wait for the file system ---- */

/* Lists the directory in the background. Without this, the first check starts that. */
void ucm_index_fill_soon(struct ucm_index *index);
/* Sets found[i] for the records that it knows of. */
void ucm_index_recall(struct ucm_index *index, const struct ucm_record_ref *refs, size_t count,
                      bool *found);
/* For a record that was found to be gone. */
void ucm_index_forget(struct ucm_index *index, const ucm_id *key);
/* Takes in the kernel's reports, of which only so many can queue. */
void ucm_index_maintain(struct ucm_index *index);

/* ---- This may hang ---- */

/* Asks the file system whether a record is there, and remembers if it is; else -errno. */
int ucm_index_check(struct ucm_index *index, const ucm_id *key);

#endif
