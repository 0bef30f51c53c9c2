/* Times collectives between two hosts of its own while one of two TCP rails is cut or slow, and an idle agent. */
#include "hosts.h"

#include <lmngr/coll.h>
#include <lmngr/transfer.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { CUTS = 21, TURNS = 15, PEERS = 100, LONGEST = 16 << 20 };

static const char usage[] = "Usage: lmnet-bench COMMAND\n"
                            "  stall    the longest allreduce after one of two rails is cut\n"
                            "  slow     two rails, of which one is ten times slower, beside the fast one alone\n"
                            "  healthy  two healthy rails beside one, for calls too short to be striped\n"
                            "  idle     the processor time of an agent that has 100 peers and nothing to do\n";

static int rank, line; /* the socket to the other rank */
static char *data;

static void require(lmngr_status status)
{
    if (status == LMNGR_OK)
        return;
    fprintf(stderr, "lmnet-bench: %s\n", lmngr_last_error());
    exit(1);
}

static double seconds(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static int by_value(const void *left, const void *right)
{
    return (*(const double *)left > *(const double *)right) - (*(const double *)left < *(const double *)right);
}

static double median(double *values, size_t count)
{
    qsort(values, count, sizeof *values, by_value);
    return values[count / 2];
}

static pid_t start_child(void)
{
    fflush(NULL);
    pid_t child = fork();
    if (child == 0)
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    return child;
}

/* ---- Two ranks ---- */

static lmngr_status allgather(void *arg, const void *own, void *all, size_t len, void **request)
{
    (void)arg, (void)request;
    memcpy((char *)all + (size_t)rank * len, own, len);
    return send(line, own, len, 0) == (ssize_t)len &&
                   recv(line, (char *)all + (size_t)!rank * len, len, MSG_WAITALL) == (ssize_t)len
               ? LMNGR_OK
               : LMNGR_ERR_PEER;
}

static lmngr_status never_pending(void *arg, void *request)
{
    (void)arg, (void)request;
    return LMNGR_ERR_STATE;
}

static lmcoll_team *join(const char *interfaces)
{
    const lmcoll_bootstrap bootstrap = {sizeof bootstrap, NULL, allgather, never_pending};
    const lmcoll_team_params params = {
        .struct_size = sizeof params, .rank = rank, .size = 2, .bootstrap = &bootstrap, .interfaces = interfaces};
    lmcoll_team *team;
    require(lmcoll_team_create(&params, &team));
    return team;
}

static double time_allreduces(lmcoll_team *team, size_t len, int count)
{
    double began = seconds(CLOCK_MONOTONIC);
    for (int i = 0; i < count; i++)
        require(lmcoll_allreduce(team, LMCOLL_IN_PLACE, data, len / 4, LMCOLL_INT32, LMCOLL_SUM));
    return (seconds(CLOCK_MONOTONIC) - began) / count;
}

/* Rank 0's longest call in so many seconds. */
static double longest_call(lmcoll_team *team, double span)
{
    double longest = 0, end = seconds(CLOCK_MONOTONIC) + span;
    for (int goes_on = 1; goes_on;) {
        double began = seconds(CLOCK_MONOTONIC);
        time_allreduces(team, 2 << 20, 1);
        goes_on = began < end;
        require(lmcoll_bcast(team, &goes_on, sizeof goes_on, 0));
        double took = seconds(CLOCK_MONOTONIC) - began;
        longest = took > longest ? took : longest;
    }
    return longest;
}

static void time_stalls(void)
{
    lmcoll_team *team = join("wire0,wire1");
    for (enum cut cut = CUT_LINK; cut <= CUT_SILENTLY; cut++) {
        double stalls[CUTS];
        for (int i = 0; i < CUTS; i++) {
            longest_call(team, 0.7);
            pid_t cutter = rank == 0 ? start_child() : -1;
            if (cutter == 0) {
                hosts_cut(i % 2, cut);
                _exit(0);
            }
            stalls[i] = longest_call(team, 0.25);
            if (rank == 0 && waitpid(cutter, NULL, 0) == cutter)
                hosts_mend(i % 2, cut);
        }
        double middle = median(stalls, CUTS);
        if (rank == 0)
            printf("%s: the stall's median is %.0f ms, from %.0f to %.0f, in %d cuts\n",
                   cut == CUT_LINK ? "link down" : "silent loss", middle * 1e3, stalls[0] * 1e3, stalls[CUTS - 1] * 1e3,
                   CUTS);
    }
    require(lmcoll_team_destroy(team));
}

/* The two teams take turns, and each turn gives one ratio. */
static void compare_rails(const size_t *lengths, size_t count)
{
    lmcoll_team *teams[] = {join("wire0"), join("wire0,wire1")};
    for (const size_t *len = lengths; len < lengths + count; len++) {
        double times[2][TURNS], ratios[TURNS];
        int calls = 1 + (int)((8 << 20) / (*len + 8192));
        for (int turn = -2; turn < TURNS; turn++) {
            double one = time_allreduces(teams[0], *len, calls), two = time_allreduces(teams[1], *len, calls);
            if (turn >= 0)
                times[0][turn] = one, times[1][turn] = two, ratios[turn] = one / two;
        }
        if (rank == 0)
            printf("allreduce of %8zu bytes: one rail %9.1f us, two %9.1f us, speed-up %.2f\n", *len,
                   median(times[0], TURNS) * 1e6, median(times[1], TURNS) * 1e6, median(ratios, TURNS));
    }
    for (int i = 0; i < 2; i++)
        require(lmcoll_team_destroy(teams[i]));
}

static void time_slow_rail(void)
{
    hosts_run(rank, "tc qdisc add dev wire0 root tbf rate 4gbit burst 128k latency 20ms && "
                    "tc qdisc add dev wire1 root tbf rate 400mbit burst 64k latency 50ms");
    compare_rails((size_t[]){8, 64 << 10, 1 << 20, 4 << 20, LONGEST}, 5);
}

static void time_healthy_rails(void)
{
    compare_rails((size_t[]){8, 512, 4096, 16384}, 4);
}

static int run_on_two_hosts(void (*body)(void))
{
    int ends[2], status = 1;
    if (!hosts_create() || socketpair(AF_UNIX, SOCK_STREAM, 0, ends) != 0 || !(data = calloc(1, LONGEST))) {
        perror("lmnet-bench: cannot make two hosts");
        return 1;
    }
    for (int wire = 0; wire < 2; wire++)
        hosts_add_wire(wire, false);
    pid_t other = start_child();
    rank = other == 0;
    line = ends[rank];
    close(ends[!rank]);
    hosts_enter(rank);
    body();
    return rank == 0 && (waitpid(other, &status, 0) != other || status != 0);
}

/* ---- An idle agent ---- */

/* The peers are agents of one other process, and each has sent a notification. */
static int time_idling(void)
{
    lmngr_agent *agent, *other;
    size_t len;
    setenv("LMNGR_TCP_INTERFACES", "lo", 1);
    require(lmngr_agent_create(NULL, &agent));
    const void *address = lmngr_agent_address(agent, &len);
    pid_t child = start_child();
    for (int i = 0; i < PEERS && child == 0; i++) {
        lmngr_peer *peer;
        lmngr_transfer *transfer;
        require(lmngr_agent_create(NULL, &other));
        require(lmngr_agent_connect(other, address, len, 10000, &peer));
        require(lmngr_notify(peer, "hello", 5, &transfer));
    }
    if (child == 0)
        _exit(pause());
    for (int i = 0; i < PEERS; i++)
        require(
            lmngr_agent_notification(agent, 10000, &(lmngr_notification){.struct_size = sizeof(lmngr_notification)}));
    sleep(2);
    double before = seconds(CLOCK_PROCESS_CPUTIME_ID);
    sleep(5);
    printf("an idle agent with %d peers used %.3f%% of a core\n", PEERS,
           (seconds(CLOCK_PROCESS_CPUTIME_ID) - before) / 5 * 100);
    kill(child, SIGKILL);
    return 0;
}

int main(int argc, char **argv)
{
    const char *command = argc == 2 ? argv[1] : "";
    void (*body)(void) = strcmp(command, "stall") == 0     ? time_stalls
                         : strcmp(command, "slow") == 0    ? time_slow_rail
                         : strcmp(command, "healthy") == 0 ? time_healthy_rails
                                                           : NULL;
    setenv("LMNGR_TRANSPORTS", "tcp", 1);
    if (strcmp(command, "idle") == 0)
        return time_idling();
    if (body)
        return run_on_two_hosts(body);
    fputs(usage, stderr);
    return 2;
}
