#include "tests/verbs/job.h"
#include <dirent.h>
#include <linux/capability.h>
#include <malloc.h>
#include <sched.h>
#include <signal.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { CASE_SECONDS = 120, JOBS = 8 };

struct job *job;
int rank, size;
lmngr_pool *pool;
lmcoll_endpoint *endpoint;
const char *nodes;
bool has_host;
size_t team_flags;

void check_failed(const char *file, int line, const char *condition)
{
    fprintf(stderr, "rank %d: %s:%d: not true: %s\n  last error: %s\n", rank, file, line, condition,
            lmngr_last_error());
    _exit(1);
}

void nap(unsigned milliseconds)
{
    usleep(1000 * milliseconds);
}

void barrier(void)
{
    static unsigned goal;
    goal += (unsigned)size;
    for (job->arrivals++; job->arrivals < goal;)
        nap(1);
}

void die(void)
{
    job->may_die[rank] = true;
    job->moment = lmi_now_ns();
    raise(SIGKILL);
}

void await_flag(int least)
{
    while (job->flag < least)
        nap(1);
}

size_t status_number(const char *field)
{
    char text[4096] = "";
    FILE *file = fopen("/proc/self/status", "r");
    CHECK(file && fread(text, 1, sizeof text - 1, file) > 0 && strstr(text, field));
    fclose(file);
    return strtoul(strstr(text, field) + strlen(field) + 1, NULL, 10);
}

size_t heap_bytes(void)
{
    struct mallinfo2 info = mallinfo2();
    return info.uordblks + info.hblkhd;
}

void limit_locked_memory(size_t bytes)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct none[_LINUX_CAPABILITY_U32S_3] = {{0}};
    CHECK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){bytes, bytes}) == 0 && syscall(SYS_capset, &header, none) == 0);
}

const char *description(void)
{
    static char text[2048];
    bcol_verbs.describe(endpoint, text, sizeof text);
    return text;
}

size_t entries_in(const char *folder, const char *link_prefix)
{
    size_t count = 0;
    DIR *list = opendir(folder);
    CHECK(list);
    for (const struct dirent *entry; (entry = readdir(list));) {
        char target[256] = "";
        count += readlinkat(dirfd(list), entry->d_name, target, sizeof target - 1) > 0 &&
                 strncmp(target, link_prefix, strlen(link_prefix)) == 0;
    }
    closedir(list);
    return count;
}

bool has_device_open(void)
{
    return entries_in("/proc/self/fd", "/dev/infiniband/") > 0;
}

void cut_wire(bool cut)
{
    static char cutting[] = "/bin/ip neigh replace 192.0.2.2 dev net0 lladdr 02:00:00:00:00:01 nud permanent && "
                            "/bin/ip neigh replace 192.0.2.1 dev net1 lladdr 02:00:00:00:00:01 nud permanent";
    /* The way back to rxe0 comes first, since a device asks only once for a packet that it has missed. */
    static char mending[] = "/bin/ip neigh flush nud permanent dev net1 && /bin/ip neigh flush nud permanent dev net0";
    char *words[] = {"sh", "-c", cut ? cutting : mending, NULL};
    pid_t pid;
    int status;
    CHECK(getenv("GUEST")); /* never on a real machine's network */
    CHECK(posix_spawn(&pid, "/bin/sh", NULL, NULL, words, environ) == 0 && waitpid(pid, &status, 0) == pid);
    CHECK(status == 0);
}

int split_job(int ranks)
{
    int number = rank / ranks;
    job += 1 + number;
    rank %= ranks;
    size = ranks;
    return number;
}

static int place_ranks(lmcoll_place *places)
{
    int count = 0;
    for (int i = 0; i < size; i++) {
        int before = i - 1;
        while (before >= 0 && !(nodes && nodes[before] == nodes[i]))
            before--;
        places[i].node = before < 0 ? count++ : places[before].node;
        places[i].local_rank = before < 0 ? 0 : places[before].local_rank + 1;
    }
    return count;
}

lmngr_status try_open(void)
{
    static lmcoll_place places[MAX_RANKS];
    static lmcoll_setup setup;
    if (rank % 2)
        setenv("LMNGR_VERBS_DEVICES", "rxe1,rxe0", 0);
    if (!pool)
        CHECK(lmngr_create(NULL, &pool) == LMNGR_OK && lmngr_init(pool) == LMNGR_OK);
    setup = (lmcoll_setup){rank,       size, place_ranks(places), places, pool, has_host ? &host_network : NULL,
                           team_flags, NULL};
    return bcol_verbs.open(&setup, &job->addresses[rank], &endpoint);
}

