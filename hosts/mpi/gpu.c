#include "hosts/mpi/gpu.h"

#include "lmngr/core/base.h"
#include <dlfcn.h>
#include <link.h>
#include <string.h>

static const struct gpu {
    const char *query, *runtime;
} gpus[] = {
    {"MPIX_Query_cuda_support", "libcuda"}, /* the driver, or libcudart */
    {"MPIX_Query_rocm_support", "libamdhip64.so"},
    {"MPIX_Query_hip_support", "libamdhip64.so"},
    {"MPIX_Query_ze_support", "libze_loader.so"},
};

static int is_runtime(struct dl_phdr_info *library, size_t size, void *runtime)
{
    (void)size;
    return strncmp(basename(library->dlpi_name), runtime, strlen(runtime)) == 0;
}

bool dropin_host_may_see_gpu_memory(void)
{
    for (size_t i = 0; i < LMI_COUNT(gpus); i++) {
        if (!dl_iterate_phdr(is_runtime, (void *)gpus[i].runtime))
            continue;
        int (*supported)(void) = (int (*)(void))dlsym(RTLD_DEFAULT, gpus[i].query);
        if (supported && supported())
            return true;
    }
    return false;
}
