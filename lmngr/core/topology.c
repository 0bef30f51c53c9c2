#include "lmngr/core/topology.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards what follows */
static hwloc_topology_t loaded;
static char **lent_environment; /* never freed, since another thread's getenv() may still be reading it */

/* hwloc's plugins only find I/O devices, but loading them brings in X11, OpenCL and libxml2. Only a variable keeps
 * them out, and setenv() is unsafe beside other threads, so hwloc is shown a longer copy of the environment. */
static int init_without_plugins(hwloc_topology_t *topology)
{
    static char no_plugins[] = "HWLOC_PLUGINS_PATH=";
    char **original = environ;
    size_t count = 0;
    while (original && original[count])
        count++;
    if (lent_environment || getenv("HWLOC_PLUGINS_PATH") || !(lent_environment = calloc(count + 2, sizeof(char *))))
        return hwloc_topology_init(topology);
    for (size_t i = 0; i < count; i++)
        lent_environment[i] = original[i];
    lent_environment[count] = no_plugins;
    __atomic_store_n(&environ, lent_environment, __ATOMIC_RELEASE);
    int result = hwloc_topology_init(topology);
    char **expected = lent_environment;
    __atomic_compare_exchange_n(&environ, &expected, original, false, __ATOMIC_RELEASE, __ATOMIC_RELAXED);
    return result;
}

static unsigned long quick_flags(void)
{
#if HWLOC_API_VERSION >= 0x00020800
    return HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED | HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING |
           HWLOC_TOPOLOGY_FLAG_NO_MEMATTRS | HWLOC_TOPOLOGY_FLAG_NO_CPUKINDS;
#else
    return HWLOC_TOPOLOGY_FLAG_WHOLE_SYSTEM;
#endif
}

static lmngr_status load(void)
{
    hwloc_topology_t topology;
    if (init_without_plugins(&topology) != 0)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "hwloc could not start: %m");
    if (hwloc_topology_set_flags(topology, quick_flags()) != 0 || hwloc_topology_load(topology) != 0) {
        lmi_set_error("hwloc could not read the machine's topology: %m; check /sys and any HWLOC_ variables");
        hwloc_topology_destroy(topology);
        return LMNGR_ERR_SYSTEM;
    }
#if HWLOC_API_VERSION >= 0x00020300
    hwloc_topology_refresh(topology); /* or the first reader of distances would write to it */
#endif
    loaded = topology;
    return LMNGR_OK;
}

lmngr_status lmi_topology(hwloc_topology_t *topology)
{
    pthread_mutex_lock(&lock);
    lmngr_status status = loaded ? LMNGR_OK : load();
    if (status == LMNGR_OK)
        *topology = loaded;
    pthread_mutex_unlock(&lock);
    return status;
}
