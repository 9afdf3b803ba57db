#include "answers/vectors.h"

#include "answers/dot_products.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/sys.h"
#include "base/util.h"

#include <float.h>
#include <stdlib.h>

#define SCAN_ROWS 256
/* Far more than rounding to 8 bits moves a cosine. The file's floats have the last word. */
#define ROUNDING 0.02F

struct ucm_partition {
    struct ucm_partition *next;
    ucm_id name;
    size_t dimensions, stride, count, capacity;
    int64_t newest;
    int8_t *codes;
    float *scales; /* apart from the labels, which a scan reads only for a near row */
    struct ucm_vector_label *labels;
};

static struct ucm_partition **find(struct ucm_vectors *vectors, const struct ucm_question *question)
{
    struct ucm_partition **link =
        &vectors->buckets[ucm_id_bucket(&question->partition, UCM_PARTITION_BUCKETS)];
    while (*link && !(ucm_id_equal(&(*link)->name, &question->partition) &&
                      (*link)->dimensions == question->dimensions))
        link = &(*link)->next;
    return link;
}

/* Returns the value of one step of the codes. */
static float quantise(const float *values, const struct ucm_partition *partition, int8_t *codes)
{
    float largest = 0;
    bool is_finite = true;
    for (size_t i = 0; i < partition->dimensions; i++) {
        float size = values[i] < 0 ? -values[i] : values[i];
        is_finite &= size <= FLT_MAX;
        largest = size > largest ? size : largest;
    }
    memset(codes, 0, partition->stride);
    if (!is_finite || largest < FLT_EPSILON)
        return 0;
    float steps = INT8_MAX / largest;
    for (size_t i = 0; i < partition->dimensions; i++)
        codes[i] = (int8_t)(values[i] * steps + (values[i] < 0 ? -0.5F : 0.5F));
    return largest / INT8_MAX;
}

void ucm_vectors_clear(struct ucm_vectors *vectors)
{
    for (size_t i = 0; i < UCM_PARTITION_BUCKETS; i++) {
        for (struct ucm_partition *partition; (partition = vectors->buckets[i]);) {
            vectors->buckets[i] = partition->next;
            free(partition->codes);
            free(partition->scales);
            free(partition->labels);
            free(partition);
        }
    }
    vectors->bytes = 0;
}

int64_t ucm_vectors_newest(struct ucm_vectors *vectors, const struct ucm_question *question)
{
    const struct ucm_partition *partition = *find(vectors, question);
    return partition ? partition->newest : 0;
}

static bool grow(struct ucm_vectors *vectors, struct ucm_partition *partition)
{
    size_t capacity = partition->capacity + partition->capacity / 4 + 1;
    int8_t *codes = UCM_SYS_POINTER(realloc, partition->codes, capacity * partition->stride);
    partition->codes = codes ? codes : partition->codes;
    float *scales = UCM_SYS_POINTER(realloc, partition->scales, capacity * sizeof *scales);
    partition->scales = scales ? scales : partition->scales;
    struct ucm_vector_label *labels =
        UCM_SYS_POINTER(realloc, partition->labels, capacity * sizeof *labels);
    partition->labels = labels ? labels : partition->labels;
    if (!codes || !scales || !labels)
        return false;
    vectors->bytes += (capacity - partition->capacity) * partition->stride;
    partition->capacity = capacity;
    return true;
}

int ucm_vectors_add(struct ucm_vectors *vectors, const struct ucm_question *question,
                    const struct ucm_vector_label *label, const float *values)
{
    struct ucm_partition **link = find(vectors, question);
    if (!*link && (*link = UCM_SYS_POINTER(calloc, 1, sizeof **link))) {
        (*link)->name = question->partition;
        (*link)->dimensions = question->dimensions;
        (*link)->stride = ucm_round_up(question->dimensions, UCM_DOT_STEP);
    }
    struct ucm_partition *partition = *link;
    if (!partition || (partition->count == partition->capacity && !grow(vectors, partition)))
        return UCM_OUT_OF_MEMORY();
    size_t row = partition->count++;
    partition->scales[row] =
        quantise(values, partition, partition->codes + row * partition->stride);
    partition->labels[row] = *label;
    partition->newest = label->number;
    return 0;
}

void ucm_vectors_drop(struct ucm_vectors *vectors, const struct ucm_question *question,
                      int64_t number)
{
    struct ucm_partition *partition = *find(vectors, question);
    for (size_t row = 0; partition && row < partition->count; row++) {
        if (partition->labels[row].number != number)
            continue;
        size_t last = --partition->count;
        memmove(partition->codes + row * partition->stride,
                partition->codes + last * partition->stride, partition->stride);
        partition->scales[row] = partition->scales[last];
        partition->labels[row] = partition->labels[last];
        return;
    }
}

struct ranking {
    size_t count;
    float floor; /* what a row must beat to enter */
    float scores[UCM_MAX_NEIGHBOURS];
    int64_t *numbers;
};

static void enter(struct ranking *ranking, float score, int64_t number)
{
    ranking->count = ucm_min(ranking->count + 1, UCM_MAX_NEIGHBOURS);
    size_t place = ranking->count - 1;
    for (; place > 0 && ranking->scores[place - 1] < score; place--) {
        ranking->scores[place] = ranking->scores[place - 1];
        ranking->numbers[place] = ranking->numbers[place - 1];
    }
    ranking->scores[place] = score;
    ranking->numbers[place] = number;
    if (ranking->count == UCM_MAX_NEIGHBOURS)
        ranking->floor = ranking->scores[UCM_MAX_NEIGHBOURS - 1];
}

size_t ucm_vectors_nearest(struct ucm_vectors *vectors, const struct ucm_question *question,
                           bool within_scope, float min_similarity, int64_t *numbers)
{
    const struct ucm_partition *partition = *find(vectors, question);
    if (!partition)
        return 0;
    int8_t query[UCM_MAX_DIMENSIONS];
    float scale = quantise(question->vector, partition, query);
    struct ranking ranking = {.floor = min_similarity - ROUNDING};
    ranking.numbers = numbers;
    int64_t now = ucm_wall_time();
    for (size_t first = 0; first < partition->count; first += SCAN_ROWS) {
        size_t rows = ucm_min(SCAN_ROWS, partition->count - first);
        int32_t products[SCAN_ROWS];
        ucm_dot_products(query, partition->codes + first * partition->stride, partition->stride,
                         rows, products);
        for (size_t i = 0; i < rows; i++) {
            float score = (float)products[i] * scale * partition->scales[first + i];
            const struct ucm_vector_label *label = &partition->labels[first + i];
            if (score > ranking.floor && label->expires_at > now &&
                (!within_scope || ucm_id_equal(&label->scope, &question->scope)))
                enter(&ranking, score, label->number);
        }
    }
    return ranking.count;
}
