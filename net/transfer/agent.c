/* Making, locking and closing agents. */
#include "lmngr/core/options.h"
#include "lmngr/core/process.h"
#include "net/transfer/state.h"
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <unistd.h>

enum { DEFAULT_TIMEOUT_MS = 30000, DRAIN_MS = 1000, NAP_US = 200, SHM_COPY_STAGED = 1 };

void lmi_agent_lock(lmngr_agent *agent)
{
    pthread_mutex_lock(&agent->outer_lock);
    if (agent->net)
        net_lock(agent->net);
}

void lmi_agent_unlock(lmngr_agent *agent)
{
    if (agent->net)
        net_unlock(agent->net);
    pthread_mutex_unlock(&agent->outer_lock);
}

bool lmi_agent_is_inherited(const lmngr_agent *agent)
{
    return agent->forks != lmi_fork_count();
}

lmngr_status lmi_agent_enter(lmngr_agent *agent)
{
    if (lmi_agent_is_inherited(agent))
        return LMI_FAIL(LMNGR_ERR_STATE, "a forked child cannot use its parent's agent; make one after the fork");
    lmi_agent_lock(agent);
    if (!agent->is_closing)
        return LMNGR_OK;
    lmi_agent_unlock(agent);
    return LMI_FAIL(LMNGR_ERR_STATE, "the agent is closed; make another");
}

void lmi_agent_release(lmngr_agent *agent)
{
    if (--agent->holds > 0)
        return;
    lmi_gates_close(&agent->gates);
    free(agent->locals.slots);
    free(agent->remotes.slots);
    pthread_rwlock_destroy(&agent->registering);
    pthread_mutex_destroy(&agent->outer_lock);
    free(agent);
}

/* Never 0. Whether two such agents can really share memory shows when one tries. */
static uint64_t node_of(const struct net_address *address)
{
    uint64_t node = address->stack;
    for (const char *name = lmi_option_text(LMI_OPT_NODE_ID); *name; name++)
        node = (node ^ (unsigned char)*name) * 0x100000001b3U;
    return node | 1;
}

static lmngr_status open_networks(lmngr_agent *agent, uint64_t timeout_ms)
{
    const enum lmi_option options[] = {LMI_OPT_TRANSPORTS, LMI_OPT_TIMEOUT, LMI_OPT_SHM_COPY, LMI_OPT_ALLOW_PTRACE};
    size_t values[LMI_OPTION_COUNT];
    lmngr_status status = LMNGR_OK;
    for (size_t i = 0; i < LMI_COUNT(options); i++)
        if ((status = lmi_option(options[i], &values[options[i]])) != LMNGR_OK)
            return status;
    timeout_ms = timeout_ms ? timeout_ms : values[LMI_OPT_TIMEOUT];
    agent->timeout_ms = timeout_ms ? timeout_ms : DEFAULT_TIMEOUT_MS;
    agent->uses_single_copy = values[LMI_OPT_SHM_COPY] != SHM_COPY_STAGED;
    unsigned transports = (unsigned)values[LMI_OPT_TRANSPORTS] & ~(unsigned)NET_HOST;
    if (transports & NET_SHM)
        lmi_gates_open(&agent->gates);
    if (agent->gates.table && values[LMI_OPT_ALLOW_PTRACE])
        prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
    struct net_params params = {.handlers = &lmi_transfer_handlers, .arg = agent, .transports = transports};
    if ((status = net_open(&params, &agent->net)) != LMNGR_OK)
        return status;
    lmi_agent_lock(agent);
    agent->address = *net_address(agent->net);
    agent->node = agent->gates.table ? node_of(&agent->address) : 0;
    agent->cache = net_cache(agent->net, NULL);
    lmi_agent_unlock(agent);
    return LMNGR_OK;
}

static lmngr_status open_queues(lmngr_agent *agent)
{
    STAILQ_INIT(&agent->notifications);
    TAILQ_INIT(&agent->completions);
    TAILQ_INIT(&agent->copies);
    agent->notification_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    agent->completion_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (agent->notification_fd < 0 || agent->completion_fd < 0)
        return LMI_FAIL(LMNGR_ERR_SYSTEM, "cannot make an agent's descriptors: %m; check `ulimit -n`");
    return LMNGR_OK;
}

