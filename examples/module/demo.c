/* Starts the switch and six ranks, which pretend to be on three nodes. Nothing in a rank knows of the module.
 *
 *     cmake -S . -B build && cmake --build build && LMNGR_MODULES=build/libswitch.so build/switch-demo
 */
#include "switch.h"
#include <errno.h>
#include <lmngr/coll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

enum { RANKS = 6, RANKS_PER_NODE = 2, STEPS = 100, COUNT = 1000 };

/* The program's own network: a socket between each two ranks. It is enough for one team's short messages. */
static int sockets[RANKS][RANKS], rank;
static struct receive {
    int socket;
    void *data;
    size_t len;
} receives[RANKS];

static lmngr_status send_to(void *arg, int peer, int tag, const void *data, size_t len, unsigned flags, void **request)
{
    (void)arg, (void)tag, (void)flags, (void)request;
    return send(sockets[rank][peer], data, len, MSG_NOSIGNAL) < 0 ? LMNGR_ERR_SYSTEM : LMNGR_OK;
}

static lmngr_status receive_from(void *arg, int peer, int tag, void *data, size_t len, void **request)
{
    (void)arg, (void)tag;
    receives[peer] = (struct receive){sockets[rank][peer], data, len};
    *request = &receives[peer];
    return LMNGR_PENDING;
}

static lmngr_status test(void *arg, void *request)
{
    (void)arg;
    const struct receive *receive = request;
    ssize_t len = recv(receive->socket, receive->data, receive->len, MSG_DONTWAIT);
    return len > 0 ? LMNGR_OK : len < 0 && errno == EAGAIN ? LMNGR_PENDING : LMNGR_ERR_PEER;
}

static lmngr_status allgather(void *arg, const void *own, void *all, size_t len, void **request)
{
    memcpy((char *)all + (size_t)rank * len, own, len);
    for (int peer = 0; peer < RANKS; peer++)
        if (peer != rank && send_to(arg, peer, 0, own, len, 0, request) != LMNGR_OK)
            return LMNGR_ERR_SYSTEM;
    for (int peer = 0; peer < RANKS; peer++)
        if (peer != rank && recv(sockets[rank][peer], (char *)all + (size_t)peer * len, len, 0) <= 0)
            return LMNGR_ERR_PEER;
    return LMNGR_OK;
}

static void require(int condition, const char *what)
{
    if (!condition) {
        fprintf(stderr, "%s\n", what);
        exit(1);
    }
}

static void check(lmngr_status status)
{
    require(status == LMNGR_OK, lmngr_last_error());
}

static void run_rank(void)
{
    const char node[] = {(char)('a' + rank / RANKS_PER_NODE), '\0'};
    lmcoll_bootstrap bootstrap = {.struct_size = sizeof bootstrap, .allgather_start = allgather};
    lmcoll_p2p p2p = {.struct_size = sizeof p2p, .send = send_to, .recv = receive_from, .test = test};
    lmcoll_team_params params = {.struct_size = sizeof params,
                                 .rank = rank,
                                 .size = RANKS,
                                 .bootstrap = &bootstrap,
                                 .p2p = &p2p,
                                 .node_id = node,
                                 .timeout_ms = 60000};
    lmcoll_team *team;
    check(lmcoll_team_create(&params, &team));

    for (int step = 0; step < STEPS; step++) {
        double values[COUNT];
        for (int i = 0; i < COUNT; i++)
            values[i] = step * rank + i;
        check(lmcoll_allreduce(team, LMCOLL_IN_PLACE, values, COUNT, LMCOLL_DOUBLE, LMCOLL_SUM));
        for (int i = 0; i < COUNT; i++)
            require(2 * values[i] == RANKS * (step * (RANKS - 1) + 2 * i), "a sum is wrong");
    }

    /* The switch has no MAX, so lmngr does this one itself. */
    double last = rank;
    check(lmcoll_allreduce(team, LMCOLL_IN_PLACE, &last, 1, LMCOLL_DOUBLE, LMCOLL_MAX));
    require(last == RANKS - 1, "the maximum is wrong");

    lmcoll_team_info info = {.struct_size = sizeof info};
    check(lmcoll_team_query(team, &info));
    if (rank == 0)
        printf("%d sums on %d nodes through %s\n%s", STEPS, info.nodes, info.transports, info.notes);
    check(lmcoll_team_destroy(team));
}

/* As fork(), but the child ends with this process. */
static pid_t spawn(void)
{
    pid_t pid = fork();
    require(pid >= 0, "cannot fork");
    if (pid == 0)
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    return pid;
}

static pid_t start_switch(const struct sockaddr_un *address)
{
    int listener = socket(AF_UNIX, SOCK_SEQPACKET, 0);
    require(bind(listener, (const struct sockaddr *)address, sizeof *address) == 0 && listen(listener, SOMAXCONN) == 0,
            "cannot listen on the switch's socket");
    setenv("SWITCH_SOCKET", address->sun_path, 1);
    pid_t pid = spawn();
    if (pid == 0)
        switch_serve(listener);
    close(listener);
    return pid;
}

int main(void)
{
    /* Whoever reaches the switch reaches the ranks' pools, so its folder is private. */
    char folder[] = "/tmp/switch-XXXXXX";
    require(mkdtemp(folder) != NULL, "cannot make a folder in /tmp");
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s/socket", folder);
    pid_t device = start_switch(&address);

    for (int a = 0, pair[2]; a < RANKS; a++) {
        for (int b = 0; b < a; b++) {
            require(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, pair) == 0, "cannot make a socket");
            sockets[a][b] = pair[0];
            sockets[b][a] = pair[1];
        }
    }
    for (rank = 0; rank < RANKS; rank++) {
        if (spawn() == 0) {
            run_rank();
            return 0;
        }
    }
    int succeeded = 0;
    for (int status; succeeded < RANKS && wait(&status) > 0 && status == 0;)
        succeeded++;
    kill(device, SIGKILL);
    unlink(address.sun_path);
    rmdir(folder);
    return succeeded == RANKS ? 0 : 1;
}
