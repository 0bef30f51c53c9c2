/* What only TCP meets: its option, strangers at its port, and a process with no descriptor left. */
#include "tests/coll/harness/cases.h"
#include "tests/coll/harness/usage.h"

#include "net/net.h"
#include "net/protocol/wire.h"
#include <dlfcn.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/resource.h>

static struct shared {
    atomic_int stage, finished;
    struct sockaddr_in port;
} * shared;

static void run_on_own_nodes(struct job job, rank_body *body)
{
    shared = job_share(sizeof *shared);
    set_option("LMNGR_TRANSPORTS", "shm,tcp");
    job.layout.nodes = "1";
    job.limit_s = 90;
    job_run(&job, body);
}

static void try_options(struct rank *self)
{
    static const char *const typed[] = {"lo", " LO ", "'lo'", "\"lo\"\r", "lo,", "lo; lo"};
    for (size_t i = 0; i < COUNT(typed); i++) {
        set_option("LMNGR_TCP_INTERFACES", typed[i]);
        lmcoll_team *team = rank_join(self);
        require_note(team, "tcp: rail 0, lo (127.0.0.1)", true);
        require_note(team, "tcp: rail 1", i + 1 == COUNT(typed));
        MUST(lmcoll_team_destroy(team));
    }
    lmcoll_team *team = NULL;
    set_option("LMNGR_TCP_INTERFACES", self->rank == 1 ? "lo,eth99" : "lo");
    MUST_FAIL(lmcoll_team_create(&self->params, &team), LMNGR_ERR_ARG, "no interface \"eth99\" has an IP address");
    set_option("LMNGR_TCP_INTERFACES", "lo,lo,lo,lo,lo,lo,lo,lo,lo");
    MUST_FAIL(lmcoll_team_create(&self->params, &team), LMNGR_ERR_ARG, "more than 8");

    /* Two ranks use as many rails as both have. */
    self->params.interfaces = self->rank ? "lo,lo,lo" : "lo,lo";
    run_mix(self, rank_join(self), 8, MIB);
}

static void the_option_is_read_as_typed_and_a_wrong_one_is_explained(void)
{
    run_on_own_nodes((struct job){.ranks = 2}, try_options);
}

static void join_by_default(struct rank *self)
{
    set_option("LMNGR_TRANSPORTS", NULL);
    self->params.p2p = NULL;
    MUST(lmcoll_team_destroy(rank_join(self)));
    struct usage usage = usage_now();
    lmcoll_team *team = rank_join(self);
    require_note(team, "tcp: rail 0", true);
    run_mix(self, team, 4, 300000);
    usage_require_released(&usage);
    REQUIRE(!dlopen("libfabric.so.1", RTLD_LAZY | RTLD_NOLOAD) && !dlopen("libibverbs.so.1", RTLD_LAZY | RTLD_NOLOAD),
            "a library for RDMA was loaded");
}

static void it_is_the_default_and_loads_and_leaves_nothing(void)
{
    run_on_own_nodes((struct job){.ranks = 2, .has_modules = true}, join_by_default);
}

static size_t count_sockets(void)
{
    size_t count = 0;
    struct sockaddr_in at = {0};
    for (int fd = 3; fd < 1024; fd++)
        count += getsockname(fd, (struct sockaddr *)&at, &(socklen_t){sizeof at}) == 0 && at.sin_family != AF_UNIX;
    return count;
}

static void join_under_a_host(struct rank *self)
{
    set_option("LMNGR_TRANSPORTS", NULL);
    self->params.flags = LMCOLL_TEAM_WATCHED;
    size_t before = count_sockets();
    lmcoll_team *team = rank_join(self);
    run_each(team, self->rank, self->size, 100, 1);
    REQUIRE(count_sockets() == before, "a socket was opened");
    MUST(lmcoll_team_destroy(team));
}

static void under_a_host_no_socket_is_opened(void)
{
    run_on_own_nodes((struct job){.ranks = 2}, join_under_a_host);
}

static void talk_to_the_left(struct rank *self)
{
    lmcoll_team *team = rank_join(self);
    const int left = (self->rank + self->size - 1) % self->size, right = (self->rank + 1) % self->size;
    int got = -1;
    const lmcoll_neighbors ring = {1, 1, &right, &left};
    MUST(lmcoll_run(team, &(lmcoll_args){.struct_size = sizeof(lmcoll_args),
                                         .collective = LMCOLL_NEIGHBOR_ALLTOALLV,
                                         .send = &self->rank,
                                         .recv = &got,
                                         .type = LMCOLL_INT32,
                                         .send_counts = &(size_t){1},
                                         .send_displs = &(ptrdiff_t){0},
                                         .recv_counts = &(size_t){1},
                                         .recv_displs = &(ptrdiff_t){0},
                                         .neighbors = &ring}));
    /* Two listeners, and two peers, to each of which both ends may have called. */
    REQUIRE(got == right && count_sockets() <= 2 + 2 * 2, "%zu sockets are open", count_sockets());
    rank_meet(self);
    MUST(lmcoll_team_destroy(team));
}

static void only_ranks_that_talk_are_connected(void)
{
    run_on_own_nodes((struct job){.ranks = 10}, talk_to_the_left);
}

/* ---- Strangers ---- */

