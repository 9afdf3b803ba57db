#include "tier/file/parallel_lookup.h"

#include "base/sys.h"
#include "tier/file/parallel.h"

struct search {
    struct ucm_index *index;
    const struct ucm_record_ref *refs;
    bool *found;
    atomic_int failure, denial; /* the second may be one bucket's alone */
};

static bool ask(void *state, size_t i)
{
    struct search *search = state;
    if (search->found[i])
        return true;
    int rc = ucm_absent_if_lost(ucm_index_check(search->index, &search->refs[i].key));
    if (rc < 0 && rc != -ENOENT)
        atomic_store(ucm_is_denial(rc) ? &search->denial : &search->failure, rc);
    search->found[i] = rc == 0;
    return atomic_load(&search->failure) == 0;
}

int ucm_look_up_files(struct ucm_index *index, struct ucm_thread_pool *threads,
                      const struct ucm_record_ref *refs, size_t count, bool *found)
{
    struct search search = {.index = index, .refs = refs};
    search.found = found;
    size_t width = 0;
    for (size_t i = 0; threads && i < count && width < UCM_LOOKUP_WIDTH; i++)
        width += !found[i];
    ucm_for_each(threads, width, count, ask, &search);
    int failure = atomic_load(&search.failure);
    return failure < 0 ? failure : atomic_load(&search.denial);
}
