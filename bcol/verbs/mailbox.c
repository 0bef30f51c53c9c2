/* One unreliable-datagram queue pair, by which any rank reaches any other without a connection. */
#include "bcol/verbs/verbs.h"
#include <errno.h>
#include <sys/mman.h>

enum { OUTGOING = 64, QUEUE_KEY = 0x4c4d4e47 };

struct letter {
    struct ibv_grh routing; /* the device fills this in on arrival */
    struct verbs_datagram datagram;
};

_Static_assert(sizeof(struct letter) == VERBS_LETTER_BYTES, "bounds.h counts what is pinned");

/* Has pages of its own, since they are pinned. */
struct verbs_mailbox {
    struct ibv_comp_channel *channel;
    struct ibv_cq *arrivals, *departures;
    struct ibv_qp *qp;
    struct ibv_mr *mr;
    size_t bytes;
    unsigned letters;
    unsigned posted, gone; /* posted - gone <= OUTGOING */
    struct verbs_datagram outgoing[OUTGOING];
    struct letter incoming[];
};

static int expect_letter(struct verbs_mailbox *box, uint64_t index)
{
    struct ibv_sge piece = {(uintptr_t)&box->incoming[index], sizeof(struct letter), box->mr->lkey};
    struct ibv_recv_wr request = {.wr_id = index, .sg_list = &piece, .num_sge = 1}, *bad;
    return ibv_post_recv(box->qp, &request, &bad);
}

static int start_qp(struct verbs_mailbox *box, const struct verbs_rail *rail)
{
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_INIT, .port_num = rail->port, .pkey_index = rail->pkey_index, .qkey = QUEUE_KEY};
    int error = ibv_modify_qp(box->qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY);
    for (unsigned i = 0; i < box->letters && !error; i++)
        error = expect_letter(box, i);
    attr.qp_state = IBV_QPS_RTR;
    error = error ? error : ibv_modify_qp(box->qp, &attr, IBV_QP_STATE);
    attr.qp_state = IBV_QPS_RTS;
    error = error ? error : ibv_modify_qp(box->qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN);
    return error ? error : ibv_req_notify_cq(box->arrivals, 0);
}

lmngr_status bcol_verbs_mailbox_open(struct verbs_endpoint *ep)
{
    struct verbs_rail *rail = &ep->rails[0];
    size_t senders = ep->max_peers + (verbs_is_leader(ep, ep->rank) ? (size_t)verbs_node_of(ep, ep->rank)->ranks : 0);
    size_t letters = lmi_min(verbs_letters(senders), rail->max_letters);
    size_t bytes = sizeof(struct verbs_mailbox) + letters * sizeof(struct letter);
    struct verbs_mailbox *box = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (box == MAP_FAILED)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for datagrams: %m");
    ep->mailbox = box;
    box->bytes = bytes;
    box->letters = (unsigned)letters;
    if (!(box->mr = ibv_reg_mr(rail->pd, box, bytes, IBV_ACCESS_LOCAL_WRITE)))
        return bcol_verbs_refused(rail, "ibv_reg_mr");
    if (!(box->channel = ibv_create_comp_channel(rail->context)))
        return bcol_verbs_refused(rail, "ibv_create_comp_channel");
    if (!(box->arrivals = ibv_create_cq(rail->context, (int)letters, NULL, box->channel, 0)) ||
        !(box->departures = ibv_create_cq(rail->context, OUTGOING, NULL, NULL, 0)))
        return bcol_verbs_refused(rail, "ibv_create_cq");
    struct ibv_qp_init_attr attr = {
        .send_cq = box->departures,
        .recv_cq = box->arrivals,
        .cap = {.max_send_wr = OUTGOING, .max_recv_wr = box->letters, .max_send_sge = 1, .max_recv_sge = 1},
        .qp_type = IBV_QPT_UD,
        .sq_sig_all = 1};
    if (!(box->qp = ibv_create_qp(rail->pd, &attr)))
        return bcol_verbs_refused(rail, "ibv_create_qp");
    if ((errno = start_qp(box, rail)) != 0)
        return bcol_verbs_refused(rail, "starting the datagram queue pair");
    ep->own_mailbox = bcol_verbs_route(rail, box->qp);
    return LMNGR_OK;
}

