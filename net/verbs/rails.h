/* What the verbs driver has once for all peers: ports, their queues, buffers and a registration cache. */
#ifndef NET_VERBS_RAILS_H
#define NET_VERBS_RAILS_H

#include "lmngr/nc/verbs_library.h"
#include "net/driver/driver.h"
#include "net/verbs/bounds.h"
#include "net/verbs/choose.h"
#include <sys/queue.h>

enum { VERBS_QUEUE_DEPTH = 64, VERBS_BUCKETS = 256 };

LIST_HEAD(verbs_streams, verbs_stream);

struct verbs_rail {
    struct net_network *network;
    struct net_watcher completion_watcher, event_watcher;
    struct ibv_comp_channel *channel;
    /* Apart, so that finished sends can be reaped at any time, without taking in what has arrived. */
    struct ibv_cq *sent, *arrived;
    struct ibv_srq *srq;
    bool is_armed, has_more, has_failed;
    size_t posted, most_posted; /* work requests of all streams */
    size_t receives, most_receives;
    lmngr_pool *receive_blocks;
    size_t stream_count;
    struct verbs_streams streams[VERBS_BUCKETS]; /* by the number of the queue pair */

    char device[IBV_SYSFS_NAME_MAX], name[IBV_SYSFS_NAME_MAX + 4]; /* the name is device:port */
    uint8_t port, reads, traffic_class, service_level;
    uint16_t pkey, pkey_index;
    uint32_t inline_len;
    struct ibv_port_attr attr;
    struct ibv_gid_entry gid;
    struct ibv_pd *pd;
    lmngr_nc *nc;
};

struct verbs {
    struct verbs_rail rails[NET_MOST_RAILS];
    unsigned rails_chosen;
    size_t most_peers, most_registrations;
    uint64_t serials;
    lmngr_pool *send_blocks;
    lmngr_block *sink; /* takes the byte that a flush reads */
    lmngr_rcache *cache;
    size_t cache_bytes;
    size_t longest_registered; /* the longest message whose buffer is worth registering */
    /* Those that wait for a block or a work request; for the thread; for their failure to be told; to be destroyed. */
    struct verbs_streams blocked, unlinked, broken, closed;
};

/* rails.c. Closing also undoes an opening that failed halfway. */
lmngr_status net_verbs_open_rails(struct net_network *network);
void net_verbs_close_rails(struct net_network *network);
void net_verbs_describe(struct net_network *network, FILE *out);
/* Words the failure of a verbs call from errno. */
lmngr_status net_verbs_refused(const struct verbs_rail *rail, const char *call);
/* *inline_len is what is asked for, and becomes what was granted. */
struct ibv_qp *net_verbs_create_qp(const struct verbs_rail *rail, uint32_t *inline_len);

/* memory.c */
/* How many of the rails the lock limit has room for. */
unsigned net_verbs_affordable_rails(unsigned rails);
lmngr_status net_verbs_open_memory(struct net_network *network);
/* Once the queues are gone. */
void net_verbs_close_memory(struct verbs *verbs);
int net_verbs_post_receive(const struct verbs_rail *rail, lmngr_block *block);
/* As many as its streams call for, if there is room. */
lmngr_status net_verbs_add_receives(struct verbs_rail *rail);
lmngr_rcache *net_verbs_cache(struct net_network *network, size_t *longest);
bool net_verbs_key(struct net_network *network, const lmngr_reg *reg, const void *addr, size_t len, bool is_remote,
                   struct net_key *key);

#endif
