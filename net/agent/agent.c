/* An agent's life: opening, connecting, and leaving its peers in good order. */
#include "net/agent/agent.h"

#include "lmngr/core/options.h"
#include <ctype.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

enum { SHORTEST_TIMEOUT_MS = 100, LONGEST_TIMEOUT_MS = 12 * 3600 * 1000 };

#define LONGEST_FAREWELL NET_SECOND

static lmngr_status read_timeout(uint64_t *timeout_ns)
{
    size_t ms;
    NET_TRY(lmi_option(LMI_OPT_VERBS_TIMEOUT, &ms));
    if (ms < SHORTEST_TIMEOUT_MS || ms > LONGEST_TIMEOUT_MS)
        return LMI_FAIL(LMNGR_ERR_ARG, "LMNGR_VERBS_TIMEOUT is \"%s\"; give seconds from 0.1 to %d",
                        lmi_option_text(LMI_OPT_VERBS_TIMEOUT), LONGEST_TIMEOUT_MS / 1000);
    *timeout_ns = ms * NET_MS;
    return LMNGR_OK;
}

static lmngr_status make_identity(struct net_agent *agent)
{
    struct net_address *address = &agent->address;
    if (net_is_team(agent)) {
        uint32_t unique = 0;
        if (!agent->params.host)
            NET_TRY(net_random(&unique, sizeof unique));
        net_address_of_rank(address, (uint64_t)unique << 32 | (uint64_t)agent->params.rank, agent->params.rank);
    } else {
        char host[32] = "";
        gethostname(host, sizeof host - 1);
        for (char *letter = host; *letter; letter++)
            *letter = iscntrl((unsigned char)*letter) ? '?' : *letter;
        address->layout = NET_LAYOUT;
        snprintf(address->name, sizeof address->name, "%s:%d", host, (int)getpid());
        NET_TRY(net_random(&address->id, sizeof address->id));
    }
    return net_random(&address->secret, sizeof address->secret);
}

static lmngr_status start(struct net_agent *agent)
{
    bool has_only_host = agent->params.has_no_sockets && !(agent->params.transports & (NET_VERBS | NET_OFI));
    NET_TRY(read_timeout(&agent->timeout_ns));
    NET_TRY(make_identity(agent));
    if (!has_only_host && (agent->epoll_fd = epoll_create1(EPOLL_CLOEXEC)) < 0)
        return LMI_FAIL(LMNGR_ERR_SYSTEM, "epoll_create1 failed: %m; raise ulimit -n");
    NET_TRY(net_open_networks(agent, &net_events));
    net_address_seal(&agent->address);
    return has_only_host ? LMNGR_OK : net_thread_add(agent);
}

lmngr_status net_open(const struct net_params *params, struct net_agent **opened)
{
    struct net_agent *agent = calloc(1, sizeof *agent);
    if (!agent)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for an agent; free some");
    pthread_mutex_init(&agent->lock, NULL);
    agent->params = *params;
    agent->host = params->host ? *params->host : agent->host;
    agent->take_control = net_take_control;
    agent->epoll_fd = agent->wake_fd = -1;
    agent->next_tick_ns = UINT64_MAX;
    lmngr_status status = start(agent);
    if (status == LMNGR_OK)
        *opened = agent;
    else
        net_close(agent);
    return status;
}

const struct net_address *net_address(const struct net_agent *agent)
{
    return &agent->address;
}

/* True if `visit` was for every peer. It must not free any. */
static bool for_each_peer(struct net_agent *agent, bool (*visit)(struct net_peer *peer))
{
    bool all = true;
    for (size_t i = 0; i < agent->bucket_count; i++)
        for (struct net_peer *peer = agent->buckets[i]; peer; peer = peer->next_in_bucket)
            all &= visit(peer);
    return all;
}

static bool choose_again(struct net_peer *peer)
{
    net_choose_route(peer);
    peer->wants_calls = true;
    net_mark(peer);
    return true;
}

void net_restrict(struct net_agent *agent, unsigned transports)
{
    agent->allowed = (agent->carriers & transports) | (agent->params.has_no_sockets ? 0 : NET_TCP);
    agent->routes = agent->carriers & transports;
    for_each_peer(agent, choose_again);
}

