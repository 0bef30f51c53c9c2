/* Streams as numbered packets between libfabric's connectionless endpoints. libfabric cannot take back a transfer that
 * has begun, so every byte passes through the driver's own blocks, to which no peer has any right. */
#include "net/ofi/ofi.h"

#include "net/ofi/provider.h"
#include <lmngr/fabric.h>
#include <rdma/fi_cm.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

enum {
    SHORT_PACKET = 1024,
    /* rxm would let anyone read a longer one, under a key that it counts up. */
    LONGEST_LAYERED_PACKET = 16 << 10,
    RECEIVES = 8,
    MOST_SENDS = 512,
    SENDS_PER_STREAM = 32,
    LONG_SENDS_PER_STREAM = 4,
    MOST_EARLY = 1024,
    BUCKETS = 1024,
    COMPLETIONS_AT_ONCE = 8
};

enum pool { SHORT_SENDS, LONG_SENDS, RECEIVING, POOLS };

struct header {
    uint64_t stream; /* the receiver's name for it; the two ends' differ in the lowest bit, which the callee's has */
    uint64_t number;
};

/* Follows the header of a stream's first packet. */
struct opening {
    uint64_t ticket; /* keeps strangers out of the address vector */
    char name[sizeof((struct net_fabric_address){0}).name];
};

struct operation {
    struct fi_context2 context; /* first, since a completion points to it */
    struct operation *next;
    struct ofi_stream *stream; /* NULL in a receive */
    lmngr_block *block;
    size_t len;
    bool is_posted;
};

/* A packet that came before its turn. */
struct early {
    struct early *next;
    uint64_t number;
    size_t len;
    char bytes[];
};

struct ofi_stream {
    struct net_stream base;
    LIST_ENTRY(ofi_stream) link, blocked_link;
    uint64_t name, ticket, sent, received;
    fi_addr_t handle;
    unsigned sends, early_count;
    bool is_blocked;
    struct early *early; /* by number */
};

struct ofi {
    struct ofi_provider provider;
    lmngr_nc *nc; /* NULL if the blocks are not registered */
    lmngr_pool *pools[POOLS];
    size_t packet_len;
    uint64_t ticket, active_ns;
    bool was_active;
    struct operation receives[RECEIVES], sends[MOST_SENDS], *idle_sends;
    LIST_HEAD(, ofi_stream) buckets[BUCKETS], blocked;
};

static uint64_t ticket_for(const struct net_address *address)
{
    return net_proof(&address->secret, &address->id, 1);
}

static void *descriptor_of(const struct ofi *ofi, const lmngr_block *block)
{
    return ofi->nc ? fi_mr_desc(lmngr_block_handle(block, ofi->nc)) : NULL;
}

/* ---- Streams ---- */

static lmngr_status add_stream(struct net_network *network, uint64_t name, const char *address,
                               struct ofi_stream **added)
{
    struct ofi *ofi = network->state;
    struct ofi_stream *stream = malloc(sizeof *stream);
    if (!stream)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a connection; free some");
    *stream = (struct ofi_stream){.base.network = network, .name = name};
    if (fi_av_insert(ofi->provider.av, address, 1, &stream->handle, 0, NULL) != 1) {
        free(stream);
        return LMI_FAIL(LMNGR_ERR_UNSUPPORTED, "libfabric refuses the peer's address");
    }
    LIST_INSERT_HEAD(&ofi->buckets[name % BUCKETS], stream, link);
    *added = stream;
    return LMNGR_OK;
}

