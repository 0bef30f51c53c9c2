/* Times round trips between pairs of leaders, by verbs and by the host in turn. Then all ranks learn the slowest
 * pair's figures, along a binomial tree over the host's network. */
#include "bcol/verbs/verbs.h"
#include <sched.h>
#include <stdio.h>
#include <string.h>

/* The first round of each length warms up, and the best counts, so that a busy moment does not decide. */
enum { SHORT_ROUNDS = 32, ROUNDS = SHORT_ROUNDS + 5, POLLS_PER_YIELD = 256 };

/* The library may rest between calls, which would be timed too. */
#define SPIN_TIME (2 * VERBS_MS)

/* A port of two ranks, and its one message. */
struct conversation {
    int ranks[2];
    uint32_t ids[2];
    lmcoll_port *port;
    lmcoll_link *link;
    lmcoll_message message; /* its link is NULL unless it is under way */
};

struct verbs_trial {
    struct verbs_endpoint *endpoint;
    int partner; /* -1 for a rank that times nothing */
    struct conversation ways[VERBS_WAYS], relative;
    unsigned leg; /* in each round: there and back by the host, and then by verbs */
    uint64_t sent_at, next_check;
    bool verbs_failed;
    char reason[LMI_ERROR_BYTES]; /* empty unless they failed here */
    char *data;

    int distance; /* to the next parent or child */
    bool descending;
    struct verbs_figures figures, heard;
};

static lmngr_status converse(struct conversation *it, lmcoll_endpoint *endpoint, int self, int other)
{
    /* No team has this id, so none takes the trial's last credits. To the host it means tag 0. */
    uint32_t id = UINT32_MAX << LMCOLL_PORT_INDEX_BITS;
    *it = (struct conversation){.ranks = {self < other ? self : other, self < other ? other : self}, .ids = {id, id}};
    lmngr_status status = endpoint->module->port_open(endpoint, &id, 2, it->ranks, it->ids, &it->port);
    return status == LMNGR_OK ? endpoint->module->link_open(it->port, self < other, &it->link) : status;
}

static void hang_up(struct conversation *it)
{
    if (it->message.link && it->link->module->cancel)
        it->link->module->cancel(&it->message);
    if (it->link)
        it->link->module->link_close(it->link);
    if (it->port)
        it->port->endpoint->module->port_close(it->port);
    *it = (struct conversation){0};
}

static lmngr_status receive(lmcoll_message *message)
{
    const lmcoll_module *module = message->link->module;
    lmngr_status status = LMNGR_OK;
    while (status == LMNGR_OK && message->done < message->len) {
        const char *bytes;
        size_t len;
        if ((status = module->peek(message, &bytes, &len)) != LMNGR_OK)
            break;
        if (bytes != message->data + message->done)
            memcpy(message->data + message->done, bytes, lmi_min(len, message->len - message->done));
        message->done += len;
        status = module->release(message);
    }
    return status;
}

static lmngr_status transfer(struct conversation *it, void *data, size_t len, bool sends)
{
    if (!it->message.link)
        it->message = (lmcoll_message){.link = it->link, .data = data, .len = len};
    lmngr_status status = sends ? it->link->module->send(&it->message) : receive(&it->message);
    if (status == LMNGR_OK)
        it->message.link = NULL;
    return status;
}

/* ---- Timing ---- */

static void give_up_verbs(struct verbs_trial *trial)
{
    struct verbs_endpoint *ep = trial->endpoint;
    snprintf(trial->reason, sizeof trial->reason, "%s", lmngr_last_error());
    trial->verbs_failed = true;
    verbs_lock(&ep->lock);
    bcol_verbs_lose(ep->peers[trial->partner], VERBS_SEVERED, "%s", trial->reason); /* or it would go on waiting */
    verbs_unlock(&ep->lock);
    hang_up(&trial->ways[VERBS_BY_VERBS]);
}

static lmngr_status leg_by_verbs(struct verbs_trial *trial, size_t len, bool sends, uint64_t now)
{
    struct conversation *it = &trial->ways[VERBS_BY_VERBS];
    lmcoll_failure failure;
    lmngr_status status = trial->verbs_failed ? LMNGR_OK : transfer(it, trial->data, len, sends);
    if (status == LMNGR_PENDING && now > trial->next_check) {
        trial->next_check = now + VERBS_TICK;
        status = bcol_verbs_broken(it->link, &failure) ? LMNGR_ERR_PEER : status;
    }
    if (status < 0)
        give_up_verbs(trial);
    return status < 0 ? LMNGR_OK : status;
}

/* Its first byte tells the partner whether to go on with verbs. */
static lmngr_status leg_by_host(struct verbs_trial *trial, size_t len, bool sends)
{
    struct conversation *it = &trial->ways[VERBS_BY_HOST];
    if (sends && !it->message.link)
        trial->data[0] = (char)trial->verbs_failed;
    lmngr_status status = transfer(it, trial->data, len, sends);
    if (status == LMNGR_OK)
        trial->verbs_failed |= trial->data[0] != 0;
    return status;
}

