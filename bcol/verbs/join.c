/* Joining: each leader reaches the next on every rail, and then verbs is tried against the host's network. */
#include "bcol/verbs/verbs.h"
#include <stdio.h>
#include <string.h>

#define LONGEST_REACH (8000 * VERBS_MS)

struct verbs_join {
    uint64_t began;
    lmngr_status reached; /* LMNGR_PENDING until it is known */
    char reason[LMI_ERROR_BYTES];
    struct verbs_trial *trial;
};

static lmngr_status begin(struct verbs_endpoint *ep, const struct verbs_address *addresses)
{
    bool all_have_host = true, all_want_trial = true;
    for (int rank = 0; rank < ep->size; rank++) {
        all_have_host &= addresses[rank].has_host != 0;
        all_want_trial &= addresses[rank].wants_trial != 0;
    }
    lmcoll_endpoint *unused = all_have_host ? NULL : ep->host;
    verbs_lock(&ep->lock);
    ep->host = all_have_host ? ep->host : NULL;
    lmngr_status status = bcol_verbs_nodes_learn(ep, addresses);
    verbs_unlock(&ep->lock);
    if (unused)
        bcol_p2p.close(unused);
    if (status != LMNGR_OK)
        return status;
    if (!(ep->join = malloc(sizeof *ep->join)))
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory to join the other ranks");
    bool reaches = ep->node_count > 1 && verbs_is_leader(ep, ep->rank);
    *ep->join = (struct verbs_join){.began = lmi_now_ns(), .reached = reaches ? LMNGR_PENDING : LMNGR_OK};
    return ep->host && all_want_trial && ep->node_count > 1 ? bcol_verbs_trial_open(ep, &ep->join->trial) : LMNGR_OK;
}

static lmngr_status silence(const struct verbs_peer *peer, uint64_t patience)
{
    unsigned rail = 0;
    while (rail + 1 < peer->rail_count && peer->paths[rail].completed)
        rail++;
    return LMI_FAIL(LMNGR_ERR_TIMEOUT, "rank %d did not answer on %s within %.1f s%s%s", peer->rank,
                    peer->endpoint->rails[rail].name, (double)patience / 1e9,
                    peer->route_error ? ", and its address does not resolve: " : "",
                    peer->route_error ? strerror(peer->route_error) : "");
}

/* If every leader reaches its successor on every rail, the ring is whole. */
static lmngr_status reach(struct verbs_endpoint *ep)
{
    uint64_t patience = lmi_min(LONGEST_REACH, 4 * ep->settings.timeout_ns);
    struct verbs_peer *peer = bcol_verbs_peer(ep, ep->neighbours[0]);
    if (!peer)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a connection to rank %d", ep->neighbours[0]);
    bcol_verbs_connect(peer);
    bcol_verbs_poll(ep);
    if (peer->fate == VERBS_ALIVE && bcol_verbs_answered_everywhere(peer))
        return LMNGR_OK;
    lmngr_status status = LMNGR_ERR_PEER;
    if (peer->fate != VERBS_ALIVE)
        bcol_verbs_explain(peer);
    else if (lmi_now_ns() - ep->join->began > patience)
        status = silence(peer, patience);
    else
        return LMNGR_PENDING;
    return LMI_FAIL(status, "%s; LMNGR_VERBS_DEVICES and LMNGR_VERBS_GID_INDEX choose other ports and addresses",
                    lmngr_last_error());
}

static bool host_is_faster(const struct verbs_figures *figures)
{
    return figures->short_ns[VERBS_BY_HOST] < figures->short_ns[VERBS_BY_VERBS] ||
           figures->long_ns[VERBS_BY_HOST] < figures->long_ns[VERBS_BY_VERBS];
}

static lmngr_status advance(struct verbs_endpoint *ep, struct verbs_join *join)
{
    if (join->reached == LMNGR_PENDING) {
        verbs_lock(&ep->lock);
        join->reached = reach(ep);
        verbs_unlock(&ep->lock);
        if (join->reached == LMNGR_PENDING)
            return LMNGR_PENDING;
        snprintf(join->reason, sizeof join->reason, "%s", lmngr_last_error());
    }
    lmngr_status status =
        join->trial ? bcol_verbs_trial_run(join->trial, join->reached == LMNGR_OK, &ep->figures) : LMNGR_OK;
    return status == LMNGR_PENDING || join->reached == LMNGR_OK ? status : LMI_FAIL(join->reached, "%s", join->reason);
}

lmngr_status bcol_verbs_join(lmcoll_endpoint *endpoint, const void *addresses)
{
    struct verbs_endpoint *ep = (struct verbs_endpoint *)endpoint;
    lmngr_status status = ep->join ? LMNGR_OK : begin(ep, addresses);
    if (status == LMNGR_OK && (status = advance(ep, ep->join)) == LMNGR_PENDING)
        return status;
    bcol_verbs_join_free(ep);
    if (status != LMNGR_OK)
        return status;
    if (host_is_faster(&ep->figures)) {
        snprintf(ep->why_unused, sizeof ep->why_unused,
                 "the host's network was faster; LMNGR_VERBS_TRIAL=0 keeps verbs regardless");
        bcol_verbs_leave_to_host(ep);
    }
    verbs_lock(&ep->lock);
    ep->joined = true;
    verbs_unlock(&ep->lock);
    return LMNGR_OK;
}

void bcol_verbs_join_free(struct verbs_endpoint *ep)
{
    if (ep->join && ep->join->trial)
        bcol_verbs_trial_close(ep->join->trial);
    free(ep->join);
    ep->join = NULL;
}
