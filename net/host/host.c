/* A stream as packets. Both ends of a host's message must give the same length, so a packet is a head of fixed length
 * and then, if that is not all, a body. A host cannot take a message back, so it only ever gets our own buffers. */
#include "net/host/host.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

enum {
    HEAD_BYTES = 192, /* a host sends so much in about the time of one byte */
    LONGEST_PACKET = (256 << 10) + HEAD_BYTES,
    /* Longer packets get whole blocks, which are kept for reuse: malloc() would give their pages back each time. */
    LONGEST_ALLOCATED = 16 << 10,
    MOST_IDLE_BLOCKS = 16,
    MOST_PENDING = 1 << 20
};

struct head {
    uint32_t token; /* tells this job's packets from those that an earlier one left unreceived */
    uint32_t len;   /* of the packet, from here on */
};

/* One message of the host's. */
struct transfer {
    enum { UNSTARTED, STARTED, FINISHED } state;
    void *request;
};

struct packet {
    struct packet *next;
    struct transfer parts[2]; /* the head and the body */
    _Alignas(8) char bytes[];
};

struct packets {
    struct packet *first, *last;
};

struct host_stream {
    struct net_stream base;
    LIST_ENTRY(host_stream) link, sending_link;
    int rank;
    bool is_claimed; /* a thread is calling the host for it, and owns the transfers */
    bool is_failed;
    struct packets out, in; /* the latter has at most one, whose head has come */
    struct transfer next_head;
    _Alignas(8) char head[HEAD_BYTES];
};

struct host {
    LIST_HEAD(, host_stream) streams, sending;
    struct packet *idle_blocks;
    unsigned idle_count;
};

/* What the host may still touch, after a cancel or for lack of one. It is never freed. */
static _Atomic(struct packet *) abandoned;

static struct head *head_of(struct packet *packet)
{
    return (struct head *)(void *)packet->bytes;
}

/* Adds a packet of that length, with nothing in it yet. */
static struct packet *append(struct host *host, struct packets *packets, size_t len)
{
    struct packet *packet = len > LONGEST_ALLOCATED ? host->idle_blocks : NULL;
    if (packet) {
        host->idle_blocks = packet->next;
        host->idle_count--;
    } else if (!(packet =
                     malloc(sizeof *packet + (len > LONGEST_ALLOCATED ? LONGEST_PACKET : lmi_max(len, HEAD_BYTES))))) {
        lmi_set_error("no memory for a packet; free some");
        return NULL;
    }
    *packet = (struct packet){.parts[1].state = len > HEAD_BYTES ? UNSTARTED : FINISHED};
    *(packets->first ? &packets->last->next : &packets->first) = packet;
    return packets->last = packet;
}

static void drop_first(struct host *host, struct packets *packets)
{
    struct packet *packet = packets->first;
    packets->first = packet->next;
    if (head_of(packet)->len <= LONGEST_ALLOCATED || host->idle_count == MOST_IDLE_BLOCKS) {
        free(packet);
        return;
    }
    packet->next = host->idle_blocks;
    host->idle_blocks = packet;
    host->idle_count++;
}

static size_t host_write(struct net_stream *base, const struct iovec *pieces, size_t count)
{
    struct host_stream *stream = (struct host_stream *)base;
    struct host *host = base->network->state;
    size_t total = net_total(pieces, count), done = 0;
    while (done < total && base->pending < MOST_PENDING) {
        size_t len = lmi_min(sizeof(struct head) + total - done, LONGEST_PACKET);
        struct packet *packet = append(host, &stream->out, len);
        if (!packet) {
            base->network->events->lost(base, LMNGR_ERR_NOMEM);
            break;
        }
        if (packet == stream->out.first)
            LIST_INSERT_HEAD(&host->sending, stream, sending_link);
        memset(packet->bytes, 0, HEAD_BYTES);
        *head_of(packet) = (struct head){base->network->host_token, (uint32_t)len};
        done += net_gather(packet->bytes + sizeof(struct head), len - sizeof(struct head), pieces, count, done);
        base->pending += len - sizeof(struct head);
    }
    return done;
}

