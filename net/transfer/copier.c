/* Copies within the host, and the agent's thread.
 *
 * The thread that starts a short transfer copies it at once. A long one is cut into slices, which the agent's thread
 * takes, and so does a thread that waits for it. The network's thread never copies, so it keeps serving other peers. */
#include "lmngr/core/process.h"
#include "net/transfer/copy.h"
#include "net/transfer/state.h"
#include <errno.h>
#include <limits.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Streaming stores pay where the destination is not in a cache, and would not stay there until it is read. */
enum { STREAMED_BYTES = 8 << 20, COLD_REGION_BYTES = 64 << 20, STREAMED_TO_COLD_BYTES = 256 << 10 };
enum { LONGEST_TICK_MS = 250 };

void lmi_futex_wait(_Atomic uint32_t *word, uint32_t value, uint64_t deadline_ns)
{
    struct timespec until = {(time_t)(deadline_ns / 1000000000), (long)(deadline_ns % 1000000000)};
    syscall(SYS_futex, word, FUTEX_WAIT_BITSET_PRIVATE, value, deadline_ns == UINT64_MAX ? NULL : &until, NULL,
            FUTEX_BITSET_MATCH_ANY);
}

void lmi_futex_wake(_Atomic uint32_t *word)
{
    syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT_MAX);
}

static struct copy describe_copy(const lmngr_transfer *transfer)
{
    const lmngr_remote *remote = transfer->remote;
    const struct opened_frame *facts = &remote->facts;
    uint64_t destination_len = transfer->writes ? facts->len : transfer->local->len;
    return (struct copy){
        .writes = transfer->writes,
        .streams = transfer->bytes >= (destination_len >= COLD_REGION_BYTES ? STREAMED_TO_COLD_BYTES : STREAMED_BYTES),
        .local = transfer->local->memory.addr,
        .remote =
            transfer->way == LMNGR_WAY_MAPPING ? (uintptr_t)remote->memory->addr + facts->memory_offset : facts->addr,
        .gate = &((struct gate_table *)(void *)remote->gates->addr)->gates[facts->gate],
        .generation = facts->generation};
}

/* Without the lock. A pid of 0 means the mapping. LMNGR_ERR_UNSUPPORTED if single copy failed. */
static lmngr_status copy_in_gate(const lmngr_remote *remote, const struct copy *copy, pid_t pid)
{
    const struct gate_table *table = (void *)remote->gates->addr;
    bool is_done = false;
    int error = 0;
    if (gate_owner_lives(table) && gate_enter(copy->gate, copy->generation)) {
        is_done = pid ? lmi_copy_single(copy, pid) : lmi_copy_mapped(copy);
        error = errno;
        gate_leave(copy->gate);
    }
    if (is_done && (gate_owner_lives(table) || !gate_is_open(copy->gate, copy->generation)))
        return LMNGR_OK;
    if (!gate_owner_lives(table))
        return LMI_FAIL(LMNGR_ERR_PEER, "%s has died or closed its agent", remote->peer->address.name);
    if (!gate_is_open(copy->gate, copy->generation))
        return lmi_remote_closed(remote);
    return LMI_FAIL(LMNGR_ERR_UNSUPPORTED, "single copy does not reach %s: %s; let lmngr choose the way",
                    remote->peer->address.name, strerror(error));
}

void lmi_copy_slice(lmngr_transfer *transfer)
{
    lmngr_agent *agent = transfer->agent;
    lmngr_remote *remote = transfer->remote;
    struct net_block blocks[SLICE_BLOCKS];
    struct copy copy = describe_copy(transfer);
    size_t bytes;
    copy.blocks = blocks;
    copy.count = lmi_transfer_cut(transfer, NULL, blocks, &bytes);
    lmi_transfer_enqueue(transfer, transfer->next_block < transfer->count ? &agent->copies : NULL);
    bool is_single = transfer->way == LMNGR_WAY_SINGLE_COPY;
    pid_t pid = is_single ? remote->pid : 0;
    lmngr_status status = LMNGR_ERR_UNSUPPORTED;
    if (pid || !is_single) {
        transfer->copying++;
        lmi_agent_unlock(agent);
        status = copy_in_gate(remote, &copy, pid);
        lmi_agent_lock(agent);
        transfer->copying--;
    }
    if (status == LMNGR_ERR_UNSUPPORTED && remote->wanted == LMNGR_WAY_AUTO) {
        remote->pid = 0;
        transfer->must_restart = true;
        lmi_transfer_enqueue(transfer, NULL);
    } else if (status != LMNGR_OK) {
        lmi_transfer_fail(transfer, status);
    }
    lmi_transfer_advance(transfer);
}

