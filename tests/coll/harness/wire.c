#include "wire.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/queue.h>
#include <unistd.h>

enum { QUEUE_BYTES = 256 * 1024, EAGER_BYTES = 8192, PIECE_BYTES = 32768, REPLY_SLOTS = 1024 };

struct queue {
    _Alignas(64) atomic_size_t written;
    _Alignas(64) atomic_size_t read;
    char bytes[QUEUE_BYTES];
};

struct fabric {
    int size;
    size_t len;
    /* Where a receiver answers an announcement, with the request that the pieces are for. */
    _Atomic(struct request *) replies[MOST_RANKS][REPLY_SLOTS];
    /* By receiver, a bit for each sender that has written since it last looked, so that a poll reads few queues. */
    struct {
        _Alignas(64) _Atomic uint64_t words[MOST_RANKS / 64];
    } doorbells[MOST_RANKS];
    struct queue queues[];
};

struct frame {
    enum { EAGER, ANNOUNCE, PIECE } kind;
    int tag, slot;
    size_t len;
    struct request *target;
};

/* A send, a receive, or a message that came before its receive. */
struct request {
    TAILQ_ENTRY(request) link;
    int peer, tag, slot;
    bool eager, announced, finished, cancelled;
    char *data;
    size_t len, done;
};

TAILQ_HEAD(requests, request);

struct wire {
    struct fabric *fabric;
    int rank;
    bool synchronous;
    pthread_mutex_t lock; /* guards all below */
    uint64_t delay_seed;
    struct requests sends, posted, matched, early[MOST_RANKS];
    bool slot_taken[REPLY_SLOTS];
};

_Thread_local bool inside_wire;

struct fabric *fabric_create(int size)
{
    REQUIRE(size >= 1 && size <= MOST_RANKS, "a job has 1 to %d ranks", MOST_RANKS);
    size_t len = sizeof(struct fabric) + (size_t)size * (size_t)size * sizeof(struct queue);
    struct fabric *fabric = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    REQUIRE(fabric != MAP_FAILED, "cannot map %zu bytes", len);
    fabric->size = size;
    fabric->len = len;
    return fabric;
}

void fabric_destroy(struct fabric *fabric)
{
    munmap(fabric, fabric->len);
}

struct wire *wire_open(struct fabric *fabric, int rank, bool synchronous, uint64_t delay_seed)
{
    struct wire *wire = allocate(1, sizeof *wire);
    *wire = (struct wire){.fabric = fabric, .rank = rank, .synchronous = synchronous, .delay_seed = delay_seed};
    pthread_mutex_init(&wire->lock, NULL);
    TAILQ_INIT(&wire->sends);
    TAILQ_INIT(&wire->posted);
    TAILQ_INIT(&wire->matched);
    for (int peer = 0; peer < fabric->size; peer++)
        TAILQ_INIT(&wire->early[peer]);
    return wire;
}

static void free_all(struct requests *list)
{
    for (struct request *request = TAILQ_FIRST(list), *next; request; request = next) {
        next = TAILQ_NEXT(request, link);
        free(request);
    }
}

void wire_close(struct wire *wire)
{
    REQUIRE(TAILQ_EMPTY(&wire->posted), "a receive was neither finished nor cancelled");
    for (const struct request *send = TAILQ_FIRST(&wire->sends); send; send = TAILQ_NEXT(send, link))
        REQUIRE(send->cancelled, "a send was neither finished nor cancelled");
    free_all(&wire->sends);
    free_all(&wire->matched);
    for (int peer = 0; peer < wire->fabric->size; peer++)
        free_all(&wire->early[peer]);
    pthread_mutex_destroy(&wire->lock);
    free(wire);
}

static void put(struct queue *queue, size_t at, const char *from, size_t len)
{
    size_t first = least(len, QUEUE_BYTES - at % QUEUE_BYTES);
    memcpy(queue->bytes + at % QUEUE_BYTES, from, first);
    memcpy(queue->bytes, from + first, len - first);
}

static void get(const struct queue *queue, size_t at, char *to, size_t len)
{
    size_t first = least(len, QUEUE_BYTES - at % QUEUE_BYTES);
    memcpy(to, queue->bytes + at % QUEUE_BYTES, first);
    memcpy(to + first, queue->bytes, len - first);
}

static size_t payload_len(const struct frame *frame)
{
    return frame->kind == ANNOUNCE ? 0 : frame->len;
}

static bool push(struct wire *wire, struct request *send, struct frame frame)
{
    struct queue *queue = &wire->fabric->queues[send->peer * wire->fabric->size + wire->rank];
    size_t at = atomic_load(&queue->written), len = payload_len(&frame);
    if (at + sizeof frame + len - atomic_load(&queue->read) > QUEUE_BYTES)
        return false;
    put(queue, at, (const char *)&frame, sizeof frame);
    put(queue, at + sizeof frame, send->data + send->done, len);
    atomic_store(&queue->written, at + sizeof frame + len);
    atomic_fetch_or(&wire->fabric->doorbells[send->peer].words[wire->rank / 64], UINT64_C(1) << wire->rank % 64);
    send->done += len;
    return true;
}

