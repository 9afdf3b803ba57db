#include "base/sys.h"
#include "inspect/scan.h"
#include "tier/s3/list.h"
#include "tier/tier.h"

#include <stdlib.h>

#define HEADER_READ_BYTES (16 * UCM_KIB) /* most headers, in one round trip */
#define WHOLE_READ_BYTES (8 * UCM_MIB)
#define FAILURES_TO_GIVE_UP 32 /* each may have waited out `timeout_ms` */

struct object {
    struct ucm_record_source source;
    struct ucm_scan *scan;
    const struct ucm_s3_source *objects;
    uint8_t *buffer;
    size_t room;
    uint64_t first, end; /* of the bytes in the buffer */
};

static int read_object(struct ucm_record_source *source, void *to, size_t bytes, uint64_t offset)
{
    struct object *object = UCM_CONTAINER(source, struct object, source);
    struct ucm_tier *tier = object->objects->tier;
    for (uint64_t at = offset; at < offset + bytes;) {
        if (at >= object->end) {
            struct iovec run = {object->buffer, ucm_min(object->room, source->bytes - at)};
            struct ucm_read read = {&run, 1, at, run.iov_len, ucm_ignore_landed, false};
            int rc = tier->ops->read(tier, &source->key, &read);
            if (rc < 0)
                return rc == -ENODATA ? -EBADMSG : rc;
            object->first = at;
            object->end = at + run.iov_len;
        }
        size_t piece = ucm_min(offset + bytes, object->end) - at;
        memcpy((char *)to + (at - offset), object->buffer + (at - object->first), piece);
        at += piece;
    }
    return 0;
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
    object->first = object->end = 0;
    if (ucm_scan_failures(object->scan) >= FAILURES_TO_GIVE_UP)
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
    if (ucm_scan_failures(scan) >= FAILURES_TO_GIVE_UP)
        return;
    size_t room = scan->options->verifies ? WHOLE_READ_BYTES : HEADER_READ_BYTES;
    struct object object = {
        .scan = scan, .objects = objects, .buffer = UCM_SYS_POINTER(malloc, room), .room = room};
    int rc = object.buffer ? ucm_s3_list(objects->client, first_byte, objects->timeout_ns,
                                         take_object, &object)
                           : -ENOMEM;
    if (rc < 0)
        ucm_scan_fail(scan, "list", objects->url, "", rc);
    free(object.buffer);
}
