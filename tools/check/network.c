/* Shows what lmngr chooses between the nodes, and tries each RDMA rail alone between each node and the next. */
#include "lmngr/core/process.h"
#include "tools/check/check.h"
#include <glob.h>
#include <lmngr/coll.h>
#include <math.h>
#include <unistd.h>

enum { MOST_RAILS = 16, NAME_BYTES = 80, SHORT_CALLS = 20, LONG_CALLS = 3, LONG_COUNT = 1 << 18 };

struct rails {
    int count;
    char node[NAME_BYTES], names[MOST_RAILS][NAME_BYTES];
};

/* From a node to the next. */
struct result {
    double short_seconds, long_seconds;
    char error[LMI_ERROR_BYTES]; /* empty if it worked */
};

/* NULL gives an empty text. */
static char *copy(const char *text)
{
    size_t len = text ? strlen(text) : 0;
    return memcpy(allocate(len), text ? text : "", len);
}

/* ---- A team on the host's communicator ---- */

static lmngr_status gather(void *comm, const void *send, void *recv, size_t len, void **request)
{
    (void)request;
    int error = host.Allgather(send, (int)len, MPI_BYTE, recv, (int)len, MPI_BYTE, *(MPI_Comm *)comm);
    return error == MPI_SUCCESS ? LMNGR_OK : LMNGR_ERR_SYSTEM;
}

struct message {
    MPI_Request handle;
    bool is_receive;
};

static lmngr_status test(void *comm, void *request)
{
    (void)comm;
    struct message *message = request;
    int done = 0, error = host.Test(&message->handle, &done, MPI_STATUS_IGNORE);
    if (error == MPI_SUCCESS && !done)
        return LMNGR_PENDING;
    free(message);
    return error == MPI_SUCCESS ? LMNGR_OK : LMNGR_ERR_SYSTEM;
}

static lmngr_status start_send(void *comm, int peer, int tag, const void *data, size_t len, unsigned flags,
                               void **request)
{
    (void)flags;
    struct message *message = *request = allocate(sizeof *message);
    MPI_Isend(data, (int)len, MPI_BYTE, peer, tag, *(MPI_Comm *)comm, &message->handle);
    return test(comm, message);
}

static lmngr_status start_receive(void *comm, int peer, int tag, void *data, size_t len, void **request)
{
    struct message *message = *request = allocate(sizeof *message);
    message->is_receive = true;
    MPI_Irecv(data, (int)len, MPI_BYTE, peer, tag, *(MPI_Comm *)comm, &message->handle);
    return test(comm, message);
}

static void cancel(void *comm, void *request)
{
    (void)comm;
    struct message *message = request;
    if (message->is_receive) {
        MPI_Cancel(&message->handle);
        host.Wait(&message->handle, MPI_STATUS_IGNORE);
    } else {
        MPI_Request_free(&message->handle);
    }
    free(message);
}

static lmngr_status create_team(MPI_Comm *comm, lmcoll_team **team)
{
    lmcoll_bootstrap bootstrap = {sizeof bootstrap, comm, gather, test};
    lmcoll_p2p p2p = {.struct_size = sizeof p2p,
                      .arg = comm,
                      .send = start_send,
                      .recv = start_receive,
                      .test = test,
                      .cancel = cancel,
                      .flags = LMCOLL_P2P_QUEUES_SENDS};
    lmcoll_team_params params = {
        .struct_size = sizeof params, .bootstrap = &bootstrap, .p2p = &p2p, .flags = LMCOLL_TEAM_NO_THREAD};
    MPI_Comm_rank(*comm, &params.rank);
    MPI_Comm_size(*comm, &params.size);
    return lmcoll_team_create(&params, team);
}

/* Gives the team's notes, to be freed. */
static char *show_choice(void)
{
    static const char remedy[] = "follow the message; lmngr-info shows a node's devices, limits and options";
    lmcoll_team *team = NULL;
    lmcoll_team_info info = {.struct_size = sizeof info, .notes = ""};
    MPI_Comm comm;
    step("run it again with LMNGR_TRANSPORTS=shm,p2p", "connecting the ranks");
    host.Comm_dup(MPI_COMM_WORLD, &comm);
    if (create_team(&comm, &team) != LMNGR_OK || lmcoll_team_query(team, &info) != LMNGR_OK)
        failed(remedy, "lmngr cannot connect the ranks: %s", lmngr_last_error());
    else if (rank == 0)
        printf("transports: %s\n%s", info.transports, info.notes);
    char *notes = copy(info.notes);
    if (team)
        lmcoll_team_destroy(team);
    host.Comm_free(&comm);
    return notes;
}

