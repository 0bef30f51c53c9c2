#include "link.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void require(int error, const char *step)
{
    if (error != 0) {
        fprintf(stderr, "cannot %s: %s\n", step, strerror(error));
        exit(EXIT_FAILURE);
    }
}

/* On Ethernet, RoCE v2 over IPv4 is the likeliest to have a route. */
static struct ibv_gid_entry choose_gid(struct ibv_context *device, const struct link_end *end)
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

struct link_end link_end_open(struct ibv_pd *pd, unsigned depth)
{
    struct link_end end = {0};
    while (end.state.state != IBV_PORT_ACTIVE)
        require(ibv_query_port(pd->context, ++end.port, &end.state), "find an active port");
    end.gid = choose_gid(pd->context, &end);
    struct ibv_cq *cq = ibv_create_cq(pd->context, (int)depth, NULL, NULL, 0);
    struct ibv_qp_init_attr wanted = {
        .send_cq = cq,
        .recv_cq = cq,
        .cap = {.max_send_wr = depth, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1},
        .qp_type = IBV_QPT_RC,
        .sq_sig_all = 1};
    if (!cq || !(end.qp = ibv_create_qp(pd, &wanted)))
        require(errno == 0 ? EIO : errno, "make a queue pair");
    end.address = (struct link_address){end.gid.gid, end.qp->qp_num, end.state.lid, end.state.active_mtu};
    return end;
}

void link_end_connect(const struct link_end *end, const struct link_address *peer)
{
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_INIT,
        .port_num = end->port,
        .qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC,
        .path_mtu = end->address.mtu < peer->mtu ? end->address.mtu : peer->mtu,
        .dest_qp_num = peer->qp_number,
        .ah_attr = {.dlid = peer->lid,
                    .port_num = end->port,
                    .is_global = end->state.link_layer == IBV_LINK_LAYER_ETHERNET,
                    .grh = {.dgid = peer->gid, .sgid_index = (uint8_t)end->gid.gid_index, .hop_limit = 64}},
        .max_rd_atomic = 1,
        .max_dest_rd_atomic = 1,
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
    struct link_end sender = link_end_open(from, 1), receiver = link_end_open(to, 1);
    link_end_connect(&sender, &receiver.address);
    link_end_connect(&receiver, &sender.address);
    return (struct link){sender.qp, receiver.qp};
}

void link_end_close(struct ibv_qp *qp)
{
    struct ibv_cq *cq = qp->send_cq;
    require(ibv_destroy_qp(qp), "destroy a queue pair");
    require(ibv_destroy_cq(cq), "destroy a completion queue");
}

void link_close(struct link link)
{
    link_end_close(link.from);
    link_end_close(link.to);
}

void link_post_write(struct ibv_qp *qp, uint64_t id, struct ibv_sge source, uint64_t remote_addr, uint32_t rkey)
{
    struct ibv_send_wr *refused, write = {.wr_id = id,
                                          .sg_list = &source,
                                          .num_sge = 1,
                                          .opcode = IBV_WR_RDMA_WRITE,
                                          .wr.rdma = {.remote_addr = remote_addr, .rkey = rkey}};
    require(ibv_post_send(qp, &write, &refused), "post a write");
}

enum ibv_wc_status link_wait(struct link link)
{
    struct ibv_wc completion;
    int found;
    while ((found = ibv_poll_cq(link.from->send_cq, 1, &completion)) == 0)
        ;
    return found == 1 ? completion.status : IBV_WC_GENERAL_ERR;
}

enum ibv_wc_status link_write(struct link link, struct ibv_sge source, uint64_t remote_addr, uint32_t rkey)
{
    link_post_write(link.from, 0, source, remote_addr, rkey);
    return link_wait(link);
}
