/* Runs a function as every rank of a job, in forked processes or in the threads of one. */
#ifndef HARNESS_JOB_H
#define HARNESS_JOB_H

#include "layout.h"
#include "wire.h"
#include <sys/types.h>

enum { JOB_LIMIT_S = 200 };

struct rank;

struct job {
    int ranks;
    struct layout layout;
    enum machine machine;
    uint64_t seed;
    bool threads;
    bool synchronous; /* every p2p send waits for its receive */
    bool delays;      /* p2p requests finish late at seeded points */
    bool has_modules; /* from outside, so a new team's transports are not checked */
    unsigned limit_s; /* 0 means JOB_LIMIT_S */
    uint64_t may_die; /* a bit for each of the first 64 ranks that the test kills with SIGKILL */
    const void *arg;  /* the test's own */
    /* Optional: called in the launcher about every millisecond. A rank that has ended has the pid 0. */
    void (*watch)(const struct job *job, const pid_t *pids);
};

struct rank {
    const struct job *job;
    int rank, size;
    uint64_t seed; /* this rank's own */
    struct place places[MOST_RANKS];
    struct circle world;
    lmcoll_team_params params; /* ready to use, or to alter first */
    lmcoll_bootstrap bootstrap;
    lmcoll_p2p p2p;
    char node_id[16], cpus[32];
};

typedef void rank_body(struct rank *self);

/* Ends the process unless every rank returns within the time limit. */
void job_run(const struct job *job, rank_body *body);

/* Zeroed memory that the launcher shares with the ranks that it starts later. */
void *job_share(size_t len);

/* These check the hierarchy and the transports of the team that they make. */
lmcoll_team *rank_join(struct rank *self);
lmcoll_team *rank_subteam(struct rank *self, lmcoll_team *world, const int *ranks, int size);

/* A barrier that does not use the library. */
void rank_meet(struct rank *self);

double seconds_now(void);

#endif