void bcol_verbs_mailbox_close(struct verbs_endpoint *ep)
{
    struct verbs_mailbox *box = ep->mailbox;
    if (!box)
        return;
    if (box->qp)
        ibv_destroy_qp(box->qp);
    if (box->departures)
        ibv_destroy_cq(box->departures);
    if (box->arrivals)
        ibv_destroy_cq(box->arrivals);
    if (box->channel)
        ibv_destroy_comp_channel(box->channel);
    if (box->mr)
        ibv_dereg_mr(box->mr);
    munmap(box, box->bytes);
    ep->mailbox = NULL;
}

/* On RoCE the kernel resolves the address here, which takes a second or more to fail. */
static bool resolve(struct verbs_peer *peer)
{
    struct verbs_endpoint *ep = peer->endpoint;
    if (peer->route_error && lmi_now_ns() < peer->next_resolution)
        return false;
    struct ibv_ah_attr path = bcol_verbs_path(&ep->rails[0], &peer->mailbox);
    verbs_unlock(&ep->lock);
    errno = EINVAL;
    struct ibv_ah *ah = ibv_create_ah(ep->rails[0].pd, &path);
    int error = errno;
    verbs_lock(&ep->lock);
    peer->ah = ah;
    if (ah)
        peer->route_error = 0;
    else
        bcol_verbs_route_failed(peer, 0, "ibv_create_ah", error);
    return ah != NULL;
}

bool bcol_verbs_mail(struct verbs_peer *peer, struct verbs_datagram *datagram)
{
    struct verbs_endpoint *ep = peer->endpoint;
    struct verbs_mailbox *box = ep->mailbox;
    struct ibv_wc completions[OUTGOING];
    int count = ibv_poll_cq(box->departures, OUTGOING, completions);
    box->gone += count > 0 ? (unsigned)count : 0;
    if (box->posted - box->gone == OUTGOING)
        return ep->fault[0] != '\0'; /* which means that it never empties */
    if (!peer->ah && !resolve(peer))
        return true;

    datagram->sender = (uint32_t)ep->rank;
    datagram->token = peer->token;
    datagram->reply_token = verbs_node_of(ep, ep->rank)->token;
    datagram->reply_to = ep->own_mailbox;
    struct verbs_datagram *copy = &box->outgoing[box->posted % OUTGOING];
    *copy = *datagram;
    struct ibv_sge piece = {(uintptr_t)copy, sizeof *copy, box->mr->lkey};
    struct ibv_send_wr *bad, request = {.sg_list = &piece,
                                        .num_sge = 1,
                                        .opcode = IBV_WR_SEND,
                                        .wr.ud = {peer->ah, peer->mailbox.qp_number, QUEUE_KEY}};
    box->posted += ibv_post_send(box->qp, &request, &bad) == 0;
    return true;
}

static bool is_ours(const struct verbs_endpoint *ep, const struct verbs_datagram *datagram)
{
    return datagram->token == verbs_node_of(ep, ep->rank)->token && datagram->sender < (uint32_t)ep->size &&
           datagram->sender != (uint32_t)ep->rank;
}

bool bcol_verbs_collect(struct verbs_endpoint *ep, struct verbs_datagram *datagram)
{
    struct verbs_mailbox *box = ep->mailbox;
    struct ibv_wc completion;
    while (ibv_poll_cq(box->arrivals, 1, &completion) == 1) {
        *datagram = box->incoming[completion.wr_id].datagram;
        if (completion.status != IBV_WC_WR_FLUSH_ERR)
            expect_letter(box, completion.wr_id);
        if (completion.status == IBV_WC_SUCCESS && completion.byte_len == sizeof(struct ibv_grh) + sizeof *datagram &&
            is_ours(ep, datagram))
            return true;
    }
    return false;
}

int bcol_verbs_mailbox_fd(const struct verbs_endpoint *ep)
{
    return ep->mailbox->channel->fd;
}

bool bcol_verbs_mailbox_rearm(struct verbs_endpoint *ep)
{
    struct ibv_cq *cq;
    void *unused;
    if (ibv_get_cq_event(ep->mailbox->channel, &cq, &unused) != 0)
        return false;
    ibv_ack_cq_events(cq, 1);
    return ibv_req_notify_cq(cq, 0) == 0;
}
