#include "hosts/mpi/start/gpu.h"

#include "lmngr/core/base.h"
#include <dlfcn.h>
#include <glob.h>
#include <link.h>
#include <string.h>

static const struct gpu {
    const char *devices; /* a pattern for files that exist where there is one */
    const char *runtime;
    const char *queries[2]; /* by which hosts say whether they take its buffers */
} gpus[] = {
    {"/dev/{nvidiactl,nvidia0,dxg}", "libcuda", {"MPIX_Query_cuda_support"}},
    {"/dev/kfd", "libamdhip64.so", {"MPIX_Query_rocm_support", "MPIX_Query_hip_support"}},
    /* Intel's graphics on bus 0 are part of the processor, and nobody computes there with MPI. */
    {"/sys/bus/pci/drivers/{i915,xe}/????:{[!0]?,0[!0]}:*", "libze_loader.so", {"MPIX_Query_ze_support"}},
};

static int is_runtime(struct dl_phdr_info *library, size_t size, void *runtime)
{
    (void)size;
    return strncmp(basename(library->dlpi_name), runtime, strlen(runtime)) == 0;
}

static bool has_device(const struct gpu *gpu)
{
    glob_t files = {0};
    bool found = glob(gpu->devices, GLOB_BRACE | GLOB_NOSORT, NULL, &files) == 0;
    globfree(&files);
    return found;
}

/* A program may load the runtime long after MPI_Init, so the device is enough. A runtime alone may be just a library's
 * dependency, and counts only if the host says that it takes the buffers. */
static bool may_be_used(const struct gpu *gpu)
{
    bool is_there = has_device(gpu);
    if (!is_there && !dl_iterate_phdr(is_runtime, (void *)gpu->runtime))
        return false;
    for (size_t i = 0; i < LMI_COUNT(gpu->queries) && gpu->queries[i]; i++) {
        int (*supported)(void) = (int (*)(void))dlsym(RTLD_DEFAULT, gpu->queries[i]);
        if (supported)
            return supported();
    }
    return is_there;
}

bool dropin_host_may_see_gpu_memory(void)
{
    for (size_t i = 0; i < LMI_COUNT(gpus); i++)
        if (may_be_used(&gpus[i]))
            return true;
    return false;
}
