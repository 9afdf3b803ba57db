/* A copy of the log in UCM_LOG_PATH/<pid>/ucm.log, if that is set. Older ones are ucm.1.log on. */
#ifndef UCM_BASE_LOG_FILE_H
#define UCM_BASE_LOG_FILE_H

#include <stddef.h>

/* Any thread may call. Returns the first failure as a negative errno, and 0 from then on. */
int ucm_log_file_append(const char *line, size_t bytes);

#endif
