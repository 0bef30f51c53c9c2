/* Runs a case as a job of forked ranks that drive the module's callbacks directly. */
#ifndef TESTS_VERBS_JOB_H
#define TESTS_VERBS_JOB_H

#include "bcol/verbs/verbs.h"
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_RANKS = 24 };

struct job_case {
    const char *name;
    int size;
    void (*run)(void);
};

/* Each ends with an empty entry. */
extern const struct job_case transfer_cases[], failure_cases[], setup_cases[], team_cases[], cost_cases[], need_cases[],
    outage_cases[];

/* What the ranks share. */
struct job {
    atomic_uint arrivals;
    atomic_int pids[MAX_RANKS], may_die[MAX_RANKS], flag, wire, failures;
    atomic_int qps; /* that exist now */
    struct verbs_figures figures[MAX_RANKS];
    _Atomic uint64_t moment;
    struct verbs_address addresses[MAX_RANKS];
    char gathered[1 << 16];
};

extern struct job *job;
extern int rank, size;
extern lmngr_pool *pool;
extern lmcoll_endpoint *endpoint;

/* What a case may set before it opens the endpoint. Each letter of `nodes` is one rank's node; by default each is
 * alone. */
extern const char *nodes;
extern bool has_host;
extern size_t team_flags;

/* host.c */
extern const lmcoll_p2p host_network;
extern unsigned host_delay_ms;
extern size_t host_bytes_sent;
void host_reset(void);

/* faults.c. Zero leaves the device as it is. */
extern struct faults {
    atomic_int calls_before_fault; /* -1 for none */
    atomic_int max_qp, event;
    atomic_int lost_routes, lost_connections; /* address resolutions that are to time out */
    atomic_bool resolving;
    uint32_t max_inline;
    bool no_srq;
    struct ibv_qp_attr last_connection;
    struct ibv_context *devices[2]; /* those of the last endpoint, by the digit that ends their names */
} faults;

/* teams.c: through the public interface. */
lmngr_status create_team(const char *layout, lmcoll_team **team);
lmngr_status sum(lmcoll_team *team, size_t count);

__attribute__((noreturn)) void check_failed(const char *file, int line, const char *condition);
#define CHECK(condition) ((condition) ? (void)0 : check_failed(__FILE__, __LINE__, #condition))
#define CHECK_ERROR(text) CHECK(strstr(lmngr_last_error(), text))

static inline struct verbs_endpoint *inside(void)
{
    return (struct verbs_endpoint *)endpoint;
}

void nap(unsigned milliseconds);
void barrier(void);
void die(void); /* and note the moment */
void await_flag(int least);
size_t status_number(const char *field); /* of /proc/self/status */
size_t heap_bytes(void);
void limit_locked_memory(size_t bytes);
const char *description(void);
size_t entries_in(const char *folder, const char *link_prefix);
bool has_device_open(void);
/* Drops the packets between the guest's two devices, or lets them through again. */
void cut_wire(bool cut);
/* Makes each `ranks` ranks a job of their own, and gives its number. */
int split_job(int ranks);

/* Odd ranks swap their devices, so that traffic between odd and even ranks crosses the wire. */
lmngr_status try_open(void);
lmngr_status try_join(void);
void start(void);
void close_endpoint(void);
void finish(void); /* and the pool */
void await_connection(int peer);

/* All ranks, with the same id on each. */
struct team {
    lmcoll_port *port;
    int ranks[MAX_RANKS];
    uint32_t ids[MAX_RANKS];
    lmcoll_link *links[MAX_RANKS];
    lmcoll_failure failure; /* after LMNGR_ERR_PEER */
};

void team_open(struct team *team, uint32_t id);
void team_close(struct team *team);
void start_team(struct team *team); /* and the endpoint */
void finish_team(struct team *team);
lmcoll_message message_for(struct team *team, int peer, void *data, size_t len);

/* Runs the messages, of which the first `sends` are sends, to their ends, as the collectives do. */
lmngr_status run(struct team *team, lmcoll_message *messages, size_t sends, size_t count);
lmngr_status send_to(struct team *team, int peer, void *data, size_t len);
lmngr_status receive_from(struct team *team, int peer, void *data, size_t len);

void fill(char *data, size_t len, size_t seed);
bool holds(const char *data, size_t len, size_t seed);
/* Sends to one rank while receiving from another, and checks the bytes. */
void exchange(struct team *team, int to, int from, size_t len);
void exchange_with_all(struct team *team, size_t len);

/* Shows the hook every request posted on a rail. Those for which it returns false are dropped. */
void spy_on_posts(bool (*hook)(const struct ibv_qp *qp, const struct ibv_send_wr *request));
bool post_slowly(const struct ibv_qp *qp, const struct ibv_send_wr *request);

#endif
