#include "base/sys.h"
#include "inspect/scan.h"
#include "tier/s3/list.h"
#include "tier/tier.h"

#include <stdlib.h>

struct object {
    struct ucm_record_source source;
    struct ucm_scan *scan;
    const struct ucm_s3_source *objects;
    struct ucm_scan_window window;
};

static int read_range(struct ucm_record_source *source, struct ucm_read *read)
{
    struct ucm_tier *tier = UCM_CONTAINER(source, struct object, source)->objects->tier;
    return tier->ops->read(tier, &source->key, read);
}

static int read_object(struct ucm_record_source *source, void *to, size_t bytes, uint64_t offset)
{
    return ucm_scan_read(&UCM_CONTAINER(source, struct object, source)->window, source, to, bytes,
                         offset);
}

static int remove_object(struct ucm_record_source *source)
{
    struct ucm_tier *tier = UCM_CONTAINER(source, struct object, source)->objects->tier;
    return tier->ops->remove(tier, &source->key);
}

static int take_object(const struct ucm_s3_object *listed, void *state)
{
    struct object *object = state;
    object->source = (struct ucm_record_source){listed->key, listed->bytes, listed->written_at_ns,
                                                read_object, remove_object};
    object->window.first = object->window.end = 0;
    if (ucm_scan_failures(object->scan) >= UCM_FAILURES_TO_GIVE_UP)
        return -ECANCELED;
    if (listed->written_at_ns >= object->scan->options->used_before_ns)
        return 0;
    struct ucm_record_info header = {0};
    int outcome = ucm_record_audit(&object->source, object->scan->options->verifies,
                                   &object->scan->keyring, &header);
    ucm_scan_record(object->scan, &object->source, &header, outcome, object->objects->url);
    return 0;
}

void ucm_scan_objects(struct ucm_scan *scan, const struct ucm_s3_source *objects,
                      uint8_t first_byte)
{
    if (ucm_scan_failures(scan) >= UCM_FAILURES_TO_GIVE_UP)
        return;
    size_t room = ucm_scan_window_bytes(scan);
    struct object object = {.scan = scan,
                            .objects = objects,
                            .window = {read_range, UCM_SYS_POINTER(malloc, room), .room = room}};
    int rc = object.window.buffer ? ucm_s3_list(objects->client, first_byte, objects->timeout_ns,
                                                take_object, &object)
                                  : -ENOMEM;
    if (rc < 0)
        ucm_scan_fail(scan, "list", objects->url, "", rc);
    free(object.window.buffer);
}
