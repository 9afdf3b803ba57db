#include "base/clock.h"
#include "base/error.h"
#include "base/sys.h"
#include "inspect/scan.h"
#include "tier/valkey/records.h"

#include <stdlib.h>

#define KEYS_PER_QUERY 256

struct value {
    struct ucm_record_source source;
    struct ucm_valkey_client *client;
    struct ucm_scan_window window;
};

static int read_range(struct ucm_record_source *source, struct ucm_read *read)
{
    return ucm_valkey_read(UCM_CONTAINER(source, struct value, source)->client, &source->key, read);
}

static int read_value(struct ucm_record_source *source, void *to, size_t bytes, uint64_t offset)
{
    return ucm_scan_read(&UCM_CONTAINER(source, struct value, source)->window, source, to, bytes,
                         offset);
}

static int remove_value(struct ucm_record_source *source)
{
    return ucm_valkey_remove(UCM_CONTAINER(source, struct value, source)->client, &source->key);
}

/* Reading a header may itself count as a use, so a record's age counts from its creation. One of
 * a newer format is taken to be new, and one that is damaged to be old. */
static void take_value(struct ucm_scan *scan, struct value *value, const ucm_id *key,
                       int64_t length, const char *url)
{
    int64_t is_there = 1;
    int rc = length == 0 ? ucm_valkey_query(value->client, "EXISTS", key, 1, &is_there) : 0;
    if (length < 0 && length != -EBADMSG)
        rc = (int)length;
    value->source = (struct ucm_record_source){*key, length > 0 ? (uint64_t)length : 0, 0,
                                               read_value, remove_value};
    value->window.first = value->window.end = 0;
    struct ucm_record_info header = {0};
    if (rc == 0 && is_there)
        rc = ucm_record_audit(&value->source, scan->options->verifies, &scan->keyring, &header);
    value->source.used_at_ns = rc == -EMEDIUMTYPE ? ucm_wall_time() : header.label.created_at_ns;
    if (is_there)
        ucm_scan_record(scan, &value->source, &header, rc, url);
}

/* SCAN cannot be split, so the first step lists for all. */
static void list_once(struct ucm_scan *scan, struct ucm_valkey_source *values)
{
    pthread_mutex_lock(&values->listing_lock);
    if (!values->is_listed && ucm_valkey_list(values->client, &values->listing) < 0)
        ucm_scan_fail_with(scan, ucm_last_error());
    values->is_listed = true;
    pthread_mutex_unlock(&values->listing_lock);
}

void ucm_scan_values(struct ucm_scan *scan, struct ucm_valkey_source *values, uint32_t step)
{
    list_once(scan, values);
    size_t next = values->listing.count * step / UCM_VALKEY_STEPS;
    size_t end = values->listing.count * (step + 1) / UCM_VALKEY_STEPS;
    size_t room = ucm_scan_window_bytes(scan);
    struct value value = {.client = values->client,
                          .window = {read_range, UCM_SYS_POINTER(malloc, room), .room = room}};
    if (!value.window.buffer)
        ucm_scan_fail(scan, "list", values->url, "", -ENOMEM);
    while (value.window.buffer && next < end && ucm_scan_failures(scan) < UCM_FAILURES_TO_GIVE_UP) {
        int64_t lengths[KEYS_PER_QUERY];
        const ucm_id *keys = &values->listing.keys[next];
        size_t count = ucm_min(end - next, KEYS_PER_QUERY);
        ucm_valkey_query(values->client, "STRLEN", keys, count, lengths);
        for (size_t i = 0; i < count && ucm_scan_failures(scan) < UCM_FAILURES_TO_GIVE_UP; i++)
            take_value(scan, &value, &keys[i], lengths[i], values->url);
        next += count;
    }
    free(value.window.buffer);
}
