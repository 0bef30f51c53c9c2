/* Times round trips between pairs of nodes, by verbs and by the host in turn. Then all ranks learn the slowest pair's
 * figures, along a binomial tree over the host. */
#include "bcol/net/state.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>

/* The first round of each length warms up, and the best counts, so that a busy moment does not decide. */
enum { SHORT_ROUNDS = 32, ROUNDS = SHORT_ROUNDS + 5, LEGS = 2 * TRIAL_WAYS, POLLS_PER_YIELD = 256, PORT_NUMBER = 1 };

/* The library may rest between calls, which would be timed too. */
#define SPIN_NS 2000000

struct trial {
    struct net_endpoint *endpoint;
    lmcoll_port *port;
    lmcoll_message message; /* its link is NULL unless it is under way */
    int partner;
    unsigned leg; /* in each round: there and back by verbs, and then by the host, which acknowledges the former */
    uint64_t sent_ns;
    bool verbs_failed;
    char *data;

    int distance; /* to the next parent or child */
    bool is_descending;
    struct trial_figures heard;
};

static lmngr_status receive(lmcoll_message *message)
{
    while (message->done < message->len) {
        const char *bytes;
        size_t len;
        BCOL_TRY(bcol_net_peek(message, &bytes, &len));
        memmove(message->data + message->done, bytes, lmi_min(len, message->len - message->done));
        message->done += len;
        bcol_net_release(message);
    }
    return LMNGR_OK;
}

static lmngr_status transfer(struct trial *trial, int rank, void *data, size_t len, bool sends)
{
    lmcoll_message *message = &trial->message;
    if (!message->link) {
        *message = (lmcoll_message){.data = data, .len = len};
        BCOL_TRY(bcol_net_link_open(trial->port, rank, &message->link));
    }
    BCOL_TRY(sends ? bcol_net_send(message) : receive(message));
    message->link = NULL;
    return LMNGR_OK;
}

/* The host is always allowed, so that a rail that fails holds nobody up. */
static void take_way(struct trial *trial, unsigned way)
{
    struct net_agent *agent = trial->endpoint->agent;
    struct net_peer *peer;
    net_lock(agent);
    net_restrict(agent, way == TRIAL_VERBS ? NET_VERBS | NET_HOST : NET_HOST);
    trial->verbs_failed |= way == TRIAL_VERBS && (bcol_net_peer(trial->endpoint, trial->partner, &peer) != LMNGR_OK ||
                                                  net_route(peer) != NET_VERBS);
    net_unlock(agent);
}

static lmngr_status run_leg(struct trial *trial)
{
    bool is_short = trial->leg / LEGS < SHORT_ROUNDS, returns = trial->leg % 2;
    bool times = trial->endpoint->setup->rank < trial->partner;
    unsigned way = trial->leg / 2 % TRIAL_WAYS;
    if (!returns && !trial->message.link) {
        take_way(trial, way);
        trial->sent_ns = lmi_now_ns();
    }
    BCOL_TRY(transfer(trial, trial->partner, trial->data, is_short ? TRIAL_SHORT : TRIAL_LONG, times != returns));
    if (times && returns) {
        struct trial_figures *figures = &trial->endpoint->figures;
        uint64_t *best = is_short ? &figures->short_ns[way] : &figures->long_ns[way];
        uint64_t took = lmi_max(1, lmi_now_ns() - trial->sent_ns);
        *best = *best ? lmi_min(*best, took) : took;
    }
    trial->leg++;
    return LMNGR_OK;
}

static lmngr_status time_rounds(struct trial *trial)
{
    uint64_t began_ns = lmi_now_ns();
    for (unsigned polls = 1; trial->partner >= 0 && trial->leg < LEGS * ROUNDS; polls++) {
        lmngr_status status = run_leg(trial);
        if (status < 0 || (status == LMNGR_PENDING && lmi_now_ns() - began_ns > SPIN_NS))
            return status;
        if (status == LMNGR_OK)
            began_ns = lmi_now_ns();
        else if (polls % POLLS_PER_YIELD == 0)
            sched_yield();
    }
    return LMNGR_OK;
}

static lmngr_status share_figures(struct trial *trial, int other, bool sends)
{
    struct trial_figures *own = &trial->endpoint->figures, *heard = &trial->heard;
    BCOL_TRY(transfer(trial, other, sends ? own : heard, sizeof *own, sends));
    for (int way = 0; way < TRIAL_WAYS; way++) {
        own->short_ns[way] = lmi_max(own->short_ns[way], heard->short_ns[way]);
        own->long_ns[way] = lmi_max(own->long_ns[way], heard->long_ns[way]);
    }
    return LMNGR_OK;
}

static lmngr_status agree(struct trial *trial)
{
    int rank = trial->endpoint->setup->rank, size = trial->endpoint->setup->size;
    while (trial->distance > 0) {
        int distance = trial->distance;
        if (rank % distance == 0 && (rank & distance))
            BCOL_TRY(share_figures(trial, rank - distance, !trial->is_descending));
        else if (rank % distance == 0 && distance < size - rank)
            BCOL_TRY(share_figures(trial, rank + distance, trial->is_descending));
        if (trial->is_descending)
            trial->distance /= 2;
        else if (distance < size - distance)
            trial->distance *= 2;
        else
            trial->is_descending = true;
    }
    return LMNGR_OK;
}

lmngr_status bcol_net_trial_open(struct net_endpoint *endpoint, int partner, struct trial **opened)
{
    struct trial *trial = *opened = calloc(1, sizeof *trial);
    if (!trial || (partner >= 0 && !(trial->data = calloc(1, TRIAL_LONG))))
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a trial of the network");
    trial->endpoint = endpoint;
    trial->partner = partner;
    trial->distance = 1;
    BCOL_TRY(bcol_net_port_open(&endpoint->base, &(struct bcol_port_setup){0}, &trial->port));
    return bcol_net_port_start(trial->port, PORT_NUMBER);
}

lmngr_status bcol_net_trial_run(struct trial *trial)
{
    if (trial->partner < 0)
        take_way(trial, TRIAL_HOST);
    BCOL_TRY(time_rounds(trial));
    BCOL_TRY(agree(trial));
    return trial->verbs_failed
               ? LMI_FAIL(LMNGR_ERR_SYSTEM, "its connection to rank %d failed in the trial", trial->partner)
               : LMNGR_OK;
}

void bcol_net_trial_close(struct trial *trial)
{
    if (!trial)
        return;
    if (trial->port)
        bcol_net_port_close(trial->port);
    free(trial->data);
    free(trial);
}