lmngr_status try_join(void)
{
    barrier();
    lmngr_status status;
    while ((status = bcol_verbs.join(endpoint, job->addresses)) == LMNGR_PENDING)
        nap(1);
    barrier();
    return status;
}

void start(void)
{
    CHECK(try_open() == LMNGR_OK);
    CHECK(try_join() == LMNGR_OK);
}

void await_connection(int peer)
{
    while (!inside()->peers[peer]->proven)
        nap(5);
}

void close_endpoint(void)
{
    while (!bcol_verbs.drained(endpoint))
        nap(1);
    bcol_verbs.close(endpoint);
}

void finish(void)
{
    close_endpoint();
    CHECK(lmngr_destroy(pool) == LMNGR_OK);
    pool = NULL;
    CHECK(status_number("VmPin") == 0);
}

void team_open(struct team *team, uint32_t id)
{
    *team = (struct team){0};
    for (int i = 0; i < size; i++) {
        team->ranks[i] = i;
        team->ids[i] = id;
    }
    CHECK(bcol_verbs.port_open(endpoint, &id, size, team->ranks, team->ids, &team->port) == LMNGR_OK);
}

void team_close(struct team *team)
{
    for (int i = 0; i < size; i++)
        if (team->links[i])
            bcol_verbs.link_close(team->links[i]);
    bcol_verbs.port_close(team->port);
}

void start_team(struct team *team)
{
    start();
    team_open(team, 1);
    barrier();
}

void finish_team(struct team *team)
{
    team_close(team);
    finish();
}

lmcoll_message message_for(struct team *team, int peer, void *data, size_t len)
{
    if (!team->links[peer])
        CHECK(bcol_verbs.link_open(team->port, peer, &team->links[peer]) == LMNGR_OK);
    return (lmcoll_message){.link = team->links[peer], .data = data, .len = len};
}

static lmngr_status take(lmcoll_message *message)
{
    const char *bytes;
    size_t len;
    lmngr_status status;
    while ((status = bcol_verbs.peek(message, &bytes, &len)) == LMNGR_OK) {
        CHECK(len > 0 && len <= message->sent_len - message->done);
        if (message->done < message->len)
            memmove(message->data + message->done, bytes, lmi_min(len, message->len - message->done));
        message->done += len;
        if ((status = bcol_verbs.release(message)) != LMNGR_OK || message->done == message->sent_len)
            break;
    }
    return status;
}

lmngr_status run(struct team *team, lmcoll_message *messages, size_t sends, size_t count)
{
    bool finished[2 * MAX_RANKS] = {false};
    lmngr_status status = LMNGR_OK;
    uint64_t next_check = lmi_now_ns() + 100 * VERBS_MS;
    for (size_t left = count, tries = 0; left > 0 && status >= 0; tries++) {
        bool check = lmi_now_ns() > next_check;
        next_check += check ? 100 * VERBS_MS : 0;
        if (tries > 0)
            tries < 200 ? (void)sched_yield() : nap(1);
        for (size_t i = 0; i < count && status >= 0; i++) {
            if (finished[i])
                continue;
            status = i < sends ? bcol_verbs.send(&messages[i]) : take(&messages[i]);
            left -= finished[i] = status == LMNGR_OK;
            if (status == LMNGR_PENDING && check && bcol_verbs.broken(messages[i].link, &team->failure))
                status = LMNGR_ERR_PEER;
        }
    }
    if (status < 0)
        bcol_verbs.fail(team->port, status == LMNGR_ERR_PEER ? team->failure : (lmcoll_failure){rank, status});
    for (size_t i = 0; i < count; i++)
        if (!finished[i])
            bcol_verbs.cancel(&messages[i]);
    return status;
}

lmngr_status send_to(struct team *team, int peer, void *data, size_t len)
{
    lmcoll_message message = message_for(team, peer, data, len);
    return run(team, &message, 1, 1);
}

lmngr_status receive_from(struct team *team, int peer, void *data, size_t len)
{
    lmcoll_message message = message_for(team, peer, data, len);
    return run(team, &message, 0, 1);
}

static char pattern(size_t i, size_t seed)
{
    return (char)(((i + 7919 * seed) * 0x9e3779b97f4a7c15U) >> 56);
}

void fill(char *data, size_t len, size_t seed)
{
    for (size_t i = 0; i < len; i++)
        data[i] = pattern(i, seed);
}

bool holds(const char *data, size_t len, size_t seed)
{
    size_t i = 0;
    while (i < len && data[i] == pattern(i, seed))
        i++;
    return i == len;
}

