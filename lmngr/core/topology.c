#include "lmngr/core/topology.h"

#include "lmngr/core/fork.h"
#include <pthread.h>
#include <stdlib.h>

enum { LOCAL_DISTANCE = 10, REMOTE_DISTANCE = 20 };

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER; /* guards what follows */
static struct lmi_machine known;
static bool is_known;

/* Not locked across a fork, since loading hwloc's plugins may register fork handlers. */
static void unlock_in_child(void)
{
    pthread_mutex_init(&mutex, NULL);
}

LMI_ON_FORK(LMI_FORK_LEAVES, NULL, NULL, unlock_in_child)

static unsigned long quick_flags(void)
{
#if HWLOC_API_VERSION >= 0x00020800
    return HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED | HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING |
           HWLOC_TOPOLOGY_FLAG_NO_MEMATTRS | HWLOC_TOPOLOGY_FLAG_NO_CPUKINDS;
#else
    return HWLOC_TOPOLOGY_FLAG_WHOLE_SYSTEM;
#endif
}

static bool copy_domains(hwloc_topology_t topology, hwloc_obj_type_t type, struct lmi_domains *domains)
{
    int count = hwloc_get_nbobjs_by_type(topology, type);
    if (!(domains->at = calloc(count > 0 ? (size_t)count : 1, sizeof *domains->at)))
        return false;
    for (hwloc_obj_t object = NULL; (object = hwloc_get_next_obj_by_type(topology, type, object));) {
        struct lmi_domain *domain = &domains->at[domains->count++];
        domain->os_index = object->os_index;
        if (!(domain->cpus = hwloc_bitmap_dup(object->cpuset)))
            return false;
        if (type == HWLOC_OBJ_NUMANODE) {
            domain->memory = object->attr->numanode.local_memory;
            domain->allowed = hwloc_bitmap_isset(hwloc_topology_get_allowed_nodeset(topology), object->os_index);
        }
    }
    return true;
}

static void free_domains(const struct lmi_domains *domains)
{
    for (size_t i = 0; i < domains->count; i++)
        hwloc_bitmap_free(domains->at[i].cpus);
    free(domains->at);
}

static bool copy_distances(hwloc_topology_t topology, struct lmi_machine *machine)
{
    size_t nodes = machine->nodes.count;
    if (!(machine->distances = calloc(nodes * nodes + 1, sizeof *machine->distances)))
        return false;
    struct hwloc_distances_s *matrix;
    unsigned count = 1;
    bool measured = hwloc_distances_get_by_type(topology, HWLOC_OBJ_NUMANODE, &count, &matrix,
                                                HWLOC_DISTANCES_KIND_MEANS_LATENCY, 0) == 0 &&
                    count > 0;
    for (size_t i = 0; i < nodes * nodes; i++) {
        hwloc_obj_t from = hwloc_get_obj_by_type(topology, HWLOC_OBJ_NUMANODE, (unsigned)(i / nodes));
        hwloc_obj_t to = hwloc_get_obj_by_type(topology, HWLOC_OBJ_NUMANODE, (unsigned)(i % nodes));
        hwloc_uint64_t there = from == to ? LOCAL_DISTANCE : REMOTE_DISTANCE, back;
        if (measured)
            hwloc_distances_obj_pair_values(matrix, from, to, &there, &back);
        machine->distances[i] = (int)there;
    }
    if (measured)
        hwloc_distances_release(topology, matrix);
    return true;
}

static lmngr_status copy_facts(hwloc_topology_t topology)
{
    struct lmi_machine machine = {.real = hwloc_topology_is_thissystem(topology)};
    if (copy_domains(topology, HWLOC_OBJ_L3CACHE, &machine.caches) &&
        copy_domains(topology, HWLOC_OBJ_NUMANODE, &machine.nodes) &&
        copy_domains(topology, HWLOC_OBJ_PACKAGE, &machine.packages) && copy_distances(topology, &machine)) {
        known = machine;
        is_known = true;
        return LMNGR_OK;
    }
    free_domains(&machine.caches);
    free_domains(&machine.nodes);
    free_domains(&machine.packages);
    return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory to describe the machine");
}

static lmngr_status load(void)
{
    hwloc_topology_t topology;
    if (hwloc_topology_init(&topology) != 0)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "hwloc could not start: %m");
    lmngr_status status =
        hwloc_topology_set_flags(topology, quick_flags()) == 0 && hwloc_topology_load(topology) == 0
            ? copy_facts(topology)
            : LMI_FAIL(LMNGR_ERR_SYSTEM,
                       "hwloc could not read the machine's topology: %m; check /sys and any HWLOC_ variables");
    hwloc_topology_destroy(topology);
    return status;
}

lmngr_status lmi_machine(const struct lmi_machine **machine)
{
    pthread_mutex_lock(&mutex);
    lmngr_status status = is_known ? LMNGR_OK : load();
    pthread_mutex_unlock(&mutex);
    if (status == LMNGR_OK)
        *machine = &known;
    return status;
}
