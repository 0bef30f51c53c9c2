#include "simulator.h"

#include <lmngr/bcol.h>
#include <lmngr/lmngr.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/queue.h>
#include <ucontext.h>

enum { STACK_BYTES = 256 * 1024, BUCKETS = 1 << 18 };

struct player {
    struct sim_rank self;
    ucontext_t context;
    lmcoll_endpoint endpoint;
    lmcoll_port port;
    struct sim_traffic traffic;
    bool ready, in_meeting, ended;
    STAILQ_ENTRY(player) next_ready;
};

/* Nothing is buffered: a send waits in `offered` until its receiver has read it. */
struct link {
    lmcoll_link base;
    int rank, peer;
    size_t last_count; /* the number of the last count in which it was used */
    lmcoll_message *send;
    size_t step;
    struct link *next;
};

static struct {
    int nodes, per_node, size, running, met;
    void (*body)(const struct sim_rank *self);
    lmngr_pool *pool;
    struct player *players, *current;
    STAILQ_HEAD(, player) ready;
    ucontext_t scheduler;
    struct link *offered[BUCKETS];
    const void **records;
    char *gathered;
    struct sim_counts *of_node, most;
    bool *connected; /* for each pair of nodes */
    size_t counts_taken;
} sim;

static _Noreturn void stop(const char *reason)
{
    fprintf(stderr, "rank %d of %d: %s\n", sim.current ? sim.current->self.rank : -1, sim.size, reason);
    exit(1);
}

void sim_require(lmngr_status status)
{
    if (status != LMNGR_OK)
        stop(lmngr_last_error());
}

static void *allocate(size_t count, size_t size)
{
    void *memory = calloc(count, size);
    if (!memory)
        stop("no memory for the simulation");
    return memory;
}

/* ---- Turns ---- */

/* One thread plays every rank, so giving up its core would help none of them. */
int sched_yield(void)
{
    return 0;
}

static void wake(struct player *player)
{
    if (!player->ready)
        STAILQ_INSERT_TAIL(&sim.ready, player, next_ready);
    player->ready = true;
}

static void pause_player(void)
{
    swapcontext(&sim.current->context, &sim.scheduler);
}

/* Shared memory wakes nobody, so ranks that use it take turns instead. */
static void await_news(void *unused)
{
    (void)unused;
    if (sim.per_node > 1)
        wake(sim.current);
    pause_player();
}

/* The last rank to come runs `then`, before any goes on. */
static void meet(void (*then)(size_t), size_t argument)
{
    sim.current->in_meeting = true;
    if (++sim.met == sim.size) {
        sim.met = 0;
        then(argument);
        for (struct player *player = sim.players; player < sim.players + sim.size; player++) {
            player->in_meeting = false;
            wake(player);
        }
    }
    while (sim.current->in_meeting)
        pause_player();
}

static void gather_records(size_t len)
{
    free(sim.gathered);
    sim.gathered = allocate((size_t)sim.size, len);
    for (int rank = 0; rank < sim.size; rank++)
        memcpy(sim.gathered + (size_t)rank * len, sim.records[rank], len);
}

static lmngr_status allgather(void *arg, const void *send, void *recv, size_t len, void **request)
{
    (void)arg;
    (void)request;
    sim.records[sim.current->self.rank] = send;
    meet(gather_records, len);
    memcpy(recv, sim.gathered, (size_t)sim.size * len);
    return LMNGR_OK;
}

/* ---- The network ---- */

static struct sim_counts *counts_of(int rank)
{
    return &sim.of_node[rank / sim.per_node];
}

static size_t larger(size_t a, size_t b)
{
    return a > b ? a : b;
}

static void connect_nodes(int from, int to)
{
    bool *connected = &sim.connected[(size_t)(from / sim.per_node) * (size_t)sim.nodes + (size_t)(to / sim.per_node)];
    counts_of(from)->connections += !*connected;
    *connected = true;
}

static void note_use(struct link *link)
{
    sim.current->traffic.peers += link->last_count != sim.counts_taken + 1;
    link->last_count = sim.counts_taken + 1;
}

