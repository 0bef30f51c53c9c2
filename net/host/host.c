/* A stream as packets. Both ends of a host's message must give the same length, so a packet is a head of fixed length
 * and then, if that is not all, a body. A host cannot take a message back, so it only ever gets our own buffers. */
#include "net/host/host.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <sys/queue.h>

enum {
    HEAD_BYTES = 192, /* a host sends so much in about the time of one byte */
    LONGEST_PACKET = (256 << 10) + HEAD_BYTES,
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
    struct transfer parts[2];
    _Alignas(8) char bytes[];
};

struct host_stream {
    struct net_stream base;
    LIST_ENTRY(host_stream) link, sending_link;
    int rank;
    bool is_claimed; /* a thread is calling the host for it, and owns the transfers */
    bool is_failed;
    struct packet *first, *last;
    struct transfer arriving;
    union {
        struct head head;
        char bytes[HEAD_BYTES];
    } in;
    char *body; /* while one is expected */
};

struct host {
    LIST_HEAD(, host_stream) streams, sending;
};

/* Packets whose sends were given up. The host may still read them, so they are never freed. */
static _Atomic(struct packet *) abandoned;

static struct head *head_of(struct packet *packet)
{
    return (struct head *)(void *)packet->bytes;
}

static size_t host_write(struct net_stream *base, const struct iovec *pieces, size_t count)
{
    struct host_stream *stream = (struct host_stream *)base;
    size_t total = net_total(pieces, count), done = 0;
    while (done < total && base->pending < MOST_PENDING) {
        size_t len = lmi_min(sizeof(struct head) + total - done, LONGEST_PACKET);
        struct packet *packet =
            len < HEAD_BYTES ? calloc(1, sizeof *packet + HEAD_BYTES) : malloc(sizeof *packet + len);
        if (!packet) {
            base->network->events->lost(base, LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a packet; free some"));
            break;
        }
        *packet = (struct packet){.parts[1].state = len > HEAD_BYTES ? UNSTARTED : FINISHED};
        *head_of(packet) = (struct head){base->network->host_token, (uint32_t)len};
        done += net_gather(packet->bytes + sizeof(struct head), len - sizeof(struct head), pieces, count, done);
        base->pending += len - sizeof(struct head);
        if (!stream->first)
            LIST_INSERT_HEAD(&((struct host *)base->network->state)->sending, stream, sending_link);
        *(stream->first ? &stream->last->next : &stream->first) = packet;
        stream->last = packet;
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

/* Every packet is started, in order, but only the first that is unfinished is tested again. */
static lmngr_status send_packets(struct host_stream *stream)
{
    struct net_network *network = stream->base.network;
    struct packet *packet = stream->first, *last = stream->last;
    lmngr_status status = LMNGR_OK;
    pthread_mutex_unlock(network->lock);
    for (bool is_oldest = true; packet && status >= 0; packet = packet == last ? NULL : packet->next) {
        if (!is_oldest && packet->parts[0].state != UNSTARTED)
            continue;
        if ((status = advance(stream, &packet->parts[0], true, packet->bytes, HEAD_BYTES)) >= 0)
            status =
                advance(stream, &packet->parts[1], true, packet->bytes + HEAD_BYTES, head_of(packet)->len - HEAD_BYTES);
        is_oldest &= is_sent(packet);
    }
    pthread_mutex_lock(network->lock);
    if (status < 0 || !is_sent(stream->first))
        return status;
    while ((packet = stream->first) && is_sent(packet)) {
        stream->first = packet->next;
        stream->base.pending -= head_of(packet)->len - sizeof(struct head);
        free(packet);
    }
    if (!stream->first)
        LIST_REMOVE(stream, sending_link);
    if (stream->base.owner)
        network->events->writable(&stream->base);
    return LMNGR_OK;
}

static lmngr_status receive_part(struct host_stream *stream, char *bytes, size_t len)
{
    pthread_mutex_unlock(stream->base.network->lock);
    lmngr_status status = advance(stream, &stream->arriving, false, bytes, len);
    pthread_mutex_lock(stream->base.network->lock);
    if (status == LMNGR_OK)
        stream->arriving.state = UNSTARTED;
    return status;
}

static void deliver(struct host_stream *stream, const char *bytes, size_t len)
{
    if (stream->base.owner && stream->in.head.token == stream->base.network->host_token)
        stream->base.network->events->received(&stream->base, bytes, len);
}

static lmngr_status receive_packet(struct host_stream *stream)
{
    const struct head *head = &stream->in.head;
    if (!stream->body) {
        NET_TRY(receive_part(stream, stream->in.bytes, HEAD_BYTES));
        if (head->len < sizeof *head || head->len > LONGEST_PACKET)
            return LMI_FAIL(LMNGR_ERR_SYSTEM,
                            "the host delivered a message that is not lmngr's; give it tags of its own");
        deliver(stream, stream->in.bytes + sizeof *head, lmi_min(head->len, HEAD_BYTES) - sizeof *head);
        if (head->len <= HEAD_BYTES)
            return LMNGR_OK;
        if (!(stream->body = malloc(head->len - HEAD_BYTES)))
            return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a packet; free some");
    }
    NET_TRY(receive_part(stream, stream->body, head->len - HEAD_BYTES));
    deliver(stream, stream->body, head->len - HEAD_BYTES);
    free(stream->body);
    stream->body = NULL;
    return LMNGR_OK;
}

static void poll_stream(struct host_stream *stream, bool receives)
{
    if (stream->is_claimed || stream->is_failed || !stream->base.owner)
        return;
    stream->is_claimed = true;
    lmngr_status status = stream->first ? send_packets(stream) : LMNGR_OK;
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
    for (struct host_stream *it; (it = next) && it->first;) {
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

static void free_stream(const lmcoll_p2p *host, struct host_stream *stream)
{
    for (struct packet *packet; (packet = stream->first);) {
        stream->first = packet->next;
        bool is_ours = end_transfer(host, &packet->parts[0], true);
        if (end_transfer(host, &packet->parts[1], true) && is_ours)
            free(packet);
        else
            abandon(packet);
    }
    if (end_transfer(host, &stream->arriving, false)) {
        free(stream->body);
        free(stream);
    } else {
        abandon((struct packet *)(void *)stream);
    }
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
    free(host);
}

const struct net_driver net_host = {.name = "p2p",
                                    .open = host_open,
                                    .close = host_close,
                                    .connect = host_connect,
                                    .disconnect = host_disconnect,
                                    .write = host_write,
                                    .poll = host_poll};