/* ---- One rail ---- */

/* The best time of a call. */
static double time_sums(lmcoll_team *team, uint32_t *values, size_t count, int calls, struct result *result)
{
    double best = INFINITY;
    for (int call = 0; call < calls && !*result->error; call++) {
        for (size_t i = 0; i < count; i++)
            values[i] = (uint32_t)i + (uint32_t)call;
        double began = MPI_Wtime();
        if (lmcoll_allreduce(team, LMCOLL_IN_PLACE, values, count, LMCOLL_UINT32, LMCOLL_SUM) != LMNGR_OK)
            snprintf(result->error, sizeof result->error, "%s", lmngr_last_error());
        best = fmin(best, MPI_Wtime() - began);
        for (size_t i = 0; i < count && !*result->error; i++)
            if (values[i] != 2 * ((uint32_t)i + (uint32_t)call))
                snprintf(result->error, sizeof result->error, "data arrived corrupt");
    }
    return best;
}

static struct result try_pair(MPI_Comm *pair)
{
    struct result result = {0};
    lmcoll_team *team;
    if (create_team(pair, &team) != LMNGR_OK) {
        snprintf(result.error, sizeof result.error, "%s", lmngr_last_error());
        return result;
    }
    uint32_t *values = allocate(LONG_COUNT * sizeof *values);
    result.short_seconds = time_sums(team, values, 2, SHORT_CALLS, &result);
    result.long_seconds = time_sums(team, values, LONG_COUNT, LONG_CALLS, &result);
    lmcoll_team_destroy(team);
    free(values);
    return result;
}

/* Even nodes try the next, then odd ones, and then the last tries the first. */
static struct result try_neighbours(const struct rails *all, int rail)
{
    struct result result = {0};
    int node;
    MPI_Comm_rank(leaders, &node);
    for (int turn = 0; turn < (nodes > 2 ? 3 : 1); turn++) {
        int first = turn == 2 ? (node == 0 || node == nodes - 1 ? nodes - 1 : -1) : node - (node + turn) % 2;
        int second = (first + 1) % nodes;
        bool takes_part = first >= 0 && (turn == 2 || second) && rail < all[first].count && rail < all[second].count;
        MPI_Comm pair;
        host.Comm_split(leaders, takes_part ? first : MPI_UNDEFINED, node != first, &pair);
        if (takes_part) {
            struct result tried = try_pair(&pair);
            result = node == first ? tried : result;
            host.Comm_free(&pair);
        }
    }
    return result;
}

static void report_rail(const struct rails *all, int rail, const struct result *results, const char *notes)
{
    static const char remedy[] = "check the port, cable and addresses on both nodes (ibv_devinfo, ibv_rc_pingpong), or "
                                 "name the other rails in LMNGR_VERBS_DEVICES";
    const char *name = all[0].names[rail];
    bool verbs_came_up = strstr(notes, "verbs: rail ") || strstr(notes, "in the trial");
    bool matters = !verbs_came_up || strstr(notes, name);
    int broken = 0, worked = 0, slowest = -1;
    double fastest = INFINITY, latency = 0;
    for (int node = 0; node < nodes; node++) {
        const struct result *it = &results[node];
        const struct rails *next = &all[(node + 1) % nodes];
        broken += *it->error != '\0';
        if (*it->error && matters)
            failed(remedy, "rail %s of %s does not reach %s of %s, which are ranks 0 and 1 in: %s",
                   all[node].names[rail], all[node].node, next->names[rail], next->node, it->error);
        if (*it->error || it->long_seconds == 0)
            continue;
        worked++;
        slowest = slowest < 0 || it->long_seconds > results[slowest].long_seconds ? node : slowest;
        fastest = fmin(fastest, it->long_seconds);
        latency = fmax(latency, it->short_seconds);
    }
    printf("rail %s works between %d of %d pairs of nodes", name, worked, worked + broken);
    if (slowest >= 0)
        printf("; allreduce of 8 bytes up to %.1f us, of 1M %.0f to %.0f us, slowest from %s", latency * 1e6,
               fastest * 1e6, results[slowest].long_seconds * 1e6, all[slowest].node);
    puts(broken && !matters ? "; lmngr does not use it" : "");
}

/* ---- All rails ---- */

/* Copies the item of a list with commas, and gives whether there is one. */
static bool list_item(const char *list, int index, char item[NAME_BYTES])
{
    for (; index > 0 && list; index--)
        list = strchr(list, ',') ? strchr(list, ',') + 1 : NULL;
    if (!list || !*list)
        return false;
    list += strspn(list, " \t");
    snprintf(item, NAME_BYTES, "%.*s", (int)strcspn(list, ", \t"), list);
    return true;
}

