/* The job's nodes: their leaders, and the ranks that carry long vectors. No address is kept for each rank. */
#include "bcol/verbs/verbs.h"
#include "lmngr/core/numa.h"
#include <sys/stat.h>
#include <unistd.h>

lmngr_status bcol_verbs_nodes_open(struct verbs_endpoint *ep)
{
    if (!(ep->nodes = calloc((size_t)ep->node_count, sizeof *ep->nodes)))
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a table of %d nodes", ep->node_count);
    for (int rank = 0; rank < ep->size; rank++) {
        verbs_node_of(ep, rank)->ranks++;
        if (verbs_is_leader(ep, rank))
            verbs_node_of(ep, rank)->leader = rank;
    }
    ep->neighbours[0] = verbs_leader_at(ep, ep->rank, 1);
    ep->neighbours[1] = verbs_leader_at(ep, ep->rank, -1);
    if (verbs_is_leader(ep, ep->rank) &&
        !(ep->local_pids = calloc(lmi_max(1, (size_t)verbs_node_of(ep, ep->rank)->ranks), sizeof *ep->local_pids)))
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a table of the node's ranks");
    return LMNGR_OK;
}

void bcol_verbs_introduce(const struct verbs_endpoint *ep, struct verbs_address *address)
{
    struct stat pids = {0};
    address->layout = VERBS_LAYOUT;
    address->has_host = ep->host != NULL;
    address->wants_trial = ep->settings.trial != 0;
    address->pid = stat("/proc/self/ns/pid", &pids) == 0 ? getpid() : 0;
    address->pid_namespace = (uint32_t)pids.st_ino;
    address->numa_node = (int16_t)lmi_numa_bound(); /* where it happens to run would let timing choose the carriers */
    if (!verbs_is_leader(ep, ep->rank))
        return;
    address->ethernet = ep->rails[0].attr.link_layer == IBV_LINK_LAYER_ETHERNET;
    address->rail_count = (uint8_t)ep->rail_count;
    address->token = verbs_node_of(ep, ep->rank)->token;
    address->datagrams = ep->own_mailbox;
    for (unsigned rail = 0; rail < ep->rail_count; rail++) {
        int node = LMI_NO_NODE;
        lmi_numa_of_device(ep->rails[rail].device, &node);
        address->rail_numa_nodes[rail] = (int16_t)node;
    }
}

static lmngr_status check_addresses(const struct verbs_endpoint *ep, const struct verbs_address *addresses)
{
    for (int rank = 0; rank < ep->size; rank++) {
        const struct verbs_address *it = &addresses[rank];
        bool leads = verbs_is_leader(ep, rank);
        if (it->layout != VERBS_LAYOUT || (leads && (it->rail_count == 0 || it->rail_count > VERBS_MAX_RAILS)))
            return LMI_FAIL(LMNGR_ERR_MISMATCH, "rank %d speaks another verbs protocol; use one release of lmngr",
                            rank);
        if (leads && it->ethernet != addresses[0].ethernet)
            return LMI_FAIL(LMNGR_ERR_UNSUPPORTED,
                            "of ranks 0 and %d one chose InfiniBand and one RoCE; set LMNGR_VERBS_DEVICES", rank);
    }
    return LMNGR_OK;
}

static lmngr_status choose_carriers(struct verbs_endpoint *ep, const struct verbs_address *addresses)
{
    int16_t *numa_nodes = calloc((size_t)ep->size, sizeof *numa_nodes); /* node after node */
    int *starts = calloc((size_t)ep->node_count, sizeof *starts);
    bool allocated = numa_nodes && starts;
    for (int node = 1; allocated && node < ep->node_count; node++)
        starts[node] = starts[node - 1] + ep->nodes[node - 1].ranks;
    for (int rank = 0; allocated && rank < ep->size; rank++)
        numa_nodes[starts[ep->places[rank].node] + ep->places[rank].local_rank] = addresses[rank].numa_node;
    for (int node = 0; allocated && node < ep->node_count; node++) {
        struct verbs_node *it = &ep->nodes[node];
        const struct verbs_address *leader = &addresses[it->leader];
        it->carrier_count = bcol_verbs_choose_carriers(leader->rail_numa_nodes, leader->rail_count,
                                                       numa_nodes + starts[node], it->ranks, it->carriers);
    }
    free(numa_nodes);
    free(starts);
    return allocated ? LMNGR_OK : LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a table of %d ranks", ep->size);
}

static void choose_home_rail(struct verbs_endpoint *ep, const struct verbs_address *addresses)
{
    const struct verbs_node *node = verbs_node_of(ep, ep->rank);
    const struct verbs_address *leader = &addresses[node->leader];
    int local_rank = ep->places[ep->rank].local_rank;
    ep->home_rail =
        bcol_verbs_home_rail(leader->rail_numa_nodes, leader->rail_count, addresses[ep->rank].numa_node, local_rank);
    ep->has_carrier_for_each_rail = node->carrier_count == leader->rail_count;
    for (unsigned rail = 0; ep->has_carrier_for_each_rail && rail < node->carrier_count; rail++)
        if (node->carriers[rail] == local_rank)
            ep->home_rail = rail;
    for (struct verbs_peer *peer = ep->first_connected; peer; peer = peer->next_connected)
        peer->home_rail = ep->home_rail < peer->rail_count ? ep->home_rail : 0;
}

lmngr_status bcol_verbs_nodes_learn(struct verbs_endpoint *ep, const struct verbs_address *addresses)
{
    lmngr_status status = check_addresses(ep, addresses);
    if (status != LMNGR_OK || (status = choose_carriers(ep, addresses)) != LMNGR_OK)
        return status;
    for (struct verbs_node *node = ep->nodes; node < ep->nodes + ep->node_count; node++) {
        node->token = addresses[node->leader].token;
        node->mailbox = addresses[node->leader].datagrams;
        struct verbs_peer *known = ep->peers ? ep->peers[node->leader] : NULL; /* from one that joined earlier */
        if (known) {
            known->token = node->token;
            known->mailbox = node->mailbox;
        }
    }
    for (int rank = 0; ep->local_pids && rank < ep->size; rank++)
        if (verbs_node_of(ep, rank)->leader == ep->rank &&
            addresses[rank].pid_namespace == addresses[ep->rank].pid_namespace)
            ep->local_pids[ep->places[rank].local_rank] = addresses[rank].pid;
    choose_home_rail(ep, addresses);
    return LMNGR_OK;
}

size_t bcol_verbs_carriers(lmcoll_endpoint *endpoint, int node, int *local_ranks, size_t room)
{
    const struct verbs_node *it = &((struct verbs_endpoint *)endpoint)->nodes[node];
    size_t count = lmi_min(it->carrier_count, room);
    for (size_t i = 0; i < count; i++)
        local_ranks[i] = it->carriers[i];
    return count;
}