/* Without the lock. LMNGR_OK means that it has finished. */
static lmngr_status advance(const struct host_stream *stream, struct transfer *transfer, bool sends, char *bytes,
                            size_t len)
{
    const lmcoll_p2p *host = stream->base.network->host;
    int tag = stream->base.network->host_tag;
    lmngr_status status = transfer->state == FINISHED ? LMNGR_OK : LMNGR_PENDING;
    if (transfer->state == UNSTARTED)
        status = sends ? host->send(host->arg, stream->rank, tag, bytes, len, 0, &transfer->request)
                       : host->recv(host->arg, stream->rank, tag, bytes, len, &transfer->request);
    if (status == LMNGR_PENDING)
        status = host->test(host->arg, transfer->request);
    transfer->state = status == LMNGR_PENDING ? STARTED : FINISHED;
    if (status >= 0)
        return status;
    return LMI_FAIL(status == LMNGR_ERR_PEER || status == LMNGR_ERR_NOT_FOUND ? LMNGR_ERR_SYSTEM : status,
                    "the host's %s rank %d gave %s; see the host's own messages", sends ? "send to" : "receive from",
                    stream->rank, lmngr_status_name(status));
}

static bool is_sent(const struct packet *packet)
{
    return packet->parts[0].state == FINISHED && packet->parts[1].state == FINISHED;
}

/* A host that queues sends is given every packet at once, but only the first that is unfinished is tested again. */
static lmngr_status send_packets(struct host_stream *stream)
{
    struct net_network *network = stream->base.network;
    struct packet *packet = stream->out.first, *last = stream->out.last;
    lmngr_status status = LMNGR_OK;
    bool queues = network->host->flags & LMCOLL_P2P_QUEUES_SENDS, is_oldest = true;
    pthread_mutex_unlock(network->lock);
    for (; packet && status >= 0 && (is_oldest || queues); packet = packet == last ? NULL : packet->next) {
        if (!is_oldest && packet->parts[0].state != UNSTARTED)
            continue;
        status = advance(stream, &packet->parts[0], true, packet->bytes, HEAD_BYTES);
        if (status == LMNGR_OK || (status == LMNGR_PENDING && queues))
            status =
                advance(stream, &packet->parts[1], true, packet->bytes + HEAD_BYTES, head_of(packet)->len - HEAD_BYTES);
        is_oldest &= is_sent(packet);
    }
    pthread_mutex_lock(network->lock);
    if (status < 0 || !is_sent(stream->out.first))
        return status;
    while ((packet = stream->out.first) && is_sent(packet)) {
        stream->base.pending -= head_of(packet)->len - sizeof(struct head);
        drop_first(network->state, &stream->out);
    }
    if (!stream->out.first)
        LIST_REMOVE(stream, sending_link);
    if (stream->base.owner)
        network->events->writable(&stream->base);
    return LMNGR_OK;
}

static lmngr_status receive_part(struct host_stream *stream, struct transfer *transfer, char *bytes, size_t len)
{
    pthread_mutex_unlock(stream->base.network->lock);
    lmngr_status status = advance(stream, transfer, false, bytes, len);
    pthread_mutex_lock(stream->base.network->lock);
    return status;
}

static void deliver(struct host_stream *stream, const char *bytes)
{
    const struct head *head = (const void *)bytes;
    if (stream->base.owner && head->token == stream->base.network->host_token)
        stream->base.network->events->received(&stream->base, bytes + sizeof *head, head->len - sizeof *head);
}

/* Delivers a packet that has no body, and makes room for one that has. */
static lmngr_status receive_head(struct host_stream *stream)
{
    NET_TRY(receive_part(stream, &stream->next_head, stream->head, HEAD_BYTES));
    stream->next_head.state = UNSTARTED;
    size_t len = ((const struct head *)(const void *)stream->head)->len;
    if (len < sizeof(struct head) || len > LONGEST_PACKET)
        return LMI_FAIL(LMNGR_ERR_SYSTEM, "the host delivered a message that is not lmngr's; give it tags of its own");
    if (len <= HEAD_BYTES) {
        deliver(stream, stream->head);
        return LMNGR_OK;
    }
    struct packet *packet = append(stream->base.network->state, &stream->in, len);
    if (!packet)
        return LMNGR_ERR_NOMEM;
    memcpy(packet->bytes, stream->head, HEAD_BYTES);
    return LMNGR_OK;
}