static lmngr_status ofi_connect(struct net_network *network, unsigned rail, const struct net_address *to, unsigned nth,
                                struct net_stream **connected)
{
    (void)rail;
    const struct fi_info *info = ((struct ofi *)network->state)->provider.info;
    if (nth > 0)
        return LMNGR_ERR_NOT_FOUND;
    if (strncmp(to->fabric.provider, info->fabric_attr->prov_name, sizeof to->fabric.provider - 1) != 0 ||
        to->fabric.format != info->addr_format)
        return LMI_FAIL(LMNGR_ERR_UNSUPPORTED,
                        "this side has the provider %s, but %s has %s or another kind of address; set "
                        "LMNGR_OFI_PROVIDER and LMNGR_OFI_INTERFACE to a network that all have",
                        info->fabric_attr->prov_name, to->name, *to->fabric.provider ? to->fabric.provider : "none");
    uint64_t name;
    struct ofi_stream *stream;
    NET_TRY(net_random(&name, sizeof name));
    NET_TRY(add_stream(network, name & ~UINT64_C(1), to->fabric.name, &stream));
    stream->ticket = ticket_for(to);
    *connected = &stream->base;
    return LMNGR_OK;
}

static void set_blocked(struct ofi_stream *stream, bool is_blocked)
{
    if (is_blocked && !stream->is_blocked)
        LIST_INSERT_HEAD(&((struct ofi *)stream->base.network->state)->blocked, stream, blocked_link);
    if (!is_blocked && stream->is_blocked)
        LIST_REMOVE(stream, blocked_link);
    stream->is_blocked = is_blocked;
}

static void ofi_disconnect(struct net_stream *base)
{
    struct ofi_stream *stream = (struct ofi_stream *)base;
    LIST_REMOVE(stream, link);
    set_blocked(stream, false);
    for (struct early *early; (early = stream->early); free(early))
        stream->early = early->next;
    base->owner = NULL;
    if (stream->sends == 0)
        free(stream);
}

static void lose(struct ofi_stream *stream, const char *call, long code)
{
    struct net_network *network = stream->base.network;
    net_ofi_provider_error(&((struct ofi *)network->state)->provider, call, code);
    if (stream->base.owner)
        network->events->lost(&stream->base, LMNGR_ERR_PEER);
}

/* ---- Sending ---- */

static void finish_send(struct ofi *ofi, struct operation *send)
{
    struct ofi_stream *stream = send->stream;
    lmngr_free(send->block);
    send->is_posted = false;
    send->next = ofi->idle_sends;
    ofi->idle_sends = send;
    stream->base.pending -= send->len;
    if (--stream->sends == 0 && !stream->base.owner)
        free(stream);
}

/* Stopped peers can hold all the long blocks, and then short ones serve. */
static lmngr_block *take_block(const struct ofi *ofi, const struct ofi_stream *stream, size_t len)
{
    lmngr_block *block = NULL;
    if (!ofi->idle_sends || stream->sends == SENDS_PER_STREAM ||
        stream->base.pending >= (size_t)LONG_SENDS_PER_STREAM * OFI_LONG_PACKET / 2)
        return NULL;
    if (len + sizeof(struct header) <= SHORT_PACKET || lmngr_alloc(ofi->pools[LONG_SENDS], &block) != LMNGR_OK)
        lmngr_alloc(ofi->pools[SHORT_SENDS], &block);
    return block;
}

static size_t write_header(const struct ofi_stream *stream, char *packet)
{
    memcpy(packet, &(struct header){stream->name ^ 1, stream->sent}, sizeof(struct header));
    if (stream->sent > 0 || stream->name & 1)
        return sizeof(struct header);
    struct opening opening = {stream->ticket, {0}};
    fi_getname(&((struct ofi *)stream->base.network->state)->provider.ep->fid, opening.name,
               &(size_t){sizeof opening.name});
    memcpy(packet + sizeof(struct header), &opening, sizeof opening);
    return sizeof(struct header) + sizeof opening;
}