static int by_name(const void *left, const void *right)
{
    return strverscmp(left, right);
}

/* Those that the user names, or else all active ports in the order in which lmngr pairs them. */
static void list_rails(struct rails *rails)
{
    char device[64], port[8], state[32];
    const char *id = lmi_option_text(LMI_OPT_NODE_ID);
    glob_t found;
    gethostname(rails->node, NAME_BYTES / 2);
    snprintf(rails->node + strlen(rails->node), NAME_BYTES / 2, *id ? " (%s)" : "%s", id);
    while (rails->count < MOST_RAILS &&
           list_item(lmi_option_text(LMI_OPT_VERBS_DEVICES), rails->count, rails->names[rails->count]))
        rails->count++;
    if (rails->count > 0 || glob("/sys/class/infiniband/*/ports/*/state", 0, NULL, &found) != 0)
        return;
    for (size_t i = 0; i < found.gl_pathc && rails->count < MOST_RAILS; i++)
        if (lmi_read_text(found.gl_pathv[i], state, sizeof state) && strstr(state, ": ACTIVE") &&
            sscanf(found.gl_pathv[i], "/sys/class/infiniband/%63[^/]/ports/%7[^/]", device, port) == 2)
            snprintf(rails->names[rails->count++], NAME_BYTES, "%s:%s", device, port);
    globfree(&found);
    qsort(rails->names, (size_t)rails->count, NAME_BYTES, by_name);
}

/* Gives the most that any node has. */
static int compare_rails(const struct rails *all)
{
    const struct rails *most = all;
    for (const struct rails *it = all; it < all + nodes; it++)
        most = it->count > most->count ? it : most;
    for (const struct rails *it = all; it < all + nodes; it++)
        if (it->count < most->count)
            failed("bring up the missing port (ibv_devinfo shows it), or name the rest in LMNGR_VERBS_DEVICES",
                   "%s has %d active RDMA ports, and %s has %d", it->node, it->count, most->node, most->count);
    if (rank == 0 && most->count == 0)
        puts("No node has an active RDMA port, so there is no rail to try.");
    return most->count;
}

static void check_rails(const char *notes)
{
    enum { SAVED = 3 };
    static const char *const names[SAVED] = {"LMNGR_VERBS_GID_INDEX", "LMNGR_VERBS_DEVICES", "LMNGR_TRANSPORTS"};
    char *saved[SAVED], gid[NAME_BYTES];
    struct rails own = {0}, *all = allocate((leaders == MPI_COMM_NULL ? 0 : (size_t)nodes) * sizeof own);
    struct result *results = allocate((rank == 0 ? (size_t)nodes : 0) * sizeof *results);
    int count = 0;
    list_rails(&own);
    for (int i = 0; i < SAVED; i++)
        saved[i] = copy(getenv(names[i])); /* to lmngr, empty is unset */
    if (leaders != MPI_COMM_NULL) {
        host.Allgather(&own, sizeof own, MPI_BYTE, all, sizeof own, MPI_BYTE, leaders);
        count = compare_rails(all);
    }
    host.Bcast(&count, 1, MPI_INT, 0, MPI_COMM_WORLD);
    for (int rail = 0; rail < count; rail++) {
        host.Barrier(MPI_COMM_WORLD); /* so that every rank's watchdog allows for each rail */
        step("leave the rail out of LMNGR_VERBS_DEVICES", "trying rail %s", own.names[rail]);
        if (leaders == MPI_COMM_NULL)
            continue;
        setenv(names[0], list_item(saved[0], rail, gid) || list_item(saved[0], 0, gid) ? gid : "", 1);
        setenv(names[1], own.names[rail], 1);
        setenv(names[2], "verbs", 1);
        struct result result = try_neighbours(all, rail);
        host.Gather(&result, sizeof result, MPI_BYTE, results, sizeof result, MPI_BYTE, 0, leaders);
        if (rank == 0)
            report_rail(all, rail, results, notes);
    }
    host.Barrier(MPI_COMM_WORLD);
    for (int i = 0; i < SAVED; i++) {
        setenv(names[i], saved[i], 1);
        free(saved[i]);
    }
    free(all);
    free(results);
}

void check_network(void)
{
    char *notes = show_choice();
    if (nodes > 1 && LMNGR_WITH_VERBS)
        check_rails(notes);
    else if (rank == 0)
        puts(nodes > 1 ? "lmngr was built without verbs, so no rail is tried."
                       : "There is one node, so no rail is tried.");
    free(notes);
}
