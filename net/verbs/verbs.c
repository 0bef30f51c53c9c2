/* A stream is a reliable queue pair. Its bytes travel in sends, into buffers that all streams of a rail share. */
#include "net/verbs/verbs.h"

#include "net/verbs/rails.h"
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

enum {
    /* A queue pair gives up after about 4 s without an answer. Longer outages are outlasted by connecting again. */
    TIMEOUT_EXPONENT = 17,
    RETRIES = 6,        /* Soft-RoCE takes 7 to mean for ever */
    RETRY_FOR_EVER = 7, /* while the peer has no receive buffer */
    HOP_LIMIT = 255,
    MOST_SENDS = VERBS_QUEUE_DEPTH / 4,
    /* RoCE may lose the responses to a longer run of reads. */
    PACKETS_IN_ACCESSES = 256,
    LEAST_IN_ACCESSES = 4 << 20,
    BATCH = 16
};

/* Receive buffers that a closed queue pair has taken come back as completions, unless it is destroyed first. */
#define LINGERING (100 * NET_MS)

/* A queue pair, and the way to its port. */
struct card {
    uint8_t gid[16];
    uint32_t qp_number, first_packet;
    uint16_t lid;
    uint8_t mtu;   /* enum ibv_mtu */
    uint8_t reads; /* RDMA reads that it answers at once */
    uint8_t link_layer;
};

_Static_assert(sizeof(struct card) <= NET_CARD_BYTES, "a card fits its frame");

/* A work request under way. Those of a stream finish in order. */
struct request {
    lmngr_block *block; /* NULL if it is inline, or a remote access */
    void *token;        /* of a remote access */
    size_t len;
};

struct verbs_stream {
    struct net_stream base;
    LIST_ENTRY(verbs_stream) in_bucket, in_list;
    struct verbs_streams *list; /* the one of the driver's that it is in, or NULL */
    struct verbs_rail *rail;
    struct ibv_qp *qp; /* NULL if it would not stop */
    uint32_t qp_number;
    uint64_t serial; /* tells its completions from those of an earlier queue pair with that number */
    struct card far;
    bool is_linking, is_stopped;
    enum ibv_wc_status failure;
    uint64_t closed_ns;
    /* finished + flushed <= posted <= finished + VERBS_QUEUE_DEPTH */
    unsigned posted, finished, flushed, sends;
    size_t accessed; /* bytes in remote accesses */
    struct request requests[VERBS_QUEUE_DEPTH];
};

static struct verbs *verbs_of(const struct verbs_stream *stream)
{
    return stream->base.network->state;
}

static void move_to(struct verbs_stream *stream, struct verbs_streams *list)
{
    if (stream->list)
        LIST_REMOVE(stream, in_list);
    if ((stream->list = list))
        LIST_INSERT_HEAD(list, stream, in_list);
}

static struct verbs_stream *find_stream(const struct verbs_rail *rail, uint32_t qp_number)
{
    struct verbs_stream *stream = LIST_FIRST(&rail->streams[qp_number % VERBS_BUCKETS]);
    while (stream && stream->qp_number != qp_number)
        stream = LIST_NEXT(stream, in_bucket);
    return stream;
}

/* It is told by the next poll, as this may be in the middle of a stop(). */
static void note_failure(struct verbs_stream *stream, enum ibv_wc_status status)
{
    if (stream->failure != IBV_WC_SUCCESS || stream->is_stopped)
        return;
    stream->failure = status;
    move_to(stream, &verbs_of(stream)->broken);
}

static void fail_rail(struct verbs_rail *rail)
{
    rail->has_failed = true;
    for (size_t i = 0; i < VERBS_BUCKETS; i++)
        for (struct verbs_stream *it = LIST_FIRST(&rail->streams[i]); it; it = LIST_NEXT(it, in_bucket))
            note_failure(it, IBV_WC_FATAL_ERR);
}

/* ---- Work requests ---- */

