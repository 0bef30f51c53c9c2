#include "simulator.h"

#include <lmngr/lmngr.h>
#include <malloc.h>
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
    bool ready, in_meeting, ended;
    STAILQ_ENTRY(player) next_ready;
};

/* A send or a receive. Nothing is buffered: the later of the two copies the bytes and finishes both. */
struct transfer {
    int from, to, tag;
    bool is_send, finished;
    void *data;
    size_t len, step;
    struct transfer *next;
};

static struct {
    int nodes, per_node, size, running, met;
    void (*body)(const struct sim_rank *self);
    lmngr_pool *pool;
    struct player *players, *current;
    STAILQ_HEAD(, player) ready;
    ucontext_t scheduler;
    struct transfer *unmatched[BUCKETS];
    const void **records;
    char *gathered;
    struct sim_counts *of_node, most;
    bool *connected; /* for each pair of nodes */
    size_t first_heap;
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

static lmngr_status test(void *arg, void *request)
{
    (void)arg;
    struct transfer *transfer = request;
    if (!transfer->finished)
        return LMNGR_PENDING;
    if (!transfer->is_send)
        counts_of(transfer->to)->steps = larger(counts_of(transfer->to)->steps, transfer->step);
    free(transfer);
    return LMNGR_OK;
}

static void deliver(struct transfer *send, struct transfer *receive)
{
    if (send->len != receive->len)
        stop("a send and its receive differ in length");
    memcpy(receive->data, send->data, send->len);
    receive->step = send->step;
    send->finished = receive->finished = true;
    wake(&sim.players[send->from]);
    wake(&sim.players[send->to]);
}

static lmngr_status start(struct transfer given, void **request)
{
    struct transfer *own = *request = allocate(1, sizeof *own);
    *own = given;
    struct transfer **place = &sim.unmatched[((size_t)own->from * 40503 + (size_t)own->to) % BUCKETS];
    while (*place && ((*place)->from != own->from || (*place)->to != own->to || (*place)->tag != own->tag ||
                      (*place)->is_send == own->is_send))
        place = &(*place)->next;
    struct transfer *other = *place;
    *place = other ? other->next : own;
    if (!other)
        return LMNGR_PENDING;
    deliver(own->is_send ? own : other, own->is_send ? other : own);
    return test(NULL, own);
}

static lmngr_status send_to(void *arg, int peer, int tag, const void *data, size_t len, unsigned flags, void **request)
{
    (void)flags;
    int rank = ((const struct sim_rank *)arg)->rank;
    struct sim_counts *counts = counts_of(rank);
    counts->messages++;
    counts->bytes += len;
    connect_nodes(rank, peer);
    connect_nodes(peer, rank);
    return start((struct transfer){rank, peer, tag, true, false, (void *)data, len, counts->steps + 1, NULL}, request);
}

static lmngr_status receive_from(void *arg, int peer, int tag, void *data, size_t len, void **request)
{
    int rank = ((const struct sim_rank *)arg)->rank;
    return start((struct transfer){peer, rank, tag, false, false, data, len, 0, NULL}, request);
}

static size_t heap_in_use(void)
{
    struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
}

static void take_counts(size_t nodes)
{
    struct sim_counts *most = &sim.most;
    *most = (struct sim_counts){.heap = (larger(heap_in_use(), sim.first_heap) - sim.first_heap) / (size_t)sim.size};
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
    return sim.most;
}

/* ---- A run ---- */

static void play(void)
{
    struct sim_rank *self = &sim.current->self;
    char node_id[16];
    snprintf(node_id, sizeof node_id, "%d", self->rank / sim.per_node);
    const lmcoll_bootstrap bootstrap = {.struct_size = sizeof bootstrap, .allgather_start = allgather};
    const lmcoll_p2p p2p = {
        .struct_size = sizeof p2p, .arg = self, .send = send_to, .recv = receive_from, .test = test};
    const lmcoll_team_params params = {.struct_size = sizeof params,
                                       .rank = self->rank,
                                       .size = self->size,
                                       .bootstrap = &bootstrap,
                                       .p2p = &p2p,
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
    player->self = (struct sim_rank){rank, sim.size, NULL, arg};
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
    setenv("LMNGR_TRANSPORTS", per_node > 1 ? "shm,p2p" : "p2p", 1);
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
    sim.first_heap = heap_in_use();
    take_turns();
    sim_require(lmngr_destroy(sim.pool));
    munmap(stacks, size * STACK_BYTES);
    free(sim.players);
    free(sim.records);
    free(sim.of_node);
    free(sim.connected);
}