/* Where the link with a send from one rank to another is listed, or would be. */
static struct link **find_offer(int from, int to)
{
    struct link **place = &sim.offered[((size_t)from * 40503 + (size_t)to) % BUCKETS];
    while (*place && ((*place)->rank != from || (*place)->peer != to))
        place = &(*place)->next;
    return place;
}

static lmngr_status offer(lmcoll_message *message)
{
    struct link *link = (struct link *)message->link;
    if (message->state++ > 0)
        return link->send ? LMNGR_PENDING : LMNGR_OK;
    struct sim_counts *counts = counts_of(link->rank);
    counts->messages++;
    counts->bytes += message->len;
    sim.current->traffic.messages++;
    sim.current->traffic.bytes += message->len;
    note_use(link);
    connect_nodes(link->rank, link->peer);
    connect_nodes(link->peer, link->rank);
    link->send = message;
    link->step = counts->steps + 1;
    link->next = NULL;
    *find_offer(link->rank, link->peer) = link;
    wake(&sim.players[link->peer]);
    return LMNGR_PENDING;
}

static lmngr_status peek(lmcoll_message *message, const char **bytes, size_t *len)
{
    const struct link *link = (struct link *)message->link, *sender = *find_offer(link->peer, link->rank);
    if (!sender)
        return LMNGR_PENDING;
    message->signature = sender->send->signature;
    *len = message->sent_len = sender->send->len;
    *bytes = sender->send->data;
    return LMNGR_OK;
}

static lmngr_status release(lmcoll_message *message)
{
    struct link *link = (struct link *)message->link, **place = find_offer(link->peer, link->rank), *sender = *place;
    if (!sender)
        stop("it releases a message that it was not lent");
    note_use(link);
    counts_of(link->rank)->steps = larger(counts_of(link->rank)->steps, sender->step);
    *place = sender->next;
    sender->send = NULL;
    wake(&sim.players[link->peer]);
    return LMNGR_OK;
}

static const lmcoll_module *network(void);

static lmngr_status open_endpoint(const lmcoll_setup *setup, void *address, lmcoll_endpoint **endpoint)
{
    (void)setup, (void)address;
    sim.current->endpoint.module = network();
    *endpoint = &sim.current->endpoint;
    return LMNGR_OK;
}

static void close_endpoint(lmcoll_endpoint *endpoint)
{
    (void)endpoint;
}

static lmngr_status open_port(lmcoll_endpoint *endpoint, uint32_t *id, int size, const int *ranks, const uint32_t *ids,
                              lmcoll_port **port)
{
    (void)id, (void)size, (void)ranks, (void)ids;
    sim.current->port.endpoint = endpoint;
    *port = &sim.current->port;
    return LMNGR_OK;
}

static void close_port(lmcoll_port *port)
{
    (void)port;
}

static lmngr_status open_link(lmcoll_port *port, int member, lmcoll_link **opened)
{
    struct link *link = allocate(1, sizeof *link);
    *link = (struct link){.base = {port->endpoint->module}, .rank = sim.current->self.rank, .peer = member};
    *opened = &link->base;
    return LMNGR_OK;
}

static void close_link(lmcoll_link *link)
{
    free(link);
}

/* Like verbs, it carries envelopes, so it sees just the messages that algorithms list. */
static const lmcoll_module *network(void)
{
    static const lmcoll_module module = {.struct_size = sizeof module,
                                         .version = LMCOLL_MODULE_VERSION,
                                         .priority = 80,
                                         .name = "simulated",
                                         .flags = LMCOLL_MODULE_ENVELOPES,
                                         .open = open_endpoint,
                                         .close = close_endpoint,
                                         .port_open = open_port,
                                         .port_close = close_port,
                                         .link_open = open_link,
                                         .link_close = close_link,
                                         .send = offer,
                                         .peek = peek,
                                         .release = release};
    return &module;
}

