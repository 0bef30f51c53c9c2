/* Reliable connections. This is plain verbs, with no lmngr in it. A failure ends the program, with a message. */
#ifndef EXAMPLE_LINK_H
#define EXAMPLE_LINK_H

#include <infiniband/verbs.h>

/* What the other end needs to know. */
struct link_address {
    union ibv_gid gid;
    uint32_t qp_number;
    uint16_t lid;
    enum ibv_mtu mtu;
};

struct link_end {
    struct ibv_qp *qp;
    struct link_address address;
    uint8_t port;
    struct ibv_port_attr state;
    struct ibv_gid_entry gid;
};

/* `depth` is the most operations in flight. Each completes on qp->send_cq. */
struct link_end link_end_open(struct ibv_pd *pd, unsigned depth);
void link_end_connect(const struct link_end *end, const struct link_address *peer);
void link_end_close(struct ibv_qp *qp);
void link_post_write(struct ibv_qp *qp, uint64_t id, struct ibv_sge source, uint64_t remote_addr, uint32_t rkey);

/* Both ends, in one process. */
struct link {
    struct ibv_qp *from, *to;
};

struct link link_open(struct ibv_pd *from, struct ibv_pd *to);
void link_close(struct link link);

/* Waits for one operation that was posted on link.from. */
enum ibv_wc_status link_wait(struct link link);

/* Writes, and waits for the completion. */
enum ibv_wc_status link_write(struct link link, struct ibv_sge source, uint64_t remote_addr, uint32_t rkey);

#endif
