/* This process's counts since they were last taken. Any thread may call. The Python package adds
 * its own, and python/ucm/_metrics/catalogue.py says what each means. */
#ifndef UCM_BASE_METRICS_H
#define UCM_BASE_METRICS_H

#include "python_abi.h"

#define UCM_MAX_METRICS 512
#define UCM_METRIC_TEXT_BYTES 128
#define UCM_MAX_SAMPLES 1000000

/* For a gauge that several handles move. */
void ucm_metric_add(struct ucm_metric *metric, double change);

struct ucm_reading {
    uint32_t kind;
    const char *name, *labels;
    double value;
    size_t sample_count;
    double *samples; /* for ucm_private_reading_free */
};

/* For a caller that updates too rarely to keep a pointer to the series. */
static inline void ucm_update_metric(enum ucm_metric_kind kind, const char *name,
                                     const char *labels, double value)
{
    ucm_private_metric_update(ucm_private_metric(kind, name, labels), value);
}

#endif
