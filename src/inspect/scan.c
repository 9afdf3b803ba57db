#include "inspect/scan.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/sys.h"
#include "tier/file/mount.h"
#include "tier/tier.h"

#include <stdlib.h>

#define WRITER_TIMEOUT (30 * UCM_SECOND)

static int compare_tags(const void *left, const void *right)
{
    return memcmp(left, right, sizeof(ucm_id));
}

static bool is_of_chosen_tenant(const struct ucm_scan_options *options,
                                const struct ucm_record_source *source,
                                const struct ucm_record_info *header)
{
    if (options->tenant_count == 0 || !header->is_known)
        return true;
    const struct ucm_tenant_choice *choice =
        bsearch(&header->label.tenant, options->tenants, options->tenant_count, sizeof *choice,
                compare_tags);
    return choice && (header->label.created_at_ns < choice->before_ns ||
                      source->used_at_ns < choice->before_ns);
}

static bool is_wanted(const struct ucm_scan *scan, const struct ucm_record_source *source,
                      const struct ucm_record_info *header)
{
    const struct ucm_scan_options *options = scan->options;
    bool is_named = !options->by_namespace || !header->is_known;
    for (size_t i = 0; i < options->namespace_count; i++)
        is_named |= ucm_id_equal(&options->namespaces[i], &header->label.name_space);
    int64_t created_at = header->format > 1 ? header->label.created_at_ns : source->used_at_ns;
    return is_named && is_of_chosen_tenant(options, source, header) &&
           (!options->only_format_1 || header->format <= 1) &&
           source->used_at_ns < options->used_before_ns &&
           (created_at < options->created_before_ns || options->created_before_ns == INT64_MAX);
}

static struct ucm_namespace_totals *totals_of(struct ucm_scan *scan, const ucm_id *name_space)
{
    struct ucm_scan_result *result = scan->result;
    for (size_t i = 0; i < result->namespace_count; i++)
        if (ucm_id_equal(&scan->namespaces[i].name_space, name_space))
            return &scan->namespaces[i];
    if (result->namespace_count == scan->namespace_room) {
        size_t room = 2 * scan->namespace_room + 4;
        struct ucm_namespace_totals *more =
            UCM_SYS_POINTER(realloc, scan->namespaces, room * sizeof *more);
        if (!more)
            return NULL;
        scan->namespaces = more;
        scan->namespace_room = room;
    }
    result->namespaces = scan->namespaces;
    struct ucm_namespace_totals *totals = &scan->namespaces[result->namespace_count++];
    *totals = (struct ucm_namespace_totals){.name_space = *name_space, .oldest_ns = INT64_MAX};
    return totals;
}

static void count_for_tenant(struct ucm_scan *scan, const ucm_id *tenant, uint64_t bytes)
{
    struct ucm_scan_result *result = scan->result;
    struct ucm_tenant_totals *at = scan->tenants, *end = at + result->tenant_count;
    for (struct ucm_tenant_totals *above = end; at < above;) {
        struct ucm_tenant_totals *middle = at + (above - at) / 2;
        if (compare_tags(&middle->tenant, tenant) < 0)
            at = middle + 1;
        else
            above = middle;
    }
    if (at == end || !ucm_id_equal(&at->tenant, tenant)) {
        if (result->tenant_count == UCM_COUNTED_TENANTS)
            return;
        memmove(at + 1, at, (size_t)(end - at) * sizeof *at);
        *at = (struct ucm_tenant_totals){.tenant = *tenant};
        result->tenant_count++;
    }
    at->records++;
    at->bytes += bytes;
}

static void count(struct ucm_scan *scan, const struct ucm_record_source *source,
                  const struct ucm_record_info *header, bool is_damaged)
{
    struct ucm_scan_result *result = scan->result;
    pthread_mutex_lock(&scan->lock);
    struct ucm_namespace_totals *totals =
        is_damaged ? NULL : totals_of(scan, &header->label.name_space);
    if (is_damaged) {
        if (result->damaged < UCM_LISTED_DAMAGE)
            result->damaged_keys[result->damaged] = source->key;
        result->damaged++;
        result->damaged_bytes += source->bytes;
    } else if (totals) {
        count_for_tenant(scan, &header->label.tenant, source->bytes);
        totals->records++;
        totals->blocks += header->blocks;
        totals->bytes += source->bytes;
        if (source->used_at_ns < totals->oldest_ns)
            totals->oldest_ns = source->used_at_ns;
        if (source->used_at_ns > totals->newest_ns)
            totals->newest_ns = source->used_at_ns;
    }
    pthread_mutex_unlock(&scan->lock);
    if (!is_damaged && !totals)
        ucm_scan_fail(scan, "count", ucm_id_hex(&source->key).text, "", -ENOMEM);
}