static void finish_oldest(struct verbs_stream *stream, bool succeeded)
{
    const struct request *request = &stream->requests[stream->finished++ % VERBS_QUEUE_DEPTH];
    stream->rail->posted--;
    stream->base.progress++;
    if (request->token) {
        stream->accessed -= request->len;
        stream->base.network->events->finished(&stream->base, request->token, succeeded);
        return;
    }
    stream->sends--;
    stream->base.pending -= request->len;
    if (request->block)
        lmngr_free(request->block);
}

static void reap_sent(struct verbs_rail *rail)
{
    struct ibv_wc completions[BATCH];
    for (int count = BATCH; count == BATCH && rail->posted > 0 && !rail->has_failed;) {
        if ((count = ibv_poll_cq(rail->sent, BATCH, completions)) < 0)
            fail_rail(rail);
        for (const struct ibv_wc *it = completions; it < completions + (count < 0 ? 0 : count); it++) {
            struct verbs_stream *stream = find_stream(rail, it->qp_num);
            if (!stream || it->wr_id != stream->serial || stream->posted == stream->finished)
                continue;
            if (it->status == IBV_WC_SUCCESS && stream->flushed == 0) {
                finish_oldest(stream, true);
                continue;
            }
            stream->flushed++;
            note_failure(stream, it->status);
        }
    }
}

static bool has_room(const struct verbs_stream *stream)
{
    return stream->posted - stream->finished < VERBS_QUEUE_DEPTH && stream->rail->posted < stream->rail->most_posted &&
           stream->failure == IBV_WC_SUCCESS;
}

static bool post(struct verbs_stream *stream, struct ibv_send_wr *work, struct request request)
{
    struct ibv_send_wr *bad;
    work->wr_id = stream->serial;
    if (ibv_post_send(stream->qp, work, &bad) != 0) {
        note_failure(stream, IBV_WC_GENERAL_ERR);
        return false;
    }
    stream->requests[stream->posted++ % VERBS_QUEUE_DEPTH] = request;
    stream->rail->posted++;
    return true;
}

static void await_room(struct verbs_stream *stream)
{
    if (!stream->list)
        move_to(stream, &verbs_of(stream)->blocked);
}

/* Sends the next packet, and gives its length or 0. */
static size_t send_packet(struct verbs_stream *stream, const struct iovec *pieces, size_t count, size_t offset,
                          size_t left)
{
    char small[256];
    struct request request = {0};
    bool is_inline = left <= lmi_min(stream->rail->inline_len, sizeof small);
    if (!has_room(stream) || stream->sends == MOST_SENDS ||
        (!is_inline && lmngr_alloc(verbs_of(stream)->send_blocks, &request.block) != LMNGR_OK))
        return 0;
    char *packet = is_inline ? small : lmngr_block_addr(request.block);
    request.len = net_gather(packet, lmi_min(left, VERBS_BLOCK), pieces, count, offset);
    const struct ibv_mr *mr = is_inline ? NULL : lmngr_block_handle(request.block, stream->rail->nc);
    struct ibv_sge piece = {(uintptr_t)packet, (uint32_t)request.len, mr ? mr->lkey : 0};
    struct ibv_send_wr work = {
        .sg_list = &piece, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = is_inline ? IBV_SEND_INLINE : 0};
    if (!post(stream, &work, request)) {
        if (request.block)
            lmngr_free(request.block);
        return 0;
    }
    stream->sends++;
    stream->base.pending += request.len;
    return request.len;
}

static size_t verbs_write(struct net_stream *base, const struct iovec *pieces, size_t count)
{
    struct verbs_stream *stream = (struct verbs_stream *)base;
    size_t total = net_total(pieces, count), done = 0;
    if (stream->sends == MOST_SENDS)
        reap_sent(stream->rail);
    for (size_t len; done < total && (len = send_packet(stream, pieces, count, done, total - done)) > 0;)
        done += len;
    if (done < total)
        await_room(stream);
    return done;
}

