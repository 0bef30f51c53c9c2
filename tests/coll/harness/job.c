#include "job.h"

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

struct start {
    const struct job *job;
    rank_body *body;
    struct fabric *fabric;
    int rank;
};

double seconds_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

void *job_share(size_t len)
{
    void *memory = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    REQUIRE(memory != MAP_FAILED, "cannot map %zu bytes", len);
    return memory;
}

static void fill_params(struct rank *self)
{
    const struct place *place = &self->places[self->rank];
    snprintf(self->node_id, sizeof self->node_id, "node%d", place->node);
    snprintf(self->cpus, sizeof self->cpus, "%d-%d", place->first_cpu, place->first_cpu + place->cpus - 1);
    self->bootstrap = circle_bootstrap(&self->world);
    self->p2p = wire_p2p(self->world.wire);
    self->params = (lmcoll_team_params){.struct_size = sizeof self->params,
                                        .rank = self->rank,
                                        .size = self->size,
                                        .bootstrap = &self->bootstrap,
                                        .p2p = &self->p2p,
                                        .node_id = self->job->layout.nodes ? self->node_id : NULL,
                                        .cpus = self->job->layout.binding == BIND_NONE ? NULL : self->cpus};
}

static void *run_rank(void *arg)
{
    const struct start *start = arg;
    const struct job *job = start->job;
    struct rank self = {.job = job, .rank = start->rank, .size = job->ranks, .world.size = job->ranks};
    current_rank = self.rank;
    self.seed = scramble(job->seed, (uint64_t)self.rank);
    self.world.wire = wire_open(start->fabric, self.rank, job->synchronous, job->delays ? ~self.seed : 0);
    for (int rank = 0; rank < self.size; rank++)
        self.world.ranks[rank] = rank;
    layout_place(&job->layout, job->machine, self.size, job->seed, self.places);
    fill_params(&self);
    start->body(&self);
    wire_close(self.world.wire);
    return NULL;
}

static void run_threads(const struct start *first)
{
    struct start starts[MOST_RANKS];
    pthread_t threads[MOST_RANKS];
    int count = first->job->ranks;
    for (int rank = 0; rank < count; rank++) {
        starts[rank] = *first;
        starts[rank].rank = rank;
        REQUIRE(pthread_create(&threads[rank], NULL, run_rank, &starts[rank]) == 0, "cannot start a thread");
    }
    for (int rank = 0; rank < count; rank++)
        pthread_join(threads[rank], NULL);
}

static pid_t spawn(struct start start)
{
    pid_t launcher = getpid(), pid = fork();
    REQUIRE(pid >= 0, "cannot fork");
    if (pid > 0)
        return pid;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    REQUIRE(getppid() == launcher, "the launcher has gone");
    if (start.job->layout.binding != BIND_NONE)
        setenv("HWLOC_SYNTHETIC", machine_description(start.job->machine), 1);
    if (start.job->threads)
        run_threads(&start);
    else
        run_rank(&start);
    exit(0);
}

static int reap(const struct job *job, pid_t *pids, int count)
{
    int running = 0;
    for (int rank = 0, status; rank < count; rank++) {
        if (pids[rank] && waitpid(pids[rank], &status, WNOHANG) == pids[rank]) {
            pids[rank] = 0;
            bool planned = rank < 64 && job->may_die >> rank & 1 && WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL;
            REQUIRE(status == 0 || planned, "process %d of %d ended with wait status %#x (seed %llu)", rank, count,
                    status, (unsigned long long)job->seed);
        }
        running += pids[rank] != 0;
    }
    return running;
}

void job_run(const struct job *job, rank_body *body)
{
    struct fabric *fabric = fabric_create(job->ranks);
    pid_t pids[MOST_RANKS] = {0};
    int count = job->threads ? 1 : job->ranks;
    unsigned limit_s = job->limit_s ? job->limit_s : JOB_LIMIT_S;
    double deadline = seconds_now() + limit_s;
    fflush(NULL);
    for (int rank = 0; rank < count; rank++)
        pids[rank] = spawn((struct start){job, body, fabric, rank});
    while (reap(job, pids, count) > 0) {
        REQUIRE(seconds_now() < deadline, "the job still runs after %u s (seed %llu)", limit_s,
                (unsigned long long)job->seed);
        if (job->watch)
            job->watch(job, pids);
        usleep(1000);
    }
    fabric_destroy(fabric);
}

lmcoll_team *rank_join(struct rank *self)
{
    lmcoll_team *team = NULL;
    MUST(lmcoll_team_create(&self->params, &team));
    if (!self->job->has_modules)
        layout_check(team, self->places, self->world.ranks, self->size);
    return team;
}

lmcoll_team *rank_subteam(struct rank *self, lmcoll_team *world, const int *ranks, int size)
{
    struct circle circle = {.wire = self->world.wire, .size = size, .channel = self->world.channel};
    memcpy(circle.ranks, ranks, (size_t)size * sizeof *ranks);
    lmcoll_bootstrap bootstrap = circle_bootstrap(&circle);
    lmcoll_team *team = NULL;
    MUST(lmcoll_team_create_subset(world, ranks, size, &bootstrap, &team));
    if (!self->job->has_modules)
        layout_check(team, self->places, ranks, size);
    return team;
}

void rank_meet(struct rank *self)
{
    char own = 0, all[MOST_RANKS];
    circle_allgather(&self->world, &own, all, 1);
}