/* It is left readable, for an event loop that watches a duplicate. */
static void close_fd(int *fd)
{
    if (*fd >= 0) {
        eventfd_write(*fd, 1);
        close(*fd);
    }
    *fd = -1;
}

/* A region that could not be revoked still needs its gates, and so they stay until the last handle goes. */
static void shut_down(lmngr_agent *agent, bool needs_gates)
{
    lmi_copier_stop(agent);
    pthread_rwlock_wrlock(&agent->registering);
    pthread_mutex_lock(&agent->outer_lock);
    if (agent->net)
        net_close(agent->net);
    agent->net = NULL;
    agent->cache = NULL;
    lmi_notifications_clear(agent);
    close_fd(&agent->notification_fd);
    close_fd(&agent->completion_fd);
    if (!needs_gates)
        lmi_gates_close(&agent->gates);
    pthread_mutex_unlock(&agent->outer_lock);
    pthread_rwlock_unlock(&agent->registering);
    lmi_agent_release(agent);
}

lmngr_status lmngr_agent_create(const lmngr_agent_params *params, lmngr_agent **agent)
{
    lmngr_agent_params ours;
    lmngr_status status = agent ? lmi_read_struct(&ours, sizeof ours, params, "lmngr_agent_params")
                                : LMI_FAIL(LMNGR_ERR_ARG, "the place for the new agent is NULL");
    if (status != LMNGR_OK)
        return status;
    lmngr_agent *made = calloc(1, sizeof *made);
    if (!made)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for an agent");
    pthread_mutex_init(&made->outer_lock, NULL);
    pthread_rwlock_init(&made->registering, NULL);
    made->holds = 1;
    made->forks = lmi_fork_count();
    if ((status = open_queues(made)) == LMNGR_OK && (status = open_networks(made, ours.timeout_ms)) == LMNGR_OK)
        status = lmi_copier_start(made);
    if (status == LMNGR_OK)
        *agent = made;
    else
        shut_down(made, false);
    return status;
}

static void nap(lmngr_agent *agent)
{
    lmi_agent_unlock(agent);
    usleep(NAP_US);
    lmi_agent_lock(agent);
}

static void cancel_all(lmngr_agent *agent)
{
    for (lmngr_peer *peer = LIST_FIRST(&agent->peers); peer; peer = LIST_NEXT(peer, link)) {
        for (lmngr_transfer *transfer = TAILQ_FIRST(&peer->unfinished), *next; transfer; transfer = next) {
            next = TAILQ_NEXT(transfer, of_peer);
            lmi_transfer_abandon(transfer,
                                 LMI_FAIL(LMNGR_ERR_ABORTED, "the transfer was cancelled: its agent was closed"));
        }
    }
}

lmngr_status lmngr_agent_close(lmngr_agent *agent)
{
    if (!agent || lmi_agent_is_inherited(agent))
        return LMNGR_OK;
    lmi_agent_lock(agent);
    agent->is_closing = true;
    cancel_all(agent);
    lmi_agent_unlock(agent);
    lmngr_status status = lmi_agent_revoke_all(agent);
    char reason[LMI_ERROR_BYTES];
    snprintf(reason, sizeof reason, "%s", lmngr_last_error());
    lmi_agent_lock(agent);
    /* Our last replies tell peers that their transfers succeeded. */
    for (uint64_t deadline = deadline_after(DRAIN_MS); !net_is_drained(agent->net) && lmi_now_ns() < deadline;)
        nap(agent);
    lmi_agent_unlock(agent);
    shut_down(agent, status != LMNGR_OK);
    return status == LMNGR_OK ? LMNGR_OK : LMI_FAIL(status, "%s", reason);
}

const void *lmngr_agent_address(const lmngr_agent *agent, size_t *len)
{
    if (len)
        *len = agent ? sizeof agent->address : 0;
    return agent ? &agent->address : NULL;
}