void exchange(struct team *team, int to, int from, size_t len)
{
    char *out = malloc(len), *in = calloc(1, len + 2);
    CHECK(out && in);
    fill(out, len, len + (size_t)rank);
    lmcoll_message messages[] = {message_for(team, to, out, len), message_for(team, from, in + 1, len)};
    messages[0].signature = (uint32_t)(len + (size_t)rank);
    CHECK(run(team, messages, 1, 2) == LMNGR_OK);
    CHECK(messages[1].sent_len == len && messages[1].signature == len + (size_t)from);
    CHECK(holds(in + 1, len, len + (size_t)from) && in[0] == 0 && in[len + 1] == 0);
    free(out);
    free(in);
}

void exchange_with_all(struct team *team, size_t len)
{
    lmcoll_message messages[2 * MAX_RANKS];
    size_t others = (size_t)size - 1;
    char *out = malloc(len), *in = calloc((size_t)size, len);
    CHECK(out && in);
    fill(out, len, (size_t)rank);
    for (size_t i = 0; i < others; i++) {
        int peer = (rank + 1 + (int)i) % size;
        messages[i] = message_for(team, peer, out, len);
        messages[others + i] = message_for(team, peer, in + (size_t)peer * len, len);
    }
    CHECK(run(team, messages, others, 2 * others) == LMNGR_OK);
    for (int peer = 0; peer < size; peer++)
        CHECK(peer == rank || holds(in + (size_t)peer * len, len, (size_t)peer));
    free(out);
    free(in);
}

bool post_slowly(const struct ibv_qp *qp, const struct ibv_send_wr *request)
{
    if (qp->qp_type == IBV_QPT_RC && request->opcode == IBV_WR_SEND)
        nap(20);
    return true;
}

static bool (*post_hook)(const struct ibv_qp *, const struct ibv_send_wr *);
static int (*real_post)(struct ibv_qp *, struct ibv_send_wr *, struct ibv_send_wr **);

static int spying_post(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **bad)
{
    return post_hook(qp, request) ? real_post(qp, request, bad) : -1;
}

void spy_on_posts(bool (*hook)(const struct ibv_qp *qp, const struct ibv_send_wr *request))
{
    post_hook = hook;
    for (size_t i = 0; i < LMI_COUNT(faults.devices); i++) {
        if (!faults.devices[i])
            continue;
        real_post = faults.devices[i]->ops.post_send;
        __atomic_store_n(&faults.devices[i]->ops.post_send, spying_post, __ATOMIC_RELEASE);
    }
}

static bool run_case(const struct job_case *it)
{
    pid_t pids[MAX_RANKS] = {0};
    uint64_t began = lmi_now_ns();
    bool passed = true;
    memset(job, 0, JOBS * sizeof *job);
    host_reset();
    size = it->size;
    for (rank = 0; rank < size; rank++) {
        CHECK((pids[rank] = fork()) >= 0);
        if (pids[rank] == 0) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            alarm(CASE_SECONDS);
            job->pids[rank] = getpid();
            it->run();
            exit(0);
        }
    }
    for (int left = size, status; left > 0; left--) {
        pid_t pid = wait(&status);
        for (int i = 0; i < size; i++) {
            if (pids[i] == pid && status != 0 && !job->may_die[i] && passed) {
                printf("rank %d ended with wait status %#x\n", i, status);
                passed = false;
            }
            pids[i] = pids[i] == pid ? 0 : pids[i];
        }
        for (int i = 0; i < size && !passed; i++)
            if (pids[i])
                kill(pids[i], SIGKILL);
    }
    if (job->wire && !passed)
        cut_wire(false);
    printf("%s %s (%.1f s)\n", passed ? "passed" : "FAILED", it->name, (double)(lmi_now_ns() - began) / 1e9);
    return passed;
}

/* Runs the cases whose names contain one of the arguments, or all but the outages, until three have failed. */
int main(int argc, char **argv)
{
    const struct job_case *const lists[] = {transfer_cases, failure_cases, setup_cases, team_cases,
                                            cost_cases,     need_cases,    outage_cases};
    unsigned ran = 0, failed = 0;
    setlinebuf(stdout);
    job = mmap(NULL, JOBS * sizeof *job, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(job != MAP_FAILED);
    for (size_t list = 0; list < LMI_COUNT(lists); list++) {
        for (const struct job_case *it = lists[list]; it->name && failed < 3; it++) {
            bool wanted = argc == 1 && lists[list] != outage_cases;
            for (int i = 1; i < argc; i++)
                wanted |= strstr(it->name, argv[i]) != NULL;
            ran += wanted;
            failed += wanted && !run_case(it);
        }
    }
    return ran == 0 || failed > 0;
}