static size_t ofi_write(struct net_stream *base, const struct iovec *pieces, size_t count)
{
    struct ofi_stream *stream = (struct ofi_stream *)base;
    struct ofi *ofi = base->network->state;
    size_t total = net_total(pieces, count), done = 0;
    for (lmngr_block *block; done < total && (block = take_block(ofi, stream, total - done));) {
        struct operation *send = ofi->idle_sends;
        char *packet = lmngr_block_addr(block);
        size_t front = write_header(stream, packet);
        size_t len = net_gather(packet + front, lmngr_block_size(block) - front, pieces, count, done);
        ssize_t code = fi_send(ofi->provider.ep, packet, front + len, descriptor_of(ofi, block), stream->handle, send);
        if (code != 0) {
            lmngr_free(block);
            if (code != -FI_EAGAIN)
                lose(stream, "fi_send", code);
            break;
        }
        ofi->idle_sends = send->next;
        send->stream = stream;
        send->block = block;
        send->len = len;
        send->is_posted = true;
        stream->sent++;
        stream->sends++;
        base->pending += len;
        done += len;
    }
    ofi->was_active |= done > 0;
    set_blocked(stream, done < total);
    return done;
}

/* ---- Receiving ---- */

static void keep_early(struct ofi_stream *stream, uint64_t number, const char *bytes, size_t len)
{
    struct early *early = stream->early_count < MOST_EARLY ? malloc(sizeof *early + len) : NULL,
                 **place = &stream->early;
    if (!early) {
        lose(stream, "keeping a packet that came early", -FI_ENOMEM);
        return;
    }
    while (*place && (*place)->number < number)
        place = &(*place)->next;
    *early = (struct early){*place, number, len};
    memcpy(early->bytes, bytes, len);
    *place = early;
    stream->early_count++;
}

static void take_bytes(struct ofi_stream *stream, uint64_t number, const char *bytes, size_t len)
{
    const struct net_events *events = stream->base.network->events;
    if (number != stream->received) {
        if (number > stream->received)
            keep_early(stream, number, bytes, len);
        return;
    }
    events->received(&stream->base, bytes, len);
    for (struct early *early; (early = stream->early) && early->number <= stream->received + 1; free(early)) {
        stream->early = early->next;
        stream->early_count--;
        stream->received = early->number;
        events->received(&stream->base, early->bytes, early->len);
    }
    stream->received++;
}

static void take_packet(struct net_network *network, const char *packet, size_t len)
{
    struct ofi *ofi = network->state;
    const struct header *header = (const void *)packet;
    const struct opening *opening = (const void *)(header + 1);
    size_t front = sizeof *header;
    if (len < front)
        return;
    struct ofi_stream *stream = LIST_FIRST(&ofi->buckets[header->stream % BUCKETS]);
    while (stream && stream->name != header->stream)
        stream = LIST_NEXT(stream, link);
    if (!stream && header->number == 0 && header->stream & 1 && len >= (front += sizeof *opening) &&
        opening->ticket == ofi->ticket && add_stream(network, header->stream, opening->name, &stream) == LMNGR_OK &&
        !network->events->accepted(&stream->base)) {
        ofi_disconnect(&stream->base);
        return;
    }
    if (stream)
        take_bytes(stream, header->number, packet + front, len - front);
}

static void post_receives(struct ofi *ofi)
{
    for (struct operation *receive = ofi->receives; receive < ofi->receives + RECEIVES; receive++)
        if (!receive->is_posted)
            receive->is_posted = fi_recv(ofi->provider.ep, lmngr_block_addr(receive->block), ofi->packet_len,
                                         descriptor_of(ofi, receive->block), FI_ADDR_UNSPEC, receive) == 0;
}

/* ---- Completions ---- */

static void complete(struct net_network *network, struct operation *operation, size_t len, int error)
{
    struct ofi *ofi = network->state;
    ofi->was_active = true;
    if (!operation || !operation->is_posted)
        return;
    if (!operation->stream) {
        operation->is_posted = false;
        take_packet(network, lmngr_block_addr(operation->block), error ? 0 : lmi_min(len, ofi->packet_len));
        return;
    }
    if (error)
        lose(operation->stream, "a send", -error);
    finish_send(ofi, operation);
}

