#include "inspect/walk.h"

#include "base/error.h"
#include "base/sys.h"
#include "tier/mount.h"

#include <stdlib.h>

static bool is_wanted(const struct ucm_walk *walk, const struct ucm_source *source,
                      const struct ucm_record_header *header)
{
    const struct ucm_errand *errand = walk->errand;
    bool is_named = !errand->by_namespace || header->format == 0;
    for (size_t i = 0; i < errand->namespace_count; i++)
        is_named |= ucm_id_equal(&errand->namespaces[i], &header->name_space);
    return is_named && source->used_at_ns < errand->used_before_ns;
}

static struct ucm_tally *tally_of(struct ucm_walk *walk, const ucm_id *name_space)
{
    struct ucm_findings *findings = walk->findings;
    for (size_t i = 0; i < findings->tally_count; i++)
        if (ucm_id_equal(&walk->tallies[i].name_space, name_space))
            return &walk->tallies[i];
    if (findings->tally_count == walk->tally_room) {
        size_t room = 2 * walk->tally_room + 4;
        struct ucm_tally *more = UCM_SYS_POINTER(realloc, walk->tallies, room * sizeof *more);
        if (!more)
            return NULL;
        walk->tallies = more;
        walk->tally_room = room;
    }
    findings->tallies = walk->tallies;
    struct ucm_tally *tally = &walk->tallies[findings->tally_count++];
    *tally = (struct ucm_tally){.name_space = *name_space, .oldest_ns = INT64_MAX};
    return tally;
}

static void count(struct ucm_walk *walk, const struct ucm_source *source,
                  const struct ucm_record_header *header, bool is_damaged)
{
    struct ucm_findings *findings = walk->findings;
    pthread_mutex_lock(&walk->lock);
    struct ucm_tally *tally = is_damaged ? NULL : tally_of(walk, &header->name_space);
    if (is_damaged) {
        if (findings->damaged < UCM_LISTED_DAMAGE)
            findings->damaged_keys[findings->damaged] = source->key;
        findings->damaged++;
        findings->damaged_bytes += source->bytes;
    } else if (tally) {
        tally->records++;
        tally->blocks += header->blocks;
        tally->bytes += source->bytes;
        if (source->used_at_ns < tally->oldest_ns)
            tally->oldest_ns = source->used_at_ns;
        if (source->used_at_ns > tally->newest_ns)
            tally->newest_ns = source->used_at_ns;
    }
    pthread_mutex_unlock(&walk->lock);
    if (!is_damaged && !tally)
        ucm_walk_fail(walk, "count", ucm_id_hex(&source->key).text, "", -ENOMEM);
}

/* From Cache first, so that it is not written down again; and last, since a load may have brought
 * it back up in between. But a sound copy there will do for one that is damaged below. */
static int remove_record(const struct ucm_walk *walk, struct ucm_source *source)
{
    if (walk->errand->only_damaged)
        return source->remove(source);
    int rc = ucm_walk_uncache(walk, &source->key);
    if (rc == 0)
        rc = source->remove(source);
    return rc < 0 ? rc : ucm_walk_uncache(walk, &source->key);
}

static void take_newer(struct ucm_walk *walk, struct ucm_source *source, const char *place)
{
    const struct ucm_errand *errand = walk->errand;
    if (source->used_at_ns >= errand->used_before_ns)
        return;
    bool removes = errand->removes && !errand->only_damaged && !errand->by_namespace;
    int rc = removes ? remove_record(walk, source) : 0;
    if (rc < 0)
        ucm_walk_fail(walk, "remove a record from", place, "", rc);
    pthread_mutex_lock(&walk->lock);
    walk->findings->newer += rc == 0;
    pthread_mutex_unlock(&walk->lock);
}

void ucm_walk_take(struct ucm_walk *walk, struct ucm_source *source,
                   const struct ucm_record_header *header, int outcome, const char *place)
{
    bool is_damaged = outcome == -EBADMSG;
    if (outcome < 0 && !is_damaged) {
        if (outcome == -EMEDIUMTYPE)
            take_newer(walk, source, place);
        else if (!ucm_is_gone(outcome))
            ucm_walk_fail(walk, "read a record in", place, "", outcome);
        return;
    }
    if (!is_wanted(walk, source, header))
        return;
    bool removes = walk->errand->removes && (is_damaged || !walk->errand->only_damaged);
    int rc = removes ? remove_record(walk, source) : 0;
    if (rc < 0)
        ucm_walk_fail(walk, "remove a record from", place, "", rc);
    else
        count(walk, source, header, is_damaged);
}

uint64_t ucm_walk_failures(struct ucm_walk *walk)
{
    pthread_mutex_lock(&walk->lock);
    uint64_t failures = walk->findings->failures;
    pthread_mutex_unlock(&walk->lock);
    return failures;
}

void ucm_walk_fail(struct ucm_walk *walk, const char *action, const char *place, const char *name,
                   int rc)
{
    struct ucm_findings *findings = walk->findings;
    pthread_mutex_lock(&walk->lock);
    if (findings->failures++ == 0)
        snprintf(findings->first_failure, sizeof findings->first_failure,
                 "cannot %s %.700s%s%s (%s)", action, place, *name ? "/" : "", name,
                 ucm_describe(rc));
    pthread_mutex_unlock(&walk->lock);
}
