/* Whatever a rank waits for, its other requests and its host keep moving. Threads may use different teams at once. */
#include "harness/cases.h"

#include <pthread.h>

enum { LONG_LEN = 1500000 };

enum { SECOND_TEAMS_TAGS = 1 << 16 };

static lmcoll_p2p first_teams_p2p;

static lmngr_status send_apart(void *arg, int peer, int tag, const void *data, size_t len, unsigned flags,
                               void **request)
{
    return first_teams_p2p.send(arg, peer, SECOND_TEAMS_TAGS + tag, data, len, flags, request);
}

static lmngr_status receive_apart(void *arg, int peer, int tag, void *data, size_t len, void **request)
{
    return first_teams_p2p.recv(arg, peer, SECOND_TEAMS_TAGS + tag, data, len, request);
}

/* A team that is no subteam needs tags of its own. */
static lmcoll_team *join_again(struct rank *self)
{
    first_teams_p2p = self->p2p;
    self->p2p.send = send_apart;
    self->p2p.recv = receive_apart;
    return rank_join(self);
}

static void run_on_shm_and_p2p(rank_body *body)
{
    job_run(&(struct job){.ranks = 3, .limit_s = 60}, body);
    job_run(&(struct job){.ranks = 3, .layout.nodes = "2,1", .synchronous = true, .limit_s = 60}, body);
}

/* The others go on only once the request, which needs many steps of rank 0, has finished. */
static struct posted owe_the_others(struct rank *self, lmcoll_team *team)
{
    struct posted posted = {0};
    if (self->rank == 0)
        posted = post_trial(team, self, LMCOLL_ALLREDUCE, LONG_LEN);
    rank_meet(self);
    if (self->rank != 0)
        finish_trial(post_trial(team, self, LMCOLL_ALLREDUCE, LONG_LEN));
    return posted;
}

static void settle(struct posted owed)
{
    if (owed.request)
        finish_trial(owed);
}

static void wait_on_other_teams(struct rank *self)
{
    lmcoll_team *world = rank_join(self);
    lmcoll_team *others[2] = {rank_subteam(self, world, self->world.ranks, self->size), join_again(self)};
    for (size_t i = 0; i < 2; i++) {
        struct posted owed = owe_the_others(self, world);
        MUST(lmcoll_barrier(others[i]));
        settle(owed);

        owed = owe_the_others(self, world);
        finish_trial(post_trial(others[i], self, LMCOLL_ALLTOALL, 10000));
        settle(owed);

        owed = owe_the_others(self, world);
        struct posted polled = post_trial(others[i], self, LMCOLL_BARRIER, 0);
        while (lmcoll_request_test(polled.request) == LMNGR_PENDING)
            usleep(20);
        finish_trial(polled);
        settle(owed);
        MUST(lmcoll_team_destroy(others[i]));
    }
    MUST(lmcoll_team_destroy(world));
}

static void requests_move_while_a_rank_waits_on_another_team(void)
{
    run_on_shm_and_p2p(wait_on_other_teams);
}

static void create_while_owing(struct rank *self)
{
    lmcoll_team *world = rank_join(self);
    struct posted owed = owe_the_others(self, world);
    MUST(lmcoll_team_destroy(rank_subteam(self, world, self->world.ranks, self->size)));
    settle(owed);
    MUST(lmcoll_team_destroy(world));
}

static void requests_move_while_a_rank_creates_a_team(void)
{
    run_on_shm_and_p2p(create_while_owing);
}

/* The last destroy waits until the others have taken the broadcast. */
static void destroy_while_owing(struct rank *self)
{
    lmcoll_team *world = rank_join(self), *other = join_again(self);
    struct posted owed = owe_the_others(self, world);
    const struct shape shape = shape_of_bytes(LMCOLL_BCAST, self->size, 8);
    trial_run(other, &shape, self->rank, 1);
    MUST(lmcoll_team_destroy(other));
    settle(owed);
    MUST(lmcoll_team_destroy(world));
}

static void requests_move_while_a_rank_destroys_a_team(void)
{
    run_on_shm_and_p2p(destroy_while_owing);
}

