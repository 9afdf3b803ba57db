#include "tier/file/hf3fs.h"

#include "base/error.h"
#include "base/util.h"

#include <dlfcn.h>

int ucm_hf3fs_open(struct ucm_hf3fs *library)
{
    static const struct {
        const char *name;
        size_t offset;
    } symbols[] = {
#define SYMBOL(type, name, parameters) {"hf3fs_" #name, offsetof(struct ucm_hf3fs, name)},
        UCM_HF3FS_CALLS(SYMBOL)};

    void *handle = dlopen("libhf3fs_api_shared.so", RTLD_NOW | RTLD_LOCAL);
    if (!handle)
        return UCM_FAIL(ENODEV,
                        "DS3FS cannot open 3FS's client library (%s): add its directory to "
                        "LD_LIBRARY_PATH, or use NFS, which needs only the mount",
                        dlerror());
    for (size_t i = 0; i < UCM_COUNT(symbols); i++) {
        void *symbol = dlsym(handle, symbols[i].name);
        if (!symbol)
            return UCM_FAIL(ENODEV, "3FS's client library lacks %s: install a later one",
                            symbols[i].name);
        memcpy((char *)library + symbols[i].offset, &symbol, sizeof symbol);
    }
    return 0;
}