/* One receive at a time, since a host may give a message to whichever of them it is asked to test. */
static lmngr_status receive_packet(struct host_stream *stream)
{
    if (!stream->in.first)
        NET_TRY(receive_head(stream));
    struct packet *packet = stream->in.first;
    if (!packet)
        return LMNGR_OK;
    NET_TRY(receive_part(stream, &packet->parts[1], packet->bytes + HEAD_BYTES, head_of(packet)->len - HEAD_BYTES));
    deliver(stream, packet->bytes);
    drop_first(stream->base.network->state, &stream->in);
    return LMNGR_OK;
}

static void poll_stream(struct host_stream *stream, bool receives)
{
    if (stream->is_claimed || stream->is_failed || !stream->base.owner)
        return;
    stream->is_claimed = true;
    lmngr_status status = stream->out.first ? send_packets(stream) : LMNGR_OK;
    if (status >= 0 && receives)
        status = receive_packet(stream);
    stream->is_claimed = false;
    stream->is_failed = status < 0;
    if (status < 0 && stream->base.owner)
        stream->base.network->events->lost(&stream->base, status);
}

/* A receive is posted only for a peer that is asked after. The list may change while the lock is dropped, so a pass
 * over it may end early. */
static void host_poll(struct net_network *network, struct net_stream *stream)
{
    if (stream) {
        poll_stream((struct host_stream *)stream, true);
        return;
    }
    struct host_stream *next = LIST_FIRST(&((struct host *)network->state)->sending);
    for (struct host_stream *it; (it = next) && it->out.first;) {
        next = LIST_NEXT(it, sending_link);
        poll_stream(it, false);
    }
}

static lmngr_status host_connect(struct net_network *network, unsigned rail, const struct net_address *to, unsigned nth,
                                 struct net_stream **connected)
{
    (void)nth;
    struct host_stream *stream = malloc(sizeof *stream);
    if (!stream)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a connection; free some");
    *stream = (struct host_stream){.base = {.network = network, .rail = rail}, .rank = (int)to->id};
    LIST_INSERT_HEAD(&((struct host *)network->state)->streams, stream, link);
    *connected = &stream->base;
    return LMNGR_OK;
}

/* Its transfers end with the network, since this may be the thread, or another may be in the host for it. */
static void host_disconnect(struct net_stream *stream)
{
    stream->owner = NULL;
}

/* False if the host may still touch the bytes. */
static bool end_transfer(const lmcoll_p2p *host, const struct transfer *transfer, bool sends)
{
    if (transfer->state != STARTED || host->test(host->arg, transfer->request) != LMNGR_PENDING)
        return true;
    if (host->cancel)
        host->cancel(host->arg, transfer->request);
    return host->cancel && !sends;
}

static void abandon(struct packet *packet)
{
    packet->next = atomic_exchange(&abandoned, packet);
}

static void free_packets(const lmcoll_p2p *host, struct packet *first, bool are_sends)
{
    for (struct packet *packet = first, *next; packet; packet = next) {
        next = packet->next;
        bool is_ours = end_transfer(host, &packet->parts[0], are_sends);
        if (end_transfer(host, &packet->parts[1], are_sends) && is_ours)
            free(packet);
        else
            abandon(packet);
    }
}

static void free_stream(const lmcoll_p2p *host, struct host_stream *stream)
{
    free_packets(host, stream->out.first, true);
    free_packets(host, stream->in.first, false);
    if (end_transfer(host, &stream->next_head, false))
        free(stream);
    else
        abandon((struct packet *)(void *)stream);
}

static lmngr_status host_open(struct net_network *network, struct net_address *address)
{
    (void)address;
    network->rails = 1;
    network->state = calloc(1, sizeof(struct host));
    return network->state ? LMNGR_OK : LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for the p2p transport; free some");
}

static void host_close(struct net_network *network)
{
    struct host *host = network->state;
    for (struct host_stream *stream = host ? LIST_FIRST(&host->streams) : NULL, *next; stream; stream = next) {
        next = LIST_NEXT(stream, link);
        free_stream(network->host, stream);
    }
    free_packets(network->host, host ? host->idle_blocks : NULL, false);
    free(host);
}

const struct net_driver net_host = {.name = "p2p",
                                    .open = host_open,
                                    .close = host_close,
                                    .connect = host_connect,
                                    .disconnect = host_disconnect,
                                    .write = host_write,
                                    .poll = host_poll};