static void take_counts(size_t nodes)
{
    struct sim_counts *most = &sim.most;
    *most = (struct sim_counts){0};
    sim.counts_taken++;
    for (const struct sim_counts *node = sim.of_node; node < sim.of_node + nodes; node++) {
        most->steps = larger(most->steps, node->steps);
        most->messages = larger(most->messages, node->messages);
        most->bytes = larger(most->bytes, node->bytes);
        most->connections = larger(most->connections, node->connections);
    }
    memset(sim.of_node, 0, nodes * sizeof *sim.of_node);
    memset(sim.connected, 0, nodes * nodes);
}

struct sim_counts sim_count(void)
{
    meet(take_counts, (size_t)sim.nodes);
    struct sim_counts counts = sim.most;
    counts.own = sim.current->traffic;
    sim.current->traffic = (struct sim_traffic){0};
    return counts;
}

/* ---- A run ---- */

static void play(void)
{
    struct sim_rank *self = &sim.current->self;
    char node_id[16];
    snprintf(node_id, sizeof node_id, "%d", self->rank / sim.per_node);
    const lmcoll_bootstrap bootstrap = {.struct_size = sizeof bootstrap, .allgather_start = allgather};
    const lmcoll_team_params params = {.struct_size = sizeof params,
                                       .rank = self->rank,
                                       .size = self->size,
                                       .bootstrap = &bootstrap,
                                       .pool = sim.pool,
                                       .progress = await_news,
                                       .node_id = node_id};
    sim_require(lmcoll_team_create(&params, &self->team));
    sim.body(self);
    sim_count();
    sim_require(lmcoll_team_destroy(self->team));
    sim.current->ended = true;
    sim.running--;
}

static void add_player(int rank, char *stack, const void *arg)
{
    struct player *player = &sim.players[rank];
    player->self = (struct sim_rank){rank, sim.size, sim.per_node, NULL, arg};
    getcontext(&player->context);
    player->context.uc_stack = (stack_t){.ss_sp = stack, .ss_size = STACK_BYTES};
    player->context.uc_link = &sim.scheduler;
    makecontext(&player->context, play, 0);
    wake(player);
}

static void take_turns(void)
{
    while (sim.running > 0) {
        if (STAILQ_EMPTY(&sim.ready))
            stop("every rank waits for another");
        sim.current = STAILQ_FIRST(&sim.ready);
        STAILQ_REMOVE_HEAD(&sim.ready, next_ready);
        sim.current->ready = false;
        if (!sim.current->ended)
            swapcontext(&sim.scheduler, &sim.current->context);
    }
    sim.current = NULL;
}

void sim_run(int nodes, int per_node, void (*body)(const struct sim_rank *self), const void *arg)
{
    if (sim.size == 0)
        sim_require(lmcoll_module_register(network()));
    /* The teams have no p2p, so naming it alone spares lone ranks a segment each. */
    setenv("LMNGR_TRANSPORTS", per_node > 1 ? "shm" : "p2p", 1);
    setenv("LMNGR_WAIT", "spin", 1);
    setenv("LMNGR_STALL_WARNING", "0", 1);
    sim.nodes = nodes;
    sim.per_node = per_node;
    sim.running = sim.size = nodes * per_node;
    sim.body = body;
    size_t size = (size_t)sim.size;
    sim.players = allocate(size, sizeof *sim.players);
    sim.records = allocate(size, sizeof *sim.records);
    sim.of_node = allocate((size_t)nodes, sizeof *sim.of_node);
    sim.connected = allocate((size_t)nodes, (size_t)nodes);
    char *stacks =
        mmap(NULL, size * STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (stacks == MAP_FAILED)
        stop("no memory for the ranks' stacks");
    madvise(stacks, size * STACK_BYTES, MADV_NOHUGEPAGE);
    sim_require(lmngr_create(NULL, &sim.pool));
    STAILQ_INIT(&sim.ready);
    for (int rank = 0; rank < sim.size; rank++)
        add_player(rank, stacks + (size_t)rank * STACK_BYTES, arg);
    take_turns();
    sim_require(lmngr_destroy(sim.pool));
    munmap(stacks, size * STACK_BYTES);
    free(sim.players);
    free(sim.records);
    free(sim.of_node);
    free(sim.connected);
}