static uint64_t tick_ms(const lmngr_agent *agent)
{
    return lmi_min(agent->timeout_ms / 4 + 1, LONGEST_TICK_MS);
}

/* Time is counted in ticks, so that no peer is blamed for the time in which this process was stopped. */
static void time_out_transfers(lmngr_peer *peer)
{
    lmngr_agent *agent = peer->agent;
    uint64_t limit = agent->timeout_ms / tick_ms(agent) + 1;
    if (agent->ticks - peer->heard_tick <= limit)
        return;
    for (lmngr_transfer *transfer = TAILQ_FIRST(&peer->unfinished), *next;
         transfer && agent->ticks - transfer->born_tick > limit; transfer = next) {
        next = TAILQ_NEXT(transfer, of_peer);
        if (transfer->stage != COPYING && !transfer->is_patient)
            lmi_transfer_abandon(transfer, LMI_FAIL(LMNGR_ERR_TIMEOUT,
                                                    "%s has not answered for %ju ms, and may be stopped; the agent's "
                                                    "timeout or LMNGR_TIMEOUT sets how long to wait",
                                                    peer->address.name, (uintmax_t)agent->timeout_ms));
    }
}

static void tick(lmngr_agent *agent)
{
    agent->ticks++;
    agent->is_ticking = false;
    for (lmngr_peer *peer = LIST_FIRST(&agent->peers); peer; peer = LIST_NEXT(peer, link)) {
        if (peer->unfinished_count == 0)
            continue;
        agent->is_ticking = true;
        if (peer->slices == 0)
            peer->heard_tick = agent->ticks;
        net_watch(peer->net);
        time_out_transfers(peer);
        lmi_slices_pump(peer);
    }
}

void lmi_copier_wake(lmngr_agent *agent)
{
    if (!agent->copier_sleeps)
        return;
    agent->copier_sleeps = false;
    agent->copier_bell++;
    lmi_futex_wake(&agent->copier_bell);
}

static void *run_copier(void *arg)
{
    lmngr_agent *agent = arg;
    struct gate_table *table = agent->gates.table;
    pthread_setname_np(pthread_self(), "lmngr-copier");
    if (table)
        pthread_mutex_lock(&table->life);
    agent->copier_bell++;
    lmi_futex_wake(&agent->copier_bell);
    lmi_agent_lock(agent);
    for (uint64_t next_tick = UINT64_MAX; agent->has_copier;) {
        if (next_tick != UINT64_MAX && lmi_now_ns() >= next_tick) {
            tick(agent);
            next_tick = UINT64_MAX;
        }
        if (agent->is_ticking && next_tick == UINT64_MAX)
            next_tick = deadline_after(tick_ms(agent));
        if (!TAILQ_EMPTY(&agent->copies)) {
            lmi_copy_slice(TAILQ_FIRST(&agent->copies));
            continue;
        }
        uint32_t bell = agent->copier_bell;
        agent->copier_sleeps = true;
        lmi_agent_unlock(agent);
        lmi_futex_wait(&agent->copier_bell, bell, next_tick);
        lmi_agent_lock(agent);
        agent->copier_sleeps = false;
    }
    lmi_agent_unlock(agent);
    if (table)
        pthread_mutex_unlock(&table->life);
    return NULL;
}

lmngr_status lmi_copier_start(lmngr_agent *agent)
{
    agent->has_copier = true;
    int error = lmi_start_thread(&agent->copier, run_copier, agent);
    if (error != 0) {
        agent->has_copier = false;
        return LMI_FAIL(LMNGR_ERR_SYSTEM, "cannot start an agent's thread: %s; check `ulimit -u`", strerror(error));
    }
    while (agent->copier_bell == 0) /* until it shows that the agent lives */
        lmi_futex_wait(&agent->copier_bell, 0, UINT64_MAX);
    return LMNGR_OK;
}

void lmi_copier_stop(lmngr_agent *agent)
{
    lmi_agent_lock(agent);
    bool was_running = agent->has_copier;
    agent->has_copier = false;
    lmi_copier_wake(agent);
    lmi_agent_unlock(agent);
    if (was_running)
        pthread_join(agent->copier, NULL);
}
