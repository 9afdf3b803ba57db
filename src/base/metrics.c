#include "base/metrics.h"

#include "base/sys.h"
#include "base/util.h"

#include <pthread.h>
#include <stdlib.h>

struct ucm_metric {
    enum ucm_metric_kind kind;
    atomic_bool has_changed;
    char name[UCM_METRIC_TEXT_BYTES], labels[UCM_METRIC_TEXT_BYTES];
    _Atomic double value;
    size_t sample_count, sample_room; /* under the lock, as are the samples */
    double *samples;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct ucm_metric metrics[UCM_MAX_METRICS];
static atomic_size_t metric_count, most_samples = 10000;

static void take_lock(void)
{
    pthread_mutex_lock(&lock);
}

static void drop_lock(void)
{
    pthread_mutex_unlock(&lock);
}

static void guard_forks(void)
{
    pthread_atfork(take_lock, drop_lock, drop_lock);
}

static struct ucm_metric *find(const char *name, const char *labels)
{
    size_t count = atomic_load(&metric_count);
    for (struct ucm_metric *metric = metrics; metric < metrics + count; metric++)
        if (strcmp(metric->name, name) == 0 && strcmp(metric->labels, labels) == 0)
            return metric;
    return NULL;
}

static struct ucm_metric *make(enum ucm_metric_kind kind, const char *name, const char *labels)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, guard_forks);
    take_lock();
    struct ucm_metric *metric = find(name, labels);
    if (!metric && atomic_load(&metric_count) < UCM_MAX_METRICS) {
        metric = &metrics[atomic_load(&metric_count)];
        metric->kind = kind;
        snprintf(metric->name, sizeof metric->name, "%s", name);
        snprintf(metric->labels, sizeof metric->labels, "%s", labels);
        atomic_store(&metric->has_changed, true); /* a rate needs to have seen the zero */
        atomic_fetch_add(&metric_count, 1);
    }
    drop_lock();
    return metric;
}

struct ucm_metric *ucm_private_metric(enum ucm_metric_kind kind, const char *name,
                                      const char *labels)
{
    if (strlen(name) >= UCM_METRIC_TEXT_BYTES || strlen(labels) >= UCM_METRIC_TEXT_BYTES)
        return NULL;
    struct ucm_metric *metric = find(name, labels);
    metric = metric ? metric : make(kind, name, labels);
    return metric && metric->kind == kind ? metric : NULL;
}

void ucm_metric_add(struct ucm_metric *metric, double change)
{
    if (!metric || change == 0)
        return;
    double value = atomic_load(&metric->value);
    while (!atomic_compare_exchange_weak(&metric->value, &value, value + change)) {
    }
    atomic_store(&metric->has_changed, true);
}

static void add_sample(struct ucm_metric *metric, double value)
{
    take_lock();
    size_t most = atomic_load(&most_samples);
    if (metric->sample_count == metric->sample_room && metric->sample_room < most) {
        size_t room = ucm_min(2 * metric->sample_room + 8, most);
        double *samples = UCM_SYS_POINTER(realloc, metric->samples, room * sizeof *samples);
        metric->sample_room = samples ? room : metric->sample_room;
        metric->samples = samples ? samples : metric->samples;
    }
    if (metric->sample_count < ucm_min(metric->sample_room, most))
        metric->samples[metric->sample_count++] = value;
    atomic_store(&metric->has_changed, true);
    drop_lock();
}

void ucm_private_metric_update(struct ucm_metric *metric, double value)
{
    if (!metric)
        return;
    if (metric->kind == UCM_HISTOGRAM)
        add_sample(metric, value);
    else if (metric->kind == UCM_COUNTER)
        ucm_metric_add(metric, value);
    else if (atomic_exchange(&metric->value, value) != value)
        atomic_store(&metric->has_changed, true);
}

void ucm_private_metrics_limit(size_t samples)
{
    atomic_store(&most_samples, ucm_min(samples, UCM_MAX_SAMPLES));
}

size_t ucm_private_metrics_changed(struct ucm_metric **out, size_t capacity)
{
    size_t written = 0, count = atomic_load(&metric_count);
    for (size_t i = 0; i < count && written < capacity; i++)
        if (atomic_load(&metrics[i].has_changed))
            out[written++] = &metrics[i];
    return written;
}

void ucm_private_metric_read(struct ucm_metric *metric, bool takes, struct ucm_reading *out)
{
    *out = (struct ucm_reading){.kind = metric->kind, .name = metric->name};
    out->labels = metric->labels;
    if (takes) /* first, so that a change from now on is seen the next time */
        atomic_store(&metric->has_changed, false);
    bool empties = takes && metric->kind == UCM_COUNTER;
    out->value = empties ? atomic_exchange(&metric->value, 0) : atomic_load(&metric->value);

    take_lock();
    size_t bytes = metric->sample_count * sizeof *metric->samples;
    if (bytes > 0 && (out->samples = UCM_SYS_POINTER(malloc, bytes))) {
        memcpy(out->samples, metric->samples, bytes);
        out->sample_count = metric->sample_count;
        metric->sample_count = takes ? 0 : metric->sample_count;
    }
    drop_lock();
}

void ucm_private_reading_free(struct ucm_reading *reading)
{
    free(reading->samples);
}
