/* Stands between lmngr and hwloc, to see the environment that hwloc is given and to set a variable just then. */
#include "tests/memory/cases.h"
#include <dlfcn.h>
#include <hwloc.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

static int made, alive;
static hwloc_topology_t latest;
static bool plugins_were_hidden;

static void *set_variable(void *unused)
{
    setenv("SET_BESIDE_HWLOC", "1", 1);
    return unused;
}

int hwloc_topology_init(hwloc_topology_t *topologyp)
{
    Dl_info caller;
    bool ours = dladdr(__builtin_return_address(0), &caller) && strstr(caller.dli_fname, "/liblmngr.");
    pthread_t thread;
    if (ours) {
        const char *plugins = getenv("HWLOC_PLUGINS_PATH");
        plugins_were_hidden |= plugins && !*plugins;
        CHECK(pthread_create(&thread, NULL, set_variable, NULL) == 0 && pthread_join(thread, NULL) == 0);
    }
    int result = ((__typeof__(&hwloc_topology_init))dlsym(RTLD_NEXT, "hwloc_topology_init"))(topologyp);
    if (ours && result == 0) {
        latest = *topologyp;
        made++;
        alive++;
    }
    return result;
}

void hwloc_topology_destroy(hwloc_topology_t topology)
{
    if (topology == latest) {
        latest = NULL;
        alive--;
    }
    ((__typeof__(&hwloc_topology_destroy))dlsym(RTLD_NEXT, "hwloc_topology_destroy"))(topology);
}

/* hwloc chooses its plugins at the first topology, and keeps to that choice while any is alive. */
void hwloc_is_left_alone(void)
{
    CHECK(made == 1);
    CHECK(!plugins_were_hidden && getenv("SET_BESIDE_HWLOC") && !getenv("HWLOC_PLUGINS_PATH"));
    CHECK(alive == 0);
}