static bool verbs_access(struct net_stream *base, struct net_access *access)
{
    struct verbs_stream *stream = (struct verbs_stream *)base;
    const struct ibv_port_attr *port = &stream->rail->attr;
    size_t most = port->link_layer == IBV_LINK_LAYER_ETHERNET
                      ? (size_t)PACKETS_IN_ACCESSES << (7 + lmi_min(port->active_mtu, stream->far.mtu))
                      : LEAST_IN_ACCESSES;
    access->len = lmi_min(access->len, most / 2);
    struct ibv_sge piece = {access->local, (uint32_t)access->len, access->local_key};
    if (access->is_flush) {
        const lmngr_block *sink = verbs_of(stream)->sink;
        piece.addr = (uintptr_t)lmngr_block_addr(sink);
        piece.lkey = ((const struct ibv_mr *)lmngr_block_handle(sink, stream->rail->nc))->lkey;
    }
    struct ibv_send_wr work = {.sg_list = &piece,
                               .num_sge = 1,
                               .opcode = access->writes ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ,
                               .wr.rdma = {access->remote, access->remote_key}};
    /* Frames must never wait for room behind these. */
    if (!has_room(stream) || stream->posted - stream->finished - stream->sends == VERBS_QUEUE_DEPTH - MOST_SENDS ||
        stream->accessed + access->len > most ||
        !post(stream, &work, (struct request){.token = access->token, .len = access->len})) {
        await_room(stream);
        return false;
    }
    stream->accessed += access->len;
    return true;
}

/* ---- Completions ---- */

static void take_arrivals(struct verbs_rail *rail)
{
    struct ibv_wc completions[BATCH];
    int count = rail->has_failed ? 0 : ibv_poll_cq(rail->arrived, BATCH, completions);
    if (count < 0)
        fail_rail(rail);
    for (const struct ibv_wc *it = completions; it < completions + (count < 0 ? 0 : count); it++) {
        struct verbs_stream *stream = find_stream(rail, it->qp_num);
        lmngr_block *block = (lmngr_block *)(uintptr_t)it->wr_id;
        if (stream && it->status != IBV_WC_SUCCESS)
            note_failure(stream, it->status);
        else if (stream && !stream->is_stopped)
            rail->network->events->received(&stream->base, lmngr_block_addr(block), lmi_min(it->byte_len, VERBS_BLOCK));
        if (net_verbs_post_receive(rail, block) != 0)
            fail_rail(rail);
    }
    rail->has_more = count == BATCH;
}

static void destroy(struct verbs_stream *stream)
{
    move_to(stream, NULL);
    LIST_REMOVE(stream, in_bucket);
    if (stream->qp)
        lmi_verbs.ibv_destroy_qp(stream->qp);
    free(stream);
}

static void destroy_closed(struct verbs *verbs, uint64_t before_ns)
{
    for (struct verbs_stream *stream = LIST_FIRST(&verbs->closed), *next; stream; stream = next) {
        next = LIST_NEXT(stream, in_list);
        if (stream->closed_ns < before_ns && !stream->is_linking)
            destroy(stream);
    }
}

static void verbs_poll(struct net_network *network, struct net_stream *only)
{
    struct verbs *verbs = network->state;
    for (struct verbs_rail *rail = verbs->rails; rail < verbs->rails + network->rails; rail++) {
        if (only && only->rail != rail - verbs->rails)
            continue;
        take_arrivals(rail);
        reap_sent(rail);
    }
    for (struct verbs_stream *stream; (stream = LIST_FIRST(&verbs->broken));) {
        move_to(stream, NULL);
        lmi_set_error("a transfer on %s failed: %s", stream->rail->name, lmi_verbs.ibv_wc_status_str(stream->failure));
        network->events->lost(&stream->base, LMNGR_ERR_PEER);
    }
    for (struct verbs_stream *stream; (stream = LIST_FIRST(&verbs->blocked));) {
        move_to(stream, NULL);
        network->events->writable(&stream->base);
    }
    if (!only && !LIST_EMPTY(&verbs->closed))
        destroy_closed(verbs, lmi_now_ns() - LINGERING);
}