int ucm_scan_uncache(const struct ucm_scan *scan, const ucm_id *key)
{
    struct ucm_pool *pool = scan->pool;
    for (int64_t deadline = ucm_now() + WRITER_TIMEOUT; pool; ucm_sleep(UCM_MILLISECOND)) {
        int rc = ucm_pool_remove(pool, key);
        if (rc != -EBUSY || ucm_now() > deadline)
            return rc;
        ucm_pool_reap_dead_members(pool);
    }
    return 0;
}

/* From Cache first, so that it is not written back again; and last, since a load may have brought
 * it back up in between. But an intact copy there will do for one that is damaged below. */
static int remove_record(const struct ucm_scan *scan, struct ucm_record_source *source)
{
    if (scan->options->only_damaged)
        return source->remove(source);
    int rc = ucm_scan_uncache(scan, &source->key);
    if (rc == 0)
        rc = source->remove(source);
    if (rc == 0 && scan->options->removes_below)
        rc = scan->remove_below(scan, &source->key);
    return rc < 0 ? rc : ucm_scan_uncache(scan, &source->key);
}

static void take_newer(struct ucm_scan *scan, struct ucm_record_source *source,
                       const char *location)
{
    const struct ucm_scan_options *options = scan->options;
    if (source->used_at_ns >= options->used_before_ns)
        return;
    bool removes = ucm_scan_is_purge(scan) && !options->by_namespace &&
                   options->tenant_count == 0 && !options->only_format_1 &&
                   options->created_before_ns == INT64_MAX;
    int rc = removes ? remove_record(scan, source) : 0;
    if (rc < 0)
        ucm_scan_fail(scan, "remove a record from", location, "", rc);
    pthread_mutex_lock(&scan->lock);
    scan->result->newer += rc == 0;
    pthread_mutex_unlock(&scan->lock);
}

void ucm_scan_record(struct ucm_scan *scan, struct ucm_record_source *source,
                     const struct ucm_record_info *header, int outcome, const char *location)
{
    bool is_damaged = outcome == -EBADMSG;
    if (outcome < 0 && !is_damaged) {
        if (outcome == -EMEDIUMTYPE)
            take_newer(scan, source, location);
        else if (!ucm_is_gone(outcome))
            ucm_scan_fail(scan, "read a record in", location, "", outcome);
        return;
    }
    pthread_mutex_lock(&scan->lock);
    scan->result->format_1 += header->format == 1;
    pthread_mutex_unlock(&scan->lock);
    if (!is_wanted(scan, source, header))
        return;
    bool removes = scan->options->removes && (is_damaged || !scan->options->only_damaged);
    int rc = removes ? remove_record(scan, source) : 0;
    if (rc < 0)
        ucm_scan_fail(scan, "remove a record from", location, "", rc);
    else
        count(scan, source, header, is_damaged);
}

uint64_t ucm_scan_failures(struct ucm_scan *scan)
{
    pthread_mutex_lock(&scan->lock);
    uint64_t failures = scan->result->failures;
    pthread_mutex_unlock(&scan->lock);
    return failures;
}

void ucm_scan_fail_with(struct ucm_scan *scan, const char *message)
{
    struct ucm_scan_result *result = scan->result;
    pthread_mutex_lock(&scan->lock);
    if (result->failures++ == 0)
        snprintf(result->first_failure, sizeof result->first_failure, "%s", message);
    pthread_mutex_unlock(&scan->lock);
}

void ucm_scan_fail(struct ucm_scan *scan, const char *action, const char *location,
                   const char *name, int rc)
{
    char message[sizeof scan->result->first_failure];
    snprintf(message, sizeof message, "cannot %s %.700s%s%s (%s)", action, location,
             *name ? "/" : "", name, ucm_strerror(rc));
    ucm_scan_fail_with(scan, message);
}

int ucm_scan_read(struct ucm_scan_window *window, struct ucm_record_source *source, void *to,
                  size_t bytes, uint64_t offset)
{
    for (uint64_t at = offset; at < offset + bytes;) {
        if (at >= window->end) {
            struct iovec run = {window->buffer, ucm_min(window->room, source->bytes - at)};
            struct ucm_read read = {&run, 1, at, run.iov_len, ucm_ignore_landed, false};
            int rc = window->fetch(source, &read);
            if (rc < 0)
                return rc == -ENODATA ? -EBADMSG : rc;
            window->first = at;
            window->end = at + run.iov_len;
        }
        size_t piece = ucm_min(offset + bytes, window->end) - at;
        memcpy((char *)to + (at - offset), window->buffer + (at - window->first), piece);
        at += piece;
    }
    return 0;
}
