/* A reliable connection between two protection domains of one process. This is plain verbs, with no lmngr in it. */
#ifndef EXAMPLE_LINK_H
#define EXAMPLE_LINK_H

#include <infiniband/verbs.h>

struct link {
    struct ibv_qp *from, *to;
};

/* Ends the program, with a message, on failure. */
struct link link_open(struct ibv_pd *from, struct ibv_pd *to);
void link_close(struct link link);

/* Writes, and waits for the completion. */
enum ibv_wc_status link_write(struct link link, struct ibv_sge source, uint64_t remote_addr, uint32_t rkey);

#endif