/* What completed before the queues were armed raises no event, so the caller must poll once more. */
static uint64_t verbs_arm(struct net_network *network)
{
    struct verbs *verbs = network->state;
    bool must_poll = !LIST_EMPTY(&verbs->broken);
    for (struct verbs_rail *rail = verbs->rails; rail < verbs->rails + network->rails; rail++) {
        must_poll |= rail->has_more || !rail->is_armed;
        if (!rail->is_armed && !rail->has_failed) {
            ibv_req_notify_cq(rail->sent, 0);
            ibv_req_notify_cq(rail->arrived, 0);
        }
        rail->is_armed = true;
    }
    return must_poll ? 0 : LIST_EMPTY(&verbs->closed) && LIST_EMPTY(&verbs->blocked) ? UINT64_MAX : LINGERING;
}

static void take_completion_events(struct net_watcher *watcher, uint32_t events)
{
    (void)events;
    struct verbs_rail *rail = NET_CONTAINER(watcher, struct verbs_rail, completion_watcher);
    struct ibv_cq *cq;
    for (void *unused; lmi_verbs.ibv_get_cq_event(rail->channel, &cq, &unused) == 0;)
        lmi_verbs.ibv_ack_cq_events(cq, 1);
    rail->is_armed = false;
}

static void take_device_events(struct net_watcher *watcher, uint32_t events)
{
    (void)events;
    struct verbs_rail *rail = NET_CONTAINER(watcher, struct verbs_rail, event_watcher);
    for (struct ibv_async_event event; lmi_verbs.ibv_get_async_event(rail->pd->context, &event) == 0;) {
        enum ibv_event_type type = event.event_type;
        bool is_streams = type == IBV_EVENT_QP_FATAL || type == IBV_EVENT_QP_REQ_ERR || type == IBV_EVENT_QP_ACCESS_ERR;
        struct verbs_stream *stream = is_streams ? find_stream(rail, event.element.qp->qp_num) : NULL;
        if (stream)
            note_failure(stream, IBV_WC_REM_OP_ERR);
        if (type == IBV_EVENT_DEVICE_FATAL || type == IBV_EVENT_CQ_ERR || type == IBV_EVENT_SRQ_ERR)
            fail_rail(rail);
        lmi_verbs.ibv_ack_async_event(&event);
    }
}

/* ---- Connecting ---- */

static lmngr_status verbs_connect(struct net_network *network, unsigned index, const struct net_address *to,
                                  unsigned nth, struct net_stream **connected)
{
    (void)to;
    struct verbs *verbs = network->state;
    struct verbs_rail *rail = &verbs->rails[index];
    uint32_t inline_len = rail->inline_len;
    if (nth > 0)
        return LMNGR_ERR_NOT_FOUND;
    if (rail->has_failed)
        return LMI_FAIL(LMNGR_ERR_SYSTEM,
                        "the adapter %s has failed; see the node's kernel log, and leave it out of LMNGR_VERBS_DEVICES",
                        rail->name);
    if (network->has_fallback && rail->stream_count >= verbs->most_peers)
        return LMI_FAIL(LMNGR_ERR_LIMIT, "a rank has its share of %zu queue pairs on %s", verbs->most_peers,
                        rail->name);
    struct verbs_stream *stream = calloc(1, sizeof *stream);
    if (!stream || !(stream->qp = net_verbs_create_qp(rail, &inline_len))) {
        free(stream);
        return net_verbs_refused(rail, "ibv_create_qp");
    }
    stream->base = (struct net_stream){.network = network, .rail = index};
    stream->rail = rail;
    stream->qp_number = stream->qp->qp_num;
    stream->serial = ++verbs->serials;
    struct card card = {.qp_number = stream->qp_number,
                        .first_packet = (uint32_t)lmi_now_ns() & 0xffffff,
                        .lid = rail->attr.lid,
                        .mtu = (uint8_t)rail->attr.active_mtu,
                        .reads = rail->reads,
                        .link_layer = rail->attr.link_layer};
    memcpy(card.gid, rail->gid.gid.raw, sizeof card.gid);
    memcpy(stream->base.card, &card, sizeof card);
    LIST_INSERT_HEAD(&rail->streams[stream->qp_number % VERBS_BUCKETS], stream, in_bucket);
    rail->stream_count++;
    if (net_verbs_add_receives(rail) != LMNGR_OK)
        rail->most_receives = rail->receives; /* senders wait their turn instead */
    *connected = &stream->base;
    return LMNGR_OK;
}