/* False if the send could not even be announced. */
static bool advance_send(struct wire *wire, struct request *send)
{
    if (!send->announced)
        send->announced =
            push(wire, send, (struct frame){send->eager ? EAGER : ANNOUNCE, send->tag, send->slot, send->len, NULL});
    struct request *target = send->eager ? NULL : atomic_load(&wire->fabric->replies[wire->rank][send->slot]);
    while (target && send->done < send->len &&
           push(wire, send, (struct frame){PIECE, 0, 0, least(send->len - send->done, PIECE_BYTES), target}))
        continue;
    send->finished = send->done == send->len;
    if (!send->finished)
        return send->announced;
    TAILQ_REMOVE(&wire->sends, send, link);
    if (!send->eager) {
        atomic_store(&wire->fabric->replies[wire->rank][send->slot], NULL);
        wire->slot_taken[send->slot] = false;
    }
    if (send->cancelled)
        free(send);
    return true;
}

static struct request *take_match(struct requests *list, const struct request *other)
{
    for (struct request *request = TAILQ_FIRST(list); request; request = TAILQ_NEXT(request, link)) {
        if (request->peer == other->peer && request->tag == other->tag) {
            TAILQ_REMOVE(list, request, link);
            return request;
        }
    }
    return NULL;
}

static void deliver(struct wire *wire, struct request *message, struct request *receive)
{
    REQUIRE(message->len == receive->len, "rank %d sent %zu bytes with tag %d to a receive of %zu", message->peer,
            message->len, message->tag, receive->len);
    receive->finished = message->eager;
    receive->announced = true;
    if (message->eager) {
        memcpy(receive->data, message + 1, message->len);
    } else {
        TAILQ_INSERT_TAIL(&wire->matched, receive, link);
        atomic_store(&wire->fabric->replies[message->peer][message->slot], receive);
    }
    free(message);
}

static void take_frame(struct wire *wire, int peer, const struct frame *frame, const struct queue *queue, size_t at)
{
    struct request *receive = frame->target;
    if (frame->kind == PIECE) {
        if (receive->cancelled)
            return;
        get(queue, at, receive->data + receive->done, frame->len);
        receive->done += frame->len;
        receive->finished = receive->done == receive->len;
        if (receive->finished)
            TAILQ_REMOVE(&wire->matched, receive, link);
        return;
    }
    struct request *message = allocate(1, sizeof *message + payload_len(frame));
    *message = (struct request){
        .peer = peer, .tag = frame->tag, .slot = frame->slot, .eager = frame->kind == EAGER, .len = frame->len};
    get(queue, at, (char *)(message + 1), payload_len(frame));
    receive = take_match(&wire->posted, message);
    if (receive)
        deliver(wire, message, receive);
    else
        TAILQ_INSERT_TAIL(&wire->early[peer], message, link);
}

static void read_queue(struct wire *wire, int peer)
{
    struct queue *queue = &wire->fabric->queues[wire->rank * wire->fabric->size + peer];
    for (size_t at = atomic_load(&queue->read), end = atomic_load(&queue->written); at < end;) {
        struct frame frame;
        get(queue, at, (char *)&frame, sizeof frame);
        take_frame(wire, peer, &frame, queue, at + sizeof frame);
        at += sizeof frame + payload_len(&frame);
        atomic_store(&queue->read, at);
    }
}

static void advance(struct wire *wire)
{
    bool blocked[MOST_RANKS] = {0};
    for (struct request *send = TAILQ_FIRST(&wire->sends), *next; send; send = next) {
        next = TAILQ_NEXT(send, link);
        int peer = send->peer;
        if (send->announced || !blocked[peer])
            blocked[peer] |= !advance_send(wire, send);
    }
    for (int first = 0; first < wire->fabric->size; first += 64) {
        _Atomic uint64_t *word = &wire->fabric->doorbells[wire->rank].words[first / 64];
        for (uint64_t rung = atomic_load(word) ? atomic_exchange(word, 0) : 0; rung; rung &= rung - 1)
            read_queue(wire, first + __builtin_ctzll(rung));
    }
}

static void enter(struct wire *wire)
{
    pthread_mutex_lock(&wire->lock);
    inside_wire = true;
}

static void leave(struct wire *wire)
{
    inside_wire = false;
    pthread_mutex_unlock(&wire->lock);
}

void wire_progress(void *wire)
{
    enter(wire);
    advance(wire);
    leave(wire);
}

static lmngr_status wire_test(void *arg, void *handle)
{
    struct wire *wire = arg;
    struct request *request = handle;
    enter(wire);
    advance(wire);
    bool finished = request->finished && !(wire->delay_seed && one_in(&wire->delay_seed, 3));
    if (finished && wire->delay_seed && one_in(&wire->delay_seed, 64))
        usleep((useconds_t)draw(&wire->delay_seed, 200));
    if (finished)
        free(request);
    leave(wire);
    return finished ? LMNGR_OK : LMNGR_PENDING;
}

/* Every other rank is a host that takes one send at a time. */
static bool queues_sends(const struct wire *wire)
{
    return wire->rank % 2 == 0;
}