static bool drop_withdrawn(struct net_peer *peer)
{
    for (struct net_connection **entry = &peer->conns; *entry;) {
        if (peer->agent->allowed & net_transport_of((*entry)->network)) {
            entry = &(*entry)->next;
            continue;
        }
        net_drop(*entry);
        net_free_connection(entry);
    }
    return true;
}

void net_withdraw(struct net_agent *agent, unsigned transport)
{
    char reason[LMI_ERROR_BYTES];
    snprintf(reason, sizeof reason, "%s", lmngr_last_error());
    net_restrict(agent, agent->carriers &= ~transport);
    for_each_peer(agent, drop_withdrawn);
    /* The thread may be inside the driver's service(), without the agent's lock. */
    net_unlock(agent);
    net_thread_pause();
    net_lock(agent);
    lmi_set_error("%s", reason);
    net_close_network(agent, net_index_of(transport));
    net_unlock(agent);
    net_thread_resume();
    net_lock(agent);
}

/* ---- Leaving ---- */

static bool is_drained(struct net_peer *peer)
{
    if (!net_is_alive(peer) || !peer->first)
        return true;
    for (struct net_connection *conn = peer->conns; conn; conn = conn->next) {
        if (net_is_up(conn) && conn->network != NET_BY_HOST && conn->confirmed < conn->awaited &&
            conn->asked != conn->awaited) {
            net_send_control(conn, NET_PING, NULL, 0);
            conn->asked = conn->awaited;
        }
    }
    return false;
}

bool net_is_drained(struct net_agent *agent)
{
    return agent->is_forked || for_each_peer(agent, is_drained);
}

static bool say_farewell(struct net_peer *peer)
{
    for (struct net_connection *conn = peer->conns; conn; conn = conn->next)
        if (net_is_up(conn) && conn->network != NET_BY_HOST)
            net_send_control(conn, NET_BYE, NULL, 0);
    return true;
}

/* A host complains of messages that are never received, so the answer to a card is awaited too. */
static bool has_finished(struct net_peer *peer)
{
    bool finished = true;
    for (const struct net_connection *conn = peer->conns; conn && net_is_alive(peer); conn = conn->next)
        finished &= conn->loss != LMNGR_OK ||
                    (conn->stage == NET_AWAITS_CARD ? !conn->came_by_host
                                                    : conn->stage != NET_UP || conn->stream->pending == 0);
    return finished;
}

static bool give_up(struct net_peer *peer)
{
    net_fail(peer, LMI_FAIL(LMNGR_ERR_ABORTED, "the agent was closed while connected to %s", peer->address.name));
    return true;
}

static void leave(struct net_agent *agent)
{
    for_each_peer(agent, say_farewell);
    for (uint64_t deadline_ns = lmi_now_ns() + LONGEST_FAREWELL;
         !for_each_peer(agent, has_finished) && lmi_now_ns() < deadline_ns;) {
        net_serve(agent, true);
        nanosleep(&(struct timespec){.tv_nsec = NET_MS / 10}, NULL);
    }
    for_each_peer(agent, give_up);
    for (struct net_connection *conn = agent->strangers; conn; conn = conn->next)
        net_drop(conn);
}

static void free_slot(struct net_slot *slot)
{
    free(slot->why_absent);
    free(slot->why_declined);
    for (unsigned rail = 0; rail < NET_MOST_RAILS; rail++)
        free(slot->history[rail].first_reason);
}

void net_close(struct net_agent *agent)
{
    /* Its queue pairs and the like are still the parent's. */
    if (agent->is_forked)
        return;
    char reason[LMI_ERROR_BYTES];
    snprintf(reason, sizeof reason, "%s", lmngr_last_error());
    if (agent->wake_fd >= 0)
        net_thread_remove(agent);
    net_lock(agent);
    leave(agent);
    net_unlock(agent);
    net_free_peers(agent);
    for (enum net_network_index index = 0; index < NET_NETWORKS; index++) {
        net_close_network(agent, index);
        free_slot(&agent->slots[index]);
    }
    if (agent->epoll_fd >= 0)
        close(agent->epoll_fd);
    pthread_mutex_destroy(&agent->lock);
    free(agent);
    lmi_set_error("%s", reason);
}
