#include "link.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct end {
    struct ibv_qp *qp;
    uint8_t port;
    struct ibv_port_attr state;
    struct ibv_gid_entry gid;
};

static void require(int error, const char *step)
{
    if (error != 0) {
        fprintf(stderr, "cannot %s: %s\n", step, strerror(error));
        exit(EXIT_FAILURE);
    }
}

/* On Ethernet, RoCE v2 over IPv4 is the likeliest to have a route. */
static struct ibv_gid_entry choose_gid(struct ibv_context *device, const struct end *end)
{
    static const uint8_t ipv4_prefix[12] = {[10] = 0xff, [11] = 0xff};
    struct ibv_gid_entry entry, first = {0};
    for (uint32_t i = 0; i < (uint32_t)end->state.gid_tbl_len; i++)
        if (ibv_query_gid_ex(device, end->port, i, &entry, 0) == 0 && entry.gid_type == IBV_GID_TYPE_ROCE_V2 &&
            memcmp(entry.gid.raw, ipv4_prefix, sizeof ipv4_prefix) == 0)
            return entry;
    require(ibv_query_gid_ex(device, end->port, 0, &first, 0), "find a GID");
    return first;
}

static struct end open_end(struct ibv_pd *pd)
{
    struct end end = {0};
    while (end.state.state != IBV_PORT_ACTIVE)
        require(ibv_query_port(pd->context, ++end.port, &end.state), "find an active port");
    end.gid = choose_gid(pd->context, &end);
    struct ibv_cq *cq = ibv_create_cq(pd->context, 1, NULL, NULL, 0);
    struct ibv_qp_init_attr wanted = {.send_cq = cq,
                                      .recv_cq = cq,
                                      .cap = {.max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1},
                                      .qp_type = IBV_QPT_RC,
                                      .sq_sig_all = 1};
    if (!cq || !(end.qp = ibv_create_qp(pd, &wanted)))
        require(errno == 0 ? EIO : errno, "make a queue pair");
    return end;
}

static void connect_end(const struct end *end, const struct end *peer)
{
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_INIT,
        .port_num = end->port,
        .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
        .path_mtu = end->state.active_mtu < peer->state.active_mtu ? end->state.active_mtu : peer->state.active_mtu,
        .dest_qp_num = peer->qp->qp_num,
        .ah_attr = {.dlid = peer->state.lid,
                    .port_num = end->port,
                    .is_global = end->state.link_layer == IBV_LINK_LAYER_ETHERNET,
                    .grh = {.dgid = peer->gid.gid, .sgid_index = (uint8_t)end->gid.gid_index, .hop_limit = 64}},
        .min_rnr_timer = 12,
        .timeout = 18,
        .retry_cnt = 7};
    require(ibv_modify_qp(end->qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS),
            "initialise a queue pair");
    attr.qp_state = IBV_QPS_RTR;
    require(ibv_modify_qp(end->qp, &attr,
                          IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                              IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER),
            "connect a queue pair");
    attr.qp_state = IBV_QPS_RTS;
    require(ibv_modify_qp(end->qp, &attr,
                          IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                              IBV_QP_MAX_QP_RD_ATOMIC),
            "start a queue pair");
}

struct link link_open(struct ibv_pd *from, struct ibv_pd *to)
{
    struct end sender = open_end(from), receiver = open_end(to);
    connect_end(&sender, &receiver);
    connect_end(&receiver, &sender);
    return (struct link){sender.qp, receiver.qp};
}

static void close_end(struct ibv_qp *qp)
{
    struct ibv_cq *cq = qp->send_cq;
    require(ibv_destroy_qp(qp), "destroy a queue pair");
    require(ibv_destroy_cq(cq), "destroy a completion queue");
}

void link_close(struct link link)
{
    close_end(link.from);
    close_end(link.to);
}

enum ibv_wc_status link_write(struct link link, struct ibv_sge source, uint64_t remote_addr, uint32_t rkey)
{
    struct ibv_send_wr *refused, write = {.sg_list = &source,
                                          .num_sge = 1,
                                          .opcode = IBV_WR_RDMA_WRITE,
                                          .wr.rdma = {.remote_addr = remote_addr, .rkey = rkey}};
    require(ibv_post_send(link.from, &write, &refused), "post a write");
    struct ibv_wc completion;
    int found;
    while ((found = ibv_poll_cq(link.from->send_cq, 1, &completion)) == 0)
        ;
    return found == 1 ? completion.status : IBV_WC_GENERAL_ERR;
}