static void verbs_link(struct net_stream *base, const void *card)
{
    struct verbs_stream *stream = (struct verbs_stream *)base;
    memcpy(&stream->far, card, sizeof stream->far);
    move_to(stream, &verbs_of(stream)->unlinked);
    base->network->needs_thread = true;
}

static struct ibv_ah_attr path_to(const struct verbs_rail *rail, const struct card *to)
{
    struct ibv_ah_attr path = {.dlid = to->lid, .sl = rail->service_level, .port_num = rail->port};
    memcpy(path.grh.dgid.raw, to->gid, sizeof to->gid);
    path.grh.sgid_index = (uint8_t)rail->gid.gid_index;
    path.grh.traffic_class = rail->traffic_class;
    path.grh.hop_limit = HOP_LIMIT;
    path.is_global = rail->attr.link_layer == IBV_LINK_LAYER_ETHERNET || (rail->attr.flags & IBV_QPF_GRH_REQUIRED) ||
                     path.grh.dgid.global.subnet_prefix != rail->gid.gid.global.subnet_prefix;
    return path;
}

/* On RoCE the kernel resolves the peer's address here, which takes a second or more to fail. */
static lmngr_status start_qp(const struct verbs_stream *stream, size_t senders)
{
    static const struct {
        enum ibv_qp_state state;
        int mask;
    } steps[] = {
        {IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS},
        {IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
                          IBV_QP_MIN_RNR_TIMER},
        {IBV_QPS_RTS, IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY}};
    const struct verbs_rail *rail = stream->rail;
    const struct card *own = (const void *)stream->base.card, *far = &stream->far;
    if (far->link_layer != own->link_layer || far->mtu < IBV_MTU_256)
        return LMI_FAIL(LMNGR_ERR_PEER, "one side chose InfiniBand and one RoCE; set LMNGR_VERBS_DEVICES");
    /* The keys that a peer is given decide what it may do. */
    struct ibv_qp_attr attr = {.qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
                               .port_num = rail->port,
                               .pkey_index = rail->pkey_index,
                               .ah_attr = path_to(rail, far),
                               .path_mtu = (enum ibv_mtu)lmi_min(own->mtu, far->mtu),
                               .dest_qp_num = far->qp_number,
                               .rq_psn = far->first_packet,
                               .sq_psn = own->first_packet,
                               .max_dest_rd_atomic = rail->reads,
                               .max_rd_atomic = (uint8_t)lmi_min(rail->reads, far->reads),
                               .min_rnr_timer = verbs_backoff_code(senders),
                               .timeout = TIMEOUT_EXPONENT,
                               .retry_cnt = RETRIES,
                               .rnr_retry = RETRY_FOR_EVER};
    for (size_t i = 0; i < LMI_COUNT(steps); i++) {
        attr.qp_state = steps[i].state;
        if ((errno = lmi_verbs.ibv_modify_qp(stream->qp, &attr, IBV_QP_STATE | steps[i].mask)) != 0)
            return LMI_FAIL(LMNGR_ERR_PEER, "no route from %s: %m", rail->name);
    }
    return LMNGR_OK;
}

static void verbs_service(struct net_network *network)
{
    struct verbs_stream *stream = LIST_FIRST(&((struct verbs *)network->state)->unlinked);
    if (!stream)
        return;
    move_to(stream, NULL);
    stream->is_linking = network->needs_thread = true;
    size_t senders = stream->rail->stream_count;
    pthread_mutex_unlock(network->lock);
    lmngr_status status = start_qp(stream, senders);
    pthread_mutex_lock(network->lock);
    stream->is_linking = false;
    if (!stream->is_stopped && status == LMNGR_OK)
        network->events->linked(&stream->base);
    else if (!stream->is_stopped)
        network->events->lost(&stream->base, status);
}