static void post_many(struct rank *self)
{
    enum { REQUESTS = 200 };
    lmcoll_team *team = rank_join(self);
    struct posted posted[REQUESTS];
    for (size_t i = 0; i < REQUESTS; i++)
        posted[i] = post_trial(team, self, (lmcoll_collective)(i % COLLECTIVES), i * i);
    MUST(lmcoll_request_wait(posted[REQUESTS - 1].request));
    for (size_t i = 0; i < REQUESTS; i++) {
        MUST(lmcoll_request_test(posted[i].request));
        finish_trial(posted[i]);
    }
    MUST(lmcoll_team_destroy(team));
}

static void many_requests_finish_in_order(void)
{
    run_on_shm_and_p2p(post_many);
}

/* Rank 0 has a long receive posted with its host, and the sender enters the barrier only when its send is done. */
static void wait_with_host_traffic(struct rank *self)
{
    enum { HOSTS_OWN_TAG = 1 << 20 };
    self->params.progress = wire_progress;
    self->params.progress_arg = self->world.wire;
    lmcoll_team *team = rank_join(self);
    const lmcoll_p2p *host = &self->p2p;
    uint8_t *data = allocate(LONG_LEN, 1);
    void *request = NULL;
    lmngr_status status = self->rank == 0   ? host->recv(host->arg, 1, HOSTS_OWN_TAG, data, LONG_LEN, &request)
                          : self->rank == 1 ? host->send(host->arg, 0, HOSTS_OWN_TAG, data, LONG_LEN, 0, &request)
                                            : LMNGR_OK;
    if (self->rank == 0)
        MUST(lmcoll_barrier(team));
    for (; status == LMNGR_PENDING; usleep(20))
        status = host->test(host->arg, request);
    if (self->rank != 0)
        MUST(lmcoll_barrier(team));
    free(data);
    MUST(lmcoll_team_destroy(team));
}

static void the_hosts_traffic_moves_during_a_wait(void)
{
    run_on_shm_and_p2p(wait_with_host_traffic);
    set_option("LMNGR_WAIT", "sleep");
    run_on_shm_and_p2p(wait_with_host_traffic);
}

enum { THREADS = 3 };

struct worker {
    pthread_t thread;
    struct rank self;
    struct job job;
    lmcoll_team *parent;
};

/* Each thread makes its team while the others, and the parent's, are in use. */
static void *work(void *arg)
{
    struct worker *worker = arg;
    struct rank *self = &worker->self;
    current_rank = self->rank;
    run_mix(self, rank_subteam(self, worker->parent, self->world.ranks, self->size), 25, 200000);
    return NULL;
}

static void work_in_threads(struct rank *self)
{
    lmcoll_team *world = rank_join(self);
    struct worker workers[THREADS];
    for (int i = 0; i < THREADS; i++) {
        struct worker *worker = &workers[i];
        *worker = (struct worker){.self = *self, .job = *self->job, .parent = world};
        worker->job.seed += (uint64_t)i + 1;
        worker->self.job = &worker->job;
        worker->self.world.channel = i + 1;
        REQUIRE(pthread_create(&worker->thread, NULL, work, worker) == 0, "cannot start a thread");
    }
    run_each(world, self->rank, self->size, 30000, 2);
    for (int i = 0; i < THREADS; i++)
        pthread_join(workers[i].thread, NULL);
    MUST(lmcoll_team_destroy(world));
}

static void threads_use_different_teams_at_once(void)
{
    set_option("LMNGR_LIST_SIZE", "4");
    job_run(&(struct job){.ranks = 2, .seed = 10}, work_in_threads);
    job_run(&(struct job){.ranks = 3, .layout.nodes = "2,1", .seed = 20}, work_in_threads);
    set_option("LMNGR_SHM_COPY", "staged");
    job_run(&(struct job){.ranks = 2, .seed = 30}, work_in_threads);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {CASE(requests_move_while_a_rank_waits_on_another_team),
                                             CASE(requests_move_while_a_rank_creates_a_team),
                                             CASE(requests_move_while_a_rank_destroys_a_team),
                                             CASE(many_requests_finish_in_order),
                                             CASE(the_hosts_traffic_moves_during_a_wait),
                                             CASE(threads_use_different_teams_at_once)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