static lmngr_status run_leg(struct verbs_trial *trial, uint64_t now)
{
    bool is_short = trial->leg / 4 < SHORT_ROUNDS, returns = trial->leg % 2;
    bool times = trial->endpoint->rank < trial->partner;
    enum verbs_way way = trial->leg / 2 % 2 ? VERBS_BY_VERBS : VERBS_BY_HOST;
    size_t len = is_short ? VERBS_TRIAL_SHORT : VERBS_TRIAL_LONG;
    trial->sent_at = trial->sent_at ? trial->sent_at : now;
    lmngr_status status = way == VERBS_BY_VERBS ? leg_by_verbs(trial, len, times != returns, now)
                                                : leg_by_host(trial, len, times != returns);
    if (status != LMNGR_OK)
        return status;
    if (times && returns) {
        uint64_t *best = is_short ? &trial->figures.short_ns[way] : &trial->figures.long_ns[way];
        uint64_t took = lmi_max(1, lmi_now_ns() - trial->sent_at);
        *best = *best ? lmi_min(*best, took) : took;
        trial->sent_at = 0;
    }
    trial->leg++;
    return LMNGR_OK;
}

static lmngr_status time_rounds(struct verbs_trial *trial)
{
    uint64_t began = lmi_now_ns();
    for (unsigned polls = 1; trial->partner >= 0 && trial->leg < 4 * ROUNDS; polls++) {
        uint64_t now = lmi_now_ns();
        lmngr_status status = run_leg(trial, now);
        if (status < 0 || (status == LMNGR_PENDING && now - began > SPIN_TIME))
            return status;
        if (status == LMNGR_OK)
            began = now;
        else if (polls % POLLS_PER_YIELD == 0)
            sched_yield();
    }
    return LMNGR_OK;
}

/* ---- Agreeing ---- */

static lmngr_status share_figures(struct verbs_trial *trial, int other, bool sends)
{
    struct verbs_endpoint *ep = trial->endpoint;
    struct verbs_figures *own = &trial->figures, *heard = &trial->heard;
    lmngr_status status = trial->relative.port ? LMNGR_OK : converse(&trial->relative, ep->host, ep->rank, other);
    if (status != LMNGR_OK ||
        (status = transfer(&trial->relative, sends ? own : heard, sizeof *own, sends)) != LMNGR_OK)
        return status;
    hang_up(&trial->relative);
    for (int way = 0; way < VERBS_WAYS; way++) {
        own->short_ns[way] = lmi_max(own->short_ns[way], heard->short_ns[way]);
        own->long_ns[way] = lmi_max(own->long_ns[way], heard->long_ns[way]);
    }
    return LMNGR_OK;
}

static lmngr_status agree(struct verbs_trial *trial)
{
    int rank = trial->endpoint->rank, size = trial->endpoint->size;
    while (trial->distance > 0) {
        int distance = trial->distance;
        lmngr_status status = LMNGR_OK;
        if (rank % distance == 0 && (rank & distance))
            status = share_figures(trial, rank - distance, !trial->descending);
        else if (rank % distance == 0 && distance < size - rank)
            status = share_figures(trial, rank + distance, trial->descending);
        if (status != LMNGR_OK)
            return status;
        if (trial->descending)
            trial->distance /= 2;
        else if (distance < size - distance)
            trial->distance *= 2;
        else
            trial->descending = true;
    }
    return LMNGR_OK;
}

/* ---- The whole ---- */

lmngr_status bcol_verbs_trial_open(struct verbs_endpoint *ep, struct verbs_trial **opened)
{
    struct verbs_trial *trial = malloc(sizeof *trial);
    if (!trial)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a trial of the network");
    int node = ep->places[ep->rank].node ^ 1;
    bool takes_part = verbs_is_leader(ep, ep->rank) && node < ep->node_count;
    *trial = (struct verbs_trial){.endpoint = ep, .partner = takes_part ? ep->nodes[node].leader : -1, .distance = 1};
    *opened = trial;
    if (!takes_part)
        return LMNGR_OK;
    if (!(trial->data = calloc(1, VERBS_TRIAL_LONG)))
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a trial of the network");
    lmngr_status status = converse(&trial->ways[VERBS_BY_HOST], ep->host, ep->rank, trial->partner);
    return status == LMNGR_OK ? converse(&trial->ways[VERBS_BY_VERBS], &ep->base, ep->rank, trial->partner) : status;
}

lmngr_status bcol_verbs_trial_run(struct verbs_trial *trial, bool verbs_work, struct verbs_figures *figures)
{
    trial->verbs_failed |= !verbs_work;
    lmngr_status status = time_rounds(trial);
    if (status != LMNGR_OK || (status = agree(trial)) != LMNGR_OK)
        return status;
    *figures = trial->figures;
    return trial->reason[0] ? LMI_FAIL(LMNGR_ERR_SYSTEM, "the trial failed: %s", trial->reason) : LMNGR_OK;
}

void bcol_verbs_trial_close(struct verbs_trial *trial)
{
    for (int way = 0; way < VERBS_WAYS; way++)
        hang_up(&trial->ways[way]);
    hang_up(&trial->relative);
    free(trial->data);
    free(trial);
}
