/* Runs a case as a job of forked ranks that drive the transport's seam directly. */
#ifndef TESTS_VERBS_JOB_H
#define TESTS_VERBS_JOB_H

#include "bcol/verbs/verbs.h"
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_RANKS = 8 };

struct job_case {
    const char *name;
    int size;
    void (*run)(void);
};

/* Each ends with an empty entry. */
extern const struct job_case transfer_cases[], failure_cases[], setup_cases[], team_cases[];

/* What the ranks share. */
struct job {
    atomic_uint arrivals;
    atomic_int pids[MAX_RANKS], may_die[MAX_RANKS], flag;
    _Atomic uint64_t moment;
    struct verbs_address addresses[MAX_RANKS];
    char gathered[1 << 16];
};

extern struct job *job;
extern int rank, size;
extern lmngr_pool *pool;
extern lmcoll_endpoint *endpoint;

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
size_t status_kib(const char *field); /* of /proc/self/status */
size_t heap_bytes(void);
void limit_locked_memory(size_t bytes);
const char *description(void);

/* Odd ranks swap their devices, so that traffic between odd and even ranks crosses the wire. */
lmngr_status try_open(void);
lmngr_status try_join(void);
void start(void);
void finish(void);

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

/* Shows the hook every request posted on a rail. Those for which it returns false are dropped. */
void spy_on_posts(bool (*hook)(const struct ibv_qp *qp, const struct ibv_send_wr *request));

#endif
