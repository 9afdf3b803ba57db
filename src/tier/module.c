/* Tiers that others have built against ucm/tier.h. */
#include "base/error.h"
#include "base/sys.h"
#include "base/util.h"
#include "tier/tier.h"
#include "ucm/key.h"

#include <ctype.h>
#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

typedef int (*opener)(const struct ucm_tier_setup *setup, struct ucm_tier **out);

/* The library stays loaded, since a thread may still hang in it when its store has closed. */
static int find_opener(const struct ucm_config *config, const char *name, opener *out)
{
    char lower[UCM_TIER_NAME_BYTES] = "", path[PATH_MAX];
    for (size_t i = 0; name[i]; i++)
        lower[i] = (char)tolower((unsigned char)name[i]);
    const char *directory = config->tier_directory;
    snprintf(path, sizeof path, "%s%slibucm_tier_%s.so", directory, *directory ? "/" : "", lower);
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    void *symbol = library ? dlsym(library, "ucm_tier_open") : NULL;
    if (!symbol)
        return UCM_FAIL(EINVAL,
                        "store_pipeline names %s, which is none of " UCM_TIER_NAMES
                        ", nor a library in tier_directory (%s)",
                        name, dlerror());
    memcpy(out, &symbol, sizeof *out);
    return 0;
}

static int identify(const char *name, const struct ucm_tier_setup *setup, ucm_id *identity)
{
    struct ucm_field *fields = UCM_SYS_POINTER(calloc, setup->setting_count + 1, sizeof *fields);
    if (!fields)
        return UCM_OUT_OF_MEMORY();
    fields[0] = (struct ucm_field){"tier", name, strlen(name)};
    for (size_t i = 0; i < setup->setting_count; i++) {
        const struct ucm_setting *setting = &setup->settings[i];
        fields[i + 1] = (struct ucm_field){setting->key, setting->value, strlen(setting->value)};
    }
    int rc = ucm_namespace(UCM_HASH_SHA256, fields, setup->setting_count + 1, identity);
    free(fields);
    return rc;
}

static bool is_complete(const struct ucm_tier_ops *ops)
{
    return ops && ops->size >= sizeof *ops && ops->lookup && ops->read && ops->write &&
           ops->remove && ops->close;
}

static int open_with(opener open_tier, const char *name, const struct ucm_tier_setup *setup,
                     struct ucm_tier **out)
{
    ucm_id identity;
    int rc = identify(name, setup, &identity);
    if (rc < 0)
        return rc;
    struct ucm_tier *tier = NULL;
    ucm_set_error("%s failed to open, and gave no reason", name);
    if ((rc = open_tier(setup, &tier)) < 0)
        return rc;
    if (!tier || !is_complete(tier->ops))
        return UCM_FAIL(EINVAL,
                        "the ops of %s lack their size, lookup, read, write, remove or close: "
                        "see ucm/tier.h",
                        name);
    if (ucm_id_equal(&tier->identity, &(ucm_id){{0}}))
        tier->identity = identity;
    *out = tier;
    return 0;
}

int ucm_module_open(const struct ucm_config *config, const char *name, struct ucm_tier **out)
{
    opener open_tier = NULL;
    int rc = find_opener(config, name, &open_tier);
    if (rc < 0)
        return rc;
    struct ucm_setting *own = UCM_SYS_POINTER(calloc, config->setting_count, sizeof *own);
    if (!own)
        return UCM_OUT_OF_MEMORY();
    struct ucm_tier_setup setup = {.size = sizeof setup,
                                   .settings = own,
                                   .timeout_ms = config->timeout_ms,
                                   .share_with_group = config->share_with_group,
                                   .explain = ucm_set_error};
    for (size_t i = 0; i < config->setting_count; i++)
        if (ucm_is_key_of(name, config->settings[i].key))
            own[setup.setting_count++] = config->settings[i];
    rc = open_with(open_tier, name, &setup, out);
    free(own);
    return rc;
}