/* In the error state a queue pair flushes its requests, without the network's help. */
static void verbs_stop(struct net_stream *base)
{
    struct verbs_stream *stream = (struct verbs_stream *)base;
    if (stream->is_stopped)
        return;
    stream->is_stopped = true;
    stream->rail->stream_count--;
    move_to(stream, NULL);
    if (stream->is_linking)
        return;
    int error = lmi_verbs.ibv_modify_qp(stream->qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE);
    for (uint64_t deadline_ns = lmi_now_ns() + LINGERING;
         !error && stream->finished + stream->flushed != stream->posted && lmi_now_ns() < deadline_ns;)
        reap_sent(stream->rail);
    if (error || stream->finished + stream->flushed != stream->posted) {
        lmi_verbs.ibv_destroy_qp(stream->qp);
        stream->qp = NULL;
    }
    while (stream->finished != stream->posted)
        finish_oldest(stream, false);
}

static void verbs_disconnect(struct net_stream *base)
{
    struct verbs_stream *stream = (struct verbs_stream *)base;
    verbs_stop(base);
    stream->closed_ns = lmi_now_ns();
    move_to(stream, &verbs_of(stream)->closed);
}

/* A queue pair reports a silent machine by itself, as a failure. */
static bool verbs_is_silent(struct net_stream *stream)
{
    (void)stream;
    return false;
}

/* ---- The network ---- */

static lmngr_status watch(const struct verbs_rail *rail, int fd, struct net_watcher *watcher)
{
    struct epoll_event event = {EPOLLIN | EPOLLET, {.ptr = watcher}};
    return epoll_ctl(rail->network->epoll_fd, EPOLL_CTL_ADD, fd, &event) == 0 ? LMNGR_OK
                                                                              : net_verbs_refused(rail, "epoll_ctl");
}

static lmngr_status verbs_open(struct net_network *network, struct net_address *address)
{
    (void)address;
    struct verbs *verbs = network->state = calloc(1, sizeof *verbs);
    if (!verbs)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for the verbs driver; free some");
    NET_TRY(net_verbs_open_rails(network));
    for (struct verbs_rail *rail = verbs->rails; rail < verbs->rails + network->rails; rail++) {
        rail->completion_watcher.ready = take_completion_events;
        rail->event_watcher.ready = take_device_events;
        NET_TRY(watch(rail, rail->channel->fd, &rail->completion_watcher));
        NET_TRY(watch(rail, rail->pd->context->async_fd, &rail->event_watcher));
    }
    return LMNGR_OK;
}

static void verbs_close(struct net_network *network)
{
    struct verbs *verbs = network->state;
    if (!verbs)
        return;
    destroy_closed(verbs, UINT64_MAX);
    /* A forked child may have copies of the descriptors, which would keep them in the set. */
    for (struct verbs_rail *rail = verbs->rails; rail < verbs->rails + network->rails && rail->channel; rail++) {
        epoll_ctl(network->epoll_fd, EPOLL_CTL_DEL, rail->channel->fd, NULL);
        epoll_ctl(network->epoll_fd, EPOLL_CTL_DEL, rail->pd->context->async_fd, NULL);
    }
    net_verbs_close_rails(network);
    free(verbs);
}

const struct net_driver net_verbs = {.name = "verbs",
                                     .patience_ns = 250 * NET_MS,
                                     .open = verbs_open,
                                     .close = verbs_close,
                                     .describe = net_verbs_describe,
                                     .connect = verbs_connect,
                                     .disconnect = verbs_disconnect,
                                     .write = verbs_write,
                                     .poll = verbs_poll,
                                     .arm = verbs_arm,
                                     .is_silent = verbs_is_silent,
                                     .link = verbs_link,
                                     .service = verbs_service,
                                     .cache = net_verbs_cache,
                                     .key = net_verbs_key,
                                     .access = verbs_access,
                                     .stop = verbs_stop};
