#include "hosts/mpi/comm/nodes.h"

#include "hosts/mpi/base/network.h"
#include "lmngr/core/options.h"
#include <stdlib.h>
#include <string.h>

static struct {
    int count;
    bool use_host, may_use_host;
    int *names; /* a hash for each rank, unless all share a node or none do */
} nodes;

static int own_node_name(void)
{
    char host[MPI_MAX_PROCESSOR_NAME] = "";
    int len;
    PMPI_Get_processor_name(host, &len);
    const char *name = lmi_option_text(LMI_OPT_NODE_ID);
    uint64_t hash = 0;
    for (name = *name ? name : host; *name; name++)
        hash = (hash + (unsigned char)*name) * UINT64_C(0x9e3779b97f4a7c15);
    return (int)(hash >> 33);
}

lmngr_status dropin_nodes_start(lmcoll_team *world)
{
    lmcoll_team_info info = {.struct_size = sizeof info};
    lmngr_status status = lmcoll_team_query(world, &info);
    if (status != LMNGR_OK)
        return status;
    nodes.count = info.nodes;
    nodes.use_host = strstr(info.transports, "p2p");
    nodes.may_use_host =
        nodes.use_host || (strstr(info.transports, "verbs") && strcasestr(lmi_option_text(LMI_OPT_TRANSPORTS), "p2p"));
    if (info.nodes == 1 || info.nodes == info.size)
        return LMNGR_OK;
    nodes.names = malloc((size_t)info.size * sizeof(int));
    int name = own_node_name(), fits = nodes.names != NULL;
    DROPIN_HOST(Allreduce)(MPI_IN_PLACE, &fits, 1, MPI_INT, MPI_MIN, dropin_network_comm());
    if (!fits)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "there is no memory for the nodes of %d ranks", info.size);
    int code = DROPIN_HOST(Allgather)(&name, 1, MPI_INT, nodes.names, 1, MPI_INT, dropin_network_comm());
    return code == MPI_SUCCESS ? LMNGR_OK : dropin_network_failed("MPI_Allgather", code);
}

void dropin_nodes_stop(void)
{
    free(nodes.names);
    nodes.names = NULL;
}

static int compare(const void *left, const void *right)
{
    return *(const int *)left - *(const int *)right;
}

int dropin_nodes_count(const int *world_ranks, int size, int *scratch)
{
    if (!nodes.names)
        return nodes.count == 1 ? 1 : size;
    for (int i = 0; i < size; i++)
        scratch[i] = nodes.names[world_ranks[i]];
    qsort(scratch, (size_t)size, sizeof *scratch, compare);
    int count = 1;
    for (int i = 1; i < size; i++)
        count += scratch[i] != scratch[i - 1];
    return count;
}

bool dropin_nodes_use_host(void)
{
    return nodes.use_host;
}

bool dropin_nodes_may_use_host(void)
{
    return nodes.may_use_host;
}