static void reap(struct net_network *network)
{
    struct fid_cq *cq = ((struct ofi *)network->state)->provider.cq;
    struct fi_cq_msg_entry entries[COMPLETIONS_AT_ONCE];
    struct fi_cq_err_entry failure = {0};
    ssize_t count = fi_cq_read(cq, entries, COMPLETIONS_AT_ONCE);
    for (ssize_t i = 0; i < count; i++)
        complete(network, entries[i].op_context, entries[i].len, 0);
    if (count == -FI_EAVAIL && fi_cq_readerr(cq, &failure, 0) == 1)
        complete(network, failure.op_context, 0, failure.err ? failure.err : FI_EOTHER);
}

static void ofi_poll(struct net_network *network, struct net_stream *unused)
{
    (void)unused;
    struct ofi *ofi = network->state;
    reap(network);
    post_receives(ofi);
    for (struct ofi_stream *stream; (stream = LIST_FIRST(&ofi->blocked));) {
        set_blocked(stream, false);
        network->events->writable(&stream->base);
    }
}

/* Not every provider has a descriptor to wait on, so it is polled, ever more rarely while nothing happens. */
static uint64_t ofi_arm(struct net_network *network)
{
    struct ofi *ofi = network->state;
    uint64_t now_ns = lmi_now_ns();
    ofi->active_ns = ofi->was_active ? now_ns : ofi->active_ns;
    ofi->was_active = false;
    return lmi_min((now_ns - ofi->active_ns) / 4, LIST_EMPTY(&ofi->blocked) ? 30 * NET_MS : 2 * NET_MS);
}

/* ---- The network ---- */

static lmngr_status open_pool(struct ofi *ofi, enum pool pool, size_t block_size, size_t first, size_t most)
{
    const lmngr_params params = {.struct_size = sizeof params,
                                 .block_size = block_size,
                                 .list_size = first,
                                 .max_list_size = most,
                                 .alignment = 64,
                                 .access = LMNGR_ACCESS_READ | LMNGR_ACCESS_WRITE,
                                 .huge_pages = LMNGR_HUGE_OFF,
                                 .flags = LMNGR_POOL_PRIVATE};
    NET_TRY(lmngr_create(&params, &ofi->pools[pool]));
    if (ofi->nc)
        NET_TRY(lmngr_append_nc(ofi->pools[pool], ofi->nc));
    return lmngr_init(ofi->pools[pool]);
}

/* rxm adds the right to read to whatever is registered with it, so nothing is unless it must be. */
static lmngr_status open_blocks(struct ofi *ofi)
{
    const struct fi_info *info = ofi->provider.info;
    const lmngr_fabric_params params = {.struct_size = sizeof params, .ep = ofi->provider.ep};
    bool is_open_to_all =
        strstr(info->fabric_attr->prov_name, "ofi_rxm") && !(info->domain_attr->mr_mode & FI_MR_LOCAL);
    ofi->packet_len = is_open_to_all ? LONGEST_LAYERED_PACKET : OFI_LONG_PACKET;
    if (!is_open_to_all)
        NET_TRY(lmngr_nc_from_domain(ofi->provider.domain, info, &params, &ofi->nc));
    NET_TRY(open_pool(ofi, SHORT_SENDS, SHORT_PACKET, 64, MOST_SENDS));
    NET_TRY(open_pool(ofi, LONG_SENDS, ofi->packet_len, LONG_SENDS_PER_STREAM, (16 << 20) / ofi->packet_len));
    NET_TRY(open_pool(ofi, RECEIVING, ofi->packet_len, RECEIVES, RECEIVES));
    for (size_t i = 0; i < RECEIVES; i++)
        NET_TRY(lmngr_alloc(ofi->pools[RECEIVING], &ofi->receives[i].block));
    for (struct operation *send = ofi->sends; send < ofi->sends + MOST_SENDS; send++) {
        send->next = ofi->idle_sends;
        ofi->idle_sends = send;
    }
    return LMNGR_OK;
}

