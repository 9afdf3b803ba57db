#include "device/cuda_driver.h"

#include "base/error.h"
#include "base/sys.h"
#include "base/util.h"

#include <dlfcn.h>

int ucm_cuda_driver_open(struct ucm_cuda_driver *driver)
{
    static const struct {
        const char *name;
        size_t offset;
        bool is_optional;
    } symbols[] = {
#define NEEDED(name, parameters) {#name, offsetof(struct ucm_cuda_driver, name), false},
#define OPTIONAL(name, parameters) {#name, offsetof(struct ucm_cuda_driver, name), true},
        UCM_CUDA_CALLS(NEEDED) UCM_CUDA_OPTIONAL_CALLS(OPTIONAL)};

    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return UCM_FAIL(ENODEV, "cannot open the CUDA driver (%s): install it, or use host memory",
                        dlerror());
    for (size_t i = 0; i < UCM_COUNT(symbols); i++) {
        void *symbol = UCM_SYS_POINTER(dlsym, library, symbols[i].name);
        if (!symbol && !symbols[i].is_optional)
            return UCM_FAIL(ENODEV, "the CUDA driver lacks %s: it must be for CUDA 11 or later",
                            symbols[i].name);
        memcpy((char *)driver + symbols[i].offset, &symbol, sizeof symbol);
    }
    return 0;
}

const char *ucm_cuda_error_name(const struct ucm_cuda_driver *driver, cu_result result)
{
    const char *name = NULL;
    return driver->cuGetErrorName(result, &name) == 0 && name ? name : "an unknown CUDA error";
}