/* Negative tags are the harness's own. */
static void require_alone(const struct requests *pending, const struct request *request, const char *what)
{
    for (const struct request *other = TAILQ_FIRST(pending); other; other = TAILQ_NEXT(other, link))
        REQUIRE(request->tag < 0 || other->cancelled || other->peer != request->peer || other->tag != request->tag,
                "two %s rank %d are pending, which breaks the rules of lmcoll_p2p", what, request->peer);
}

static struct request *new_request(struct wire *wire, int peer, int tag, const void *data, size_t len)
{
    REQUIRE(peer >= 0 && peer < wire->fabric->size && len >= 1 && len <= 1024 * MIB,
            "a message of %zu bytes with rank %d breaks the rules of lmcoll_p2p", len, peer);
    enter(wire);
    struct request *request = allocate(1, sizeof *request);
    *request = (struct request){.peer = peer, .tag = tag, .data = (char *)data, .len = len};
    return request;
}

static lmngr_status wire_send(void *arg, int peer, int tag, const void *data, size_t len, unsigned flags, void **handle)
{
    struct wire *wire = arg;
    struct request *send = *handle = new_request(wire, peer, tag, data, len);
    if (!queues_sends(wire))
        require_alone(&wire->sends, send, "sends to");
    send->eager = len <= EAGER_BYTES && !(flags & LMCOLL_SEND_SYNCHRONOUS) && !(wire->synchronous && tag >= 0);
    if (!send->eager) {
        const bool *slot = memchr(wire->slot_taken, false, sizeof wire->slot_taken);
        REQUIRE(slot, "more than %d long sends at once", REPLY_SLOTS);
        send->slot = (int)(slot - wire->slot_taken);
        wire->slot_taken[send->slot] = true;
    }
    TAILQ_INSERT_TAIL(&wire->sends, send, link);
    leave(wire);
    return wire_test(wire, send);
}

static lmngr_status wire_recv(void *arg, int peer, int tag, void *data, size_t len, void **handle)
{
    struct wire *wire = arg;
    struct request *receive = *handle = new_request(wire, peer, tag, data, len);
    require_alone(&wire->posted, receive, "receives from");
    require_alone(&wire->matched, receive, "receives from");
    struct request *message = take_match(&wire->early[peer], receive);
    if (message)
        deliver(wire, message, receive);
    else
        TAILQ_INSERT_TAIL(&wire->posted, receive, link);
    leave(wire);
    return wire_test(wire, receive);
}

static bool unlink_from(struct requests *list, struct request *request)
{
    struct request *found = TAILQ_FIRST(list);
    while (found && found != request)
        found = TAILQ_NEXT(found, link);
    if (found)
        TAILQ_REMOVE(list, request, link);
    return found != NULL;
}

/* As under MPI, a send cannot be taken back, and goes on reading its buffer. A matched receive stays until the wire
 * closes, because its pieces may still come. */
static void wire_cancel(void *arg, void *handle)
{
    struct wire *wire = arg;
    struct request *request = handle;
    enter(wire);
    request->cancelled = true;
    if (request->finished || unlink_from(&wire->posted, request))
        free(request);
    leave(wire);
}

lmcoll_p2p wire_p2p(struct wire *wire)
{
    size_t flags = queues_sends(wire) ? LMCOLL_P2P_QUEUES_SENDS : 0;
    return (lmcoll_p2p){sizeof(lmcoll_p2p), wire, wire_send, wire_recv, wire_test, wire_cancel, 0, flags};
}

static lmngr_status circle_test(void *arg, void *handle)
{
    (void)handle;
    struct circle *circle = arg;
    for (int i = 0; i < 2 * circle->size; i++) {
        if (circle->requests[i] && wire_test(circle->wire, circle->requests[i]) == LMNGR_PENDING) {
            if (++circle->polls > 200)
                usleep(200);
            else
                sched_yield();
            return LMNGR_PENDING;
        }
        circle->requests[i] = NULL;
    }
    return LMNGR_OK;
}

static lmngr_status circle_start(void *arg, const void *send, void *recv, size_t len, void **handle)
{
    struct circle *circle = *handle = arg;
    int tag = -1 - circle->channel;
    circle->polls = 0;
    for (int i = 0; i < circle->size; i++) {
        void **in = &circle->requests[i], **out = &circle->requests[circle->size + i];
        if (wire_recv(circle->wire, circle->ranks[i], tag, (char *)recv + (size_t)i * len, len, in) == LMNGR_OK)
            *in = NULL;
        if (wire_send(circle->wire, circle->ranks[i], tag, send, len, 0, out) == LMNGR_OK)
            *out = NULL;
    }
    return circle_test(circle, circle);
}

lmcoll_bootstrap circle_bootstrap(struct circle *circle)
{
    return (lmcoll_bootstrap){sizeof(lmcoll_bootstrap), circle, circle_start, circle_test};
}

void circle_allgather(struct circle *circle, const void *send, void *recv, size_t len)
{
    void *handle;
    for (lmngr_status status = circle_start(circle, send, recv, len, &handle); status != LMNGR_OK;)
        status = circle_test(circle, handle);
}