static lmngr_status ofi_open(struct net_network *network, struct net_address *address)
{
    struct ofi *ofi = network->state = calloc(1, sizeof *ofi);
    if (!ofi)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for libfabric's driver; free some");
    NET_TRY(net_ofi_provider_open(&ofi->provider, network->local_rank, 2 * (size_t)MOST_SENDS));
    NET_TRY(open_blocks(ofi));
    struct net_fabric_address *own = &address->fabric;
    int code = fi_getname(&ofi->provider.ep->fid, own->name, &(size_t){sizeof own->name});
    if (code != 0)
        return net_ofi_provider_error(&ofi->provider, "fi_getname", code);
    snprintf(own->provider, sizeof own->provider, "%s", ofi->provider.info->fabric_attr->prov_name);
    own->format = ofi->provider.info->addr_format;
    ofi->ticket = ticket_for(address);
    network->rails = 1;
    post_receives(ofi);
    return LMNGR_OK;
}

static void free_blocks(struct ofi *ofi, struct operation *operations, size_t count)
{
    for (struct operation *it = operations; it < operations + count; it++) {
        if (it->stream && it->is_posted)
            finish_send(ofi, it);
        else if (!it->stream && it->block)
            lmngr_free(it->block);
        it->block = NULL;
    }
}

/* A provider with FI_MR_ENDPOINT, as Slingshot's, refuses to close an endpoint that has regions. */
static void unbind_regions(struct net_network *network)
{
    struct ofi *ofi = network->state;
    ofi->ticket++; /* nobody is let in any more */
    for (struct operation *receive = ofi->receives; receive < ofi->receives + RECEIVES; receive++) {
        if (receive->is_posted)
            fi_cancel(&ofi->provider.ep->fid, receive);
        for (uint64_t deadline_ns = lmi_now_ns() + 100 * NET_MS; receive->is_posted && lmi_now_ns() < deadline_ns;)
            reap(network);
    }
    /* A pool keeps its regions for as long as a block is lent. The memory itself stays. */
    free_blocks(ofi, ofi->sends, MOST_SENDS);
    free_blocks(ofi, ofi->receives, RECEIVES);
    for (enum pool pool = 0; pool < POOLS; pool++)
        if (ofi->pools[pool])
            lmngr_remove_nc(ofi->pools[pool], ofi->nc);
}

static void ofi_close(struct net_network *network)
{
    struct ofi *ofi = network->state;
    if (!ofi)
        return;
    if (ofi->nc && ofi->provider.info->domain_attr->mr_mode & FI_MR_ENDPOINT)
        unbind_regions(network);
    /* An endpoint that stays may still receive, so its memory must stay too. */
    if (!net_ofi_provider_stop(&ofi->provider))
        return;
    free_blocks(ofi, ofi->sends, MOST_SENDS);
    free_blocks(ofi, ofi->receives, RECEIVES);
    for (enum pool pool = 0; pool < POOLS; pool++)
        if (ofi->pools[pool])
            lmngr_destroy(ofi->pools[pool]);
    if (ofi->nc)
        lmngr_nc_destroy(ofi->nc);
    net_ofi_provider_close(&ofi->provider);
    free(ofi);
}

static void ofi_describe(struct net_network *network, FILE *out)
{
    net_ofi_provider_describe(&((struct ofi *)network->state)->provider, out);
}

const struct net_driver net_ofi = {.name = "ofi",
                                   .patience_ns = NET_SECOND,
                                   .open = ofi_open,
                                   .close = ofi_close,
                                   .describe = ofi_describe,
                                   .connect = ofi_connect,
                                   .disconnect = ofi_disconnect,
                                   .write = ofi_write,
                                   .poll = ofi_poll,
                                   .arm = ofi_arm};
