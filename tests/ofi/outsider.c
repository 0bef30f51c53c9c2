/* A process that is no rank of the job connects to a rank's libfabric port on loopback, and tries to read memory. */
#include "tests/coll/harness/cases.h"

#include <netinet/in.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <sys/random.h>
#include <sys/syscall.h>
#include <sys/wait.h>

enum { MOST_PORTS = 8, MOST_KEYS = 64, GUESSES = 4 };

static struct {
    atomic_int stage, key_count;
    int port_count;
    struct sockaddr_in ports[MOST_PORTS];
    uint64_t keys[MOST_KEYS];
    const char *provider;
    bool keys_leak;
} * shared;

/* Stands in for the C library's, to play an outsider who has somehow learnt rank 0's keys. */
ssize_t getrandom(void *buffer, size_t length, unsigned flags)
{
    ssize_t got = syscall(SYS_getrandom, buffer, length, flags);
    if (got == sizeof(uint64_t) && current_rank == 0 && shared->keys_leak && shared->key_count < MOST_KEYS)
        memcpy(&shared->keys[shared->key_count++], buffer, length);
    return got;
}

static void list_own_ports(void)
{
    for (int fd = 0; fd < 1024 && shared->port_count < MOST_PORTS; fd++) {
        int listens = 0;
        struct sockaddr_in at = {0};
        if (getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &(socklen_t){sizeof listens}) == 0 && listens &&
            getsockname(fd, (struct sockaddr *)&at, &(socklen_t){sizeof at}) == 0 && at.sin_family == AF_INET &&
            at.sin_addr.s_addr == htonl(INADDR_LOOPBACK))
            shared->ports[shared->port_count++] = at;
    }
}

static void work_beside_the_outsider(struct rank *self)
{
    lmcoll_team *team = rank_join(self);
    run_each(team, self->rank, self->size, 100000, 1);
    if (self->rank == 0) {
        list_own_ports();
        shared->stage = 1;
    }
    await_count(&shared->stage, 2);
    run_each(team, self->rank, self->size, 100000, 1);
    MUST(lmcoll_team_destroy(team));
}

/* A refused read breaks the connection, so each has an endpoint of its own. */
static bool can_read(struct fid_domain *domain, struct fi_info *info, const struct sockaddr_in *port, uint64_t key)
{
    static char loot[64];
    struct fid_av *av;
    struct fid_cq *cq;
    struct fid_ep *ep;
    fi_addr_t rank;
    REQUIRE(!fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &av, NULL) &&
                !fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_CONTEXT}, &cq, NULL) &&
                !fi_endpoint(domain, info, &ep, NULL) && !fi_ep_bind(ep, &av->fid, 0) &&
                !fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV) && !fi_enable(ep) &&
                fi_av_insert(av, port, 1, &rank, 0, NULL) == 1,
            "cannot open an endpoint");
    ssize_t posted = -FI_EAGAIN, found = -FI_EAGAIN;
    for (double deadline = seconds_now() + 0.3; found == -FI_EAGAIN && seconds_now() < deadline; usleep(1000)) {
        if (posted == -FI_EAGAIN)
            posted = fi_read(ep, loot, sizeof loot, NULL, rank, 0, key, NULL);
        found = fi_cq_read(cq, &(struct fi_cq_entry){0}, 1);
    }
    fi_close(&ep->fid);
    fi_close(&cq->fid);
    fi_close(&av->fid);
    return found == 1;
}

static void try_to_read(void)
{
    struct fi_info *hints = fi_allocinfo(), *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    hints->caps = FI_TAGGED | FI_RMA;
    hints->ep_attr->type = FI_EP_RDM;
    hints->addr_format = FI_SOCKADDR_IN;
    hints->fabric_attr->prov_name = strdup(shared->provider);
    hints->domain_attr->name = strdup("lo");
    REQUIRE(!fi_getinfo(FI_VERSION(1, 9), NULL, NULL, 0, hints, &info) &&
                !fi_fabric(info->fabric_attr, &fabric, NULL) && !fi_domain(fabric, info, &domain, NULL),
            "cannot open the provider %s", shared->provider);
    for (uint64_t guess = 0; guess < GUESSES && !shared->keys_leak; guess++) {
        shared->keys[shared->key_count++] = guess;
        shared->keys[shared->key_count++] = UINT64_MAX - 1 - guess;
    }
    REQUIRE(shared->port_count > 0 && shared->key_count > 0, "there is nothing to try");
    for (int port = 0; port < shared->port_count; port++)
        for (int key = 0; key < shared->key_count; key++)
            REQUIRE(!can_read(domain, info, &shared->ports[port], shared->keys[key]), "the key %#llx opens memory",
                    (unsigned long long)shared->keys[key]);
}

static void send_the_outsider(const struct job *job, const pid_t *pids)
{
    (void)job, (void)pids;
    if (shared->stage != 1)
        return;
    pid_t outsider = fork();
    if (outsider == 0) {
        try_to_read();
        _exit(0);
    }
    int status = -1;
    REQUIRE(waitpid(outsider, &status, 0) == outsider && status == 0, "the outsider ended with %#x", status);
    shared->stage = 2;
}

static void run(const char *provider, bool keys_leak)
{
    shared = job_share(sizeof *shared);
    shared->provider = provider;
    shared->keys_leak = keys_leak;
    set_option("LMNGR_OFI_PROVIDER", provider);
    job_run(&(struct job){.ranks = 2, .layout.nodes = "1", .watch = send_the_outsider}, work_beside_the_outsider);
}

/* libfabric 1.18 renamed it. */
static const char *plain_tcp(void)
{
    return fi_version() < FI_VERSION(1, 18) ? "net" : "tcp";
}

static void keys_cannot_be_guessed(void)
{
    run(plain_tcp(), false);
    run("tcp;ofi_rxm", false);
}

static void even_the_right_keys_open_nothing(void)
{
    run(plain_tcp(), true);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {CASE(keys_cannot_be_guessed), CASE(even_the_right_keys_open_nothing)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