static void find_own_port(void)
{
    for (int fd = 0; fd < 1024; fd++) {
        int listens = 0;
        struct sockaddr_in at = {0};
        if (getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &(socklen_t){sizeof listens}) == 0 && listens &&
            getsockname(fd, (struct sockaddr *)&at, &(socklen_t){sizeof at}) == 0 && at.sin_family == AF_INET)
            shared->port = at;
    }
    REQUIRE(shared->port.sin_addr.s_addr == htonl(INADDR_LOOPBACK), "no port listens on loopback");
}

static int call_rank_0(const void *bytes, size_t len)
{
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    REQUIRE(connect(fd, (const struct sockaddr *)&shared->port, sizeof shared->port) == 0, "cannot connect");
    REQUIRE(send(fd, bytes, len, MSG_NOSIGNAL) == (ssize_t)len, "cannot send");
    return fd;
}

/* All that comes before the end is zeros, but for the front of a frame. */
static void await_closing(int fd)
{
    char answer[1024] = "";
    size_t len = 0;
    for (ssize_t got = 1; got > 0; len += got > 0 ? (size_t)got : 0) {
        REQUIRE(poll(&(struct pollfd){fd, POLLIN, 0}, 1, 60000) == 1, "a stranger's connection stays open");
        got = recv(fd, answer + len, sizeof answer - len, 0);
    }
    for (size_t i = sizeof(struct net_wire); i < len; i++)
        REQUIRE(answer[i] == 0, "a stranger was told something");
    close(fd);
}

static void knock(const struct job *job, const pid_t *pids)
{
    static const char request[] = "GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n";
    const struct {
        struct net_wire wire;
        char header[sizeof(struct net_greeting)];
    } guess = {{.kind = NET_HELLO, .header_len = sizeof(struct net_greeting)}, "a wrong proof"},
      data = {{.kind = NET_DATA, .header_len = 16, .number = NET_FIRST_NUMBER}, "unproven"};
    int stalled[100];
    (void)job;
    if (shared->stage != 1)
        return;
    char folder[64];
    snprintf(folder, sizeof folder, "/proc/%d/fd", pids[0]);
    size_t before = count_entries(folder);
    for (int i = 0; i < 100; i++) {
        close(call_rank_0("", 0));
        await_closing(call_rank_0(request, sizeof request - 1));
        await_closing(call_rank_0(&guess, sizeof guess));
        await_closing(call_rank_0(&data, sizeof data));
        stalled[i] = call_rank_0(&guess, (size_t)i % 2);
        REQUIRE(count_entries(folder) <= before + 2 * 16 + 2, "strangers hold %zu", count_entries(folder) - before);
    }
    for (int i = 0; i < 100; i++)
        await_closing(stalled[i]);
    REQUIRE(count_entries(folder) <= before, "%zu descriptors have leaked", count_entries(folder) - before);
    shared->stage = 2;
}

static void work_beside_strangers(struct rank *self)
{
    lmcoll_team *team = rank_join(self);
    if (self->rank == 0) {
        find_own_port();
        shared->stage = 1;
    }
    for (int stage = 0; stage < 2; usleep(20000)) {
        run_each(team, self->rank, self->size, 100, 1);
        stage = shared->stage;
        MUST(lmcoll_bcast(team, &stage, sizeof stage, 0));
    }
    MUST(lmcoll_team_destroy(team));
}

static void strangers_learn_nothing_and_are_bounded_and_closed(void)
{
    run_on_own_nodes((struct job){.ranks = 2, .watch = knock}, work_beside_strangers);
}

/* ---- No descriptors ---- */

/* By the seed, rank 0 either meets the fault itself or is only called. */
static void run_out_of_descriptors(struct rank *self)
{
    static char out[6][65536], in[6][65536];
    lmcoll_team *team = rank_join(self);
    struct rlimit limit;
    int first_taken = dup(0);
    rank_meet(self);
    if (self->rank == 0) {
        getrlimit(RLIMIT_NOFILE, &limit);
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){64, limit.rlim_max});
        while (dup(0) >= 0)
            continue;
    }
    rank_meet(self);
    if (self->rank == 0 && self->job->seed)
        await_count(&shared->finished, self->size - 1);
    lmngr_status status = lmcoll_alltoall(team, out, in, sizeof *out);
    if (self->rank == 0 && !self->job->seed)
        MUST_FAIL(status, LMNGR_ERR_LIMIT, "ulimit -n");
    else if (self->rank > 0)
        MUST_FAIL(status, LMNGR_ERR_PEER, "rank 0 gave up after an error of its own");
    REQUIRE(status < 0 && strstr(lmngr_last_error(), "ulimit -n"), "%s", lmngr_last_error());
    shared->finished++;
    await_count(&shared->finished, self->size);
    MUST(lmcoll_team_destroy(team));
    if (self->rank == 0)
        setrlimit(RLIMIT_NOFILE, &limit);
    close(first_taken);
}

static void every_rank_names_the_one_without_descriptors(void)
{
    for (uint64_t stays_away = 0; stays_away < 2; stays_away++)
        run_on_own_nodes((struct job){.ranks = 6, .seed = stays_away}, run_out_of_descriptors);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {CASE(the_option_is_read_as_typed_and_a_wrong_one_is_explained),
                                             CASE(it_is_the_default_and_loads_and_leaves_nothing),
                                             CASE(under_a_host_no_socket_is_opened),
                                             CASE(only_ranks_that_talk_are_connected),
                                             CASE(strangers_learn_nothing_and_are_bounded_and_closed),
                                             CASE(every_rank_names_the_one_without_descriptors)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
