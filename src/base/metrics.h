/* This process's counts since they were last taken. Any thread may call. The Python package adds
 * its own, and python/ucm/_metrics/catalogue.py says what each means. */
#ifndef UCM_BASE_METRICS_H
#define UCM_BASE_METRICS_H

#include "ucm/base.h"

#include <stdbool.h>

#define UCM_MAX_METRICS 512
#define UCM_METRIC_TEXT_BYTES 128
#define UCM_MAX_SAMPLES 1000000

enum ucm_metric_kind { UCM_COUNTER, UCM_GAUGE, UCM_HISTOGRAM };

struct ucm_metric;

/* Finds or makes a series, which lives as long as the process. `labels` has their values, joined by
 * commas. NULL if there are too many, a text is too long, or the series has another kind; the calls
 * that change one take that too, and do nothing. */
UCM_API struct ucm_metric *ucm_private_metric(enum ucm_metric_kind kind, const char *name,
                                              const char *labels);
/* Adds to a counter, sets a gauge, or gives a histogram a sample. */
UCM_API void ucm_private_metric_note(struct ucm_metric *metric, double value);
/* For a gauge that several handles move. */
void ucm_metric_add(struct ucm_metric *metric, double change);

/* A histogram drops samples beyond this many, until they are taken. It starts at 10,000. */
UCM_API void ucm_private_metrics_limit(size_t samples);

struct ucm_reading {
    uint32_t kind;
    const char *name, *labels;
    double value;
    size_t sample_count;
    double *samples; /* for ucm_private_reading_free */
};

/* Writes the series that are new or have changed since they were taken. Returns how many. */
UCM_API size_t ucm_private_metrics_changed(struct ucm_metric **out, size_t capacity);
/* Taking empties a counter or a histogram. */
UCM_API void ucm_private_metric_read(struct ucm_metric *metric, bool takes,
                                     struct ucm_reading *out);
UCM_API void ucm_private_reading_free(struct ucm_reading *reading);

/* For a place that counts too rarely to keep the series at hand. */
static inline void ucm_note_metric(enum ucm_metric_kind kind, const char *name, const char *labels,
                                   double value)
{
    ucm_private_metric_note(ucm_private_metric(kind, name, labels), value);
}

#endif
