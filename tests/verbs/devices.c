/* What only verbs meets, in the guest: its bounds, its options, the trial, and adapters and wires that fail. The test
 * watches and spoils the driver's calls through lmngr's table of libibverbs. */
#include "tests/coll/harness/cases.h"

#include "lmngr/core/process.h"
#include "lmngr/nc/verbs_library.h"
#include <errno.h>
#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/syscall.h>

static struct shared {
    atomic_int stage, qps, most_qps;
} * shared;

static struct lmi_verbs_library real;
static struct ibv_context_ops real_ops;
static struct {
    atomic_bool grants_no_inline, refuses_qps, first_adapter_fails;
    atomic_size_t read_bytes[2], inline_sends;
    atomic_int devices;
    struct ibv_ah_attr path;
} spy;

static bool is_second(const struct ibv_context *device)
{
    return strcmp(device->device->name, "rxe1") == 0;
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *work, struct ibv_send_wr **bad)
{
    spy.read_bytes[is_second(qp->context)] += work->opcode == IBV_WR_RDMA_READ ? work->sg_list->length : 0;
    spy.inline_sends += (work->send_flags & IBV_SEND_INLINE) != 0;
    return real_ops.post_send(qp, work, bad);
}

static int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *completions)
{
    return spy.first_adapter_fails && !is_second(cq->context) ? -1 : real_ops.poll_cq(cq, most, completions);
}

static struct ibv_pd *alloc_pd(struct ibv_context *device)
{
    real_ops = device->ops;
    device->ops.post_send = post_send;
    device->ops.poll_cq = poll_cq;
    spy.devices++;
    return real.ibv_alloc_pd(device);
}

static struct ibv_qp *create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
    errno = ENOMEM;
    struct ibv_qp *qp = spy.refuses_qps ? NULL : real.ibv_create_qp(pd, attr);
    attr->cap.max_inline_data = spy.grants_no_inline ? 0 : attr->cap.max_inline_data;
    return qp;
}

/* The queue pair that finds the inline size is never connected, so it does not count. */
static int modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
    if (mask & IBV_QP_AV)
        spy.path = attr->ah_attr;
    int change = mask & IBV_QP_AV ? 1 : attr->qp_state == IBV_QPS_ERR && qp->state == IBV_QPS_RTS ? -1 : 0;
    int count = atomic_fetch_add(&shared->qps, change) + change, most = atomic_load(&shared->most_qps);
    shared->most_qps = count > most ? count : most;
    return real.ibv_modify_qp(qp, attr, mask);
}

static void run(const char *transports, const char *nodes, int ranks, rank_body *body)
{
    shared = job_share(sizeof *shared);
    set_option("LMNGR_TRANSPORTS", transports);
    job_run(&(struct job){.ranks = ranks, .layout.nodes = nodes, .has_modules = true, .limit_s = 400}, body);
}

static void start_spying(void)
{
    MUST(lmi_verbs_load());
    if (!real.ibv_alloc_pd)
        real = lmi_verbs;
    lmi_verbs.ibv_alloc_pd = alloc_pd;
    lmi_verbs.ibv_create_qp = create_qp;
    lmi_verbs.ibv_modify_qp = modify_qp;
}

static lmcoll_team *join(struct rank *self, const char *transports)
{
    start_spying();
    lmcoll_team *team = rank_join(self);
    lmcoll_team_info info = {.struct_size = sizeof info};
    MUST(lmcoll_team_query(team, &info));
    REQUIRE(strcmp(info.transports, transports) == 0, "the team uses %s: %s", info.transports, info.notes);
    return team;
}

static void run_one(lmcoll_team *team, const struct rank *self, lmcoll_collective collective, size_t len)
{
    const struct shape shape = shape_of_bytes(collective, self->size, len);
    trial_run(team, &shape, self->rank, 1);
}

/* ---- Bounds ---- */

static size_t pinned_kib(void)
{
    char status[4096];
    REQUIRE(lmi_read_text("/proc/self/status", status, sizeof status), "cannot read the status");
    return strtoull(strstr(status, "VmPin:") + strlen("VmPin:"), NULL, 10);
}

static void limit_locked_memory(size_t bytes)
{
    struct __user_cap_data_struct none[2] = {{0}};
    REQUIRE(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){bytes, bytes}) == 0 &&
                syscall(SYS_capset, &(struct __user_cap_header_struct){_LINUX_CAPABILITY_VERSION_3, 0}, none) == 0,
            "cannot limit locked memory");
}

static void work_under_the_usual_limit(struct rank *self)
{
    limit_locked_memory(8 * MIB);
    lmcoll_team *team = join(self, "shm,verbs");
    bool is_first = self->rank % 2 == 0;
    for (size_t len = 1; len < 1000; len *= 4)
        run_one(team, self, LMCOLL_ALLREDUCE, len);
    REQUIRE(spy.devices == (is_first ? 2 : 0) && (pinned_kib() > 0) == is_first, "%d devices are open", spy.devices);
    for (size_t len = 3000; len < 2 * MIB; len *= 8) {
        run_one(team, self, LMCOLL_ALLREDUCE, len);
        REQUIRE(pinned_kib() <= 4096, "%zu KiB are pinned", pinned_kib());
    }
    MUST(lmcoll_team_destroy(team));
    REQUIRE(pinned_kib() == 0, "%zu KiB stay pinned", pinned_kib());
}

static void only_ranks_with_network_work_pin_and_within_half_of_the_limit(void)
{
    run("shm,verbs", "2", 4, work_under_the_usual_limit);
}

static void work_without_room_to_pin(struct rank *self)
{
    if (self->rank == 1)
        limit_locked_memory(MIB);
    self->params.p2p = NULL;
    lmcoll_team *team = join(self, "tcp");
    require_note(team, "no verbs: rank 1: too little memory can be pinned; raise ulimit -l", true);
    run_one(team, self, LMCOLL_ALLREDUCE, 100000);
    MUST(lmcoll_team_destroy(team));
}

static void an_unusable_adapter_gives_way_to_tcp(void)
{
    run(NULL, "1", 2, work_without_room_to_pin);
}

/* Every rank connected to all of the other node would take 18. */
static void pass_the_bound(struct rank *self)
{
    set_option("LMNGR_VERBS_DEVICES", "rxe0");
    set_option("LMNGR_VERBS_TRIAL", "0");
    set_option("LMNGR_VERBS_MAX_QPS", "6");
    lmcoll_team *team = join(self, "shm,verbs");
    for (int round = 0; round < 4; round++)
        run_one(team, self, LMCOLL_ALLTOALL, 20000);
    REQUIRE(shared->most_qps > 2 && shared->most_qps <= 2 * 6, "there were %d queue pairs", shared->most_qps);
    rank_meet(self);
    MUST(lmcoll_team_destroy(team));
}

static void the_next_transport_serves_peers_beyond_the_bound(void)
{
    run("shm,verbs,p2p", "3", 6, pass_the_bound);
    run("shm,verbs,tcp", "3", 6, pass_the_bound);
}

static void refuse_a_queue_pair(struct rank *self)
{
    static char out[4][5000], in[4][5000];
    lmcoll_team *team = join(self, "verbs");
    rank_meet(self);
    spy.refuses_qps = self->rank == 2;
    rank_meet(self);
    lmngr_status status = lmcoll_alltoall(team, out, in, sizeof *out);
    while (status == LMNGR_OK)
        status = lmcoll_barrier(team);
    REQUIRE(strstr(lmngr_last_error(), "ibv_create_qp") &&
                (self->rank == 2 || strstr(lmngr_last_error(), "rank 2 gave up after an error of its own")),
            "%s", lmngr_last_error());
    rank_meet(self);
    MUST(lmcoll_team_destroy(team));
}

static void without_another_transport_a_refusal_is_blamed_on_its_rank(void)
{
    run("verbs", "1", 4, refuse_a_queue_pair);
}

/* ---- Options and the trial ---- */

static void try_options(struct rank *self)
{
    static const char *const wrong[][2] = {{"LMNGR_VERBS_TRAFFIC_CLASS", "256"}, {"LMNGR_VERBS_SERVICE_LEVEL", "a"},
                                           {"LMNGR_VERBS_PKEY", "0x8001"},       {"LMNGR_VERBS_TIMEOUT", "0"},
                                           {"LMNGR_VERBS_MAX_QPS", "all"},       {"LMNGR_VERBS_DEVICES", "rxe9"}};
    lmcoll_team *team = NULL;
    for (size_t i = 0; i < COUNT(wrong); i++) {
        set_option(wrong[i][0], self->rank ? wrong[i][1] : NULL);
        MUST_FAIL(lmcoll_team_create(&self->params, &team), LMNGR_ERR_ARG, wrong[i][0]);
        REQUIRE(pinned_kib() == 0, "memory stays pinned");
        set_option(wrong[i][0], NULL);
    }
    set_option("LMNGR_VERBS_TRAFFIC_CLASS", self->rank ? " Auto " : "0x68");
    set_option("LMNGR_VERBS_SERVICE_LEVEL", self->rank ? "" : "3");
    set_option("LMNGR_VERBS_PKEY", self->rank ? "ffff" : "0x7FFF");
    spy.grants_no_inline = self->rank == 0;
    team = join(self, "verbs");
    require_note(team, " 0 bytes inline", self->rank == 0);
    run_each(team, self->rank, self->size, 8, 1);
    REQUIRE((spy.inline_sends > 0) == (self->rank == 1), "%zu sends were inline", (size_t)spy.inline_sends);
    REQUIRE(spy.path.grh.traffic_class == (self->rank ? 106 : 104) && spy.path.sl == (self->rank ? 0 : 3),
            "the options did not reach the connection");
    MUST(lmcoll_team_destroy(team));
}

static void options_and_a_devices_real_inline_size_are_obeyed(void)
{
    run("verbs", "1", 2, try_options);
}

static lmcoll_p2p quick_host;

static lmngr_status send_slowly(void *arg, int peer, int tag, const void *data, size_t len, unsigned flags,
                                void **request)
{
    usleep(len > 100000 ? 1000000 : 30000);
    return quick_host.send(arg, peer, tag, data, len, flags, request);
}

/* The host is first slowed, so that verbs wins, and then not, which an emulated adapter cannot beat. */
static void sum_after_either_outcome(struct rank *self)
{
    enum { COUNT = 70000 };
    static float own[COUNT];
    static uint32_t sums[2][COUNT];
    for (size_t i = 0; i < COUNT; i++)
        own[i] = (float)draw(&self->seed, 1000000) / (float)(1 + draw(&self->seed, 9999));
    quick_host = self->p2p;
    self->params.flags = LMCOLL_TEAM_WATCHED;
    for (int lost = 0; lost < 2; lost++) {
        self->p2p.send = lost ? quick_host.send : send_slowly;
        lmcoll_team *team = join(self, lost ? "shm,p2p" : "shm,verbs");
        require_note(team, "round trips in the trial", true);
        require_note(team, "the host's network was faster", lost);
        REQUIRE(!lost || pinned_kib() == 0, "memory stays pinned");
        MUST(lmcoll_allreduce(team, own, sums[lost], COUNT, LMCOLL_FLOAT, LMCOLL_SUM));
        MUST(lmcoll_team_destroy(team));
    }
    REQUIRE(memcmp(sums[0], sums[1], sizeof *sums) == 0, "the sums differ");
}

static void the_faster_network_wins_the_trial_and_sums_stay_the_same(void)
{
    run("shm,verbs,p2p", "2", 4, sum_after_either_outcome);
}

/* ---- Long messages ---- */

/* A rail that is still connecting takes no stripe, so it may take some calls. */
static void read_on_both_rails(struct rank *self)
{
    lmcoll_team *team = join(self, "verbs");
    for (int lacks = 1; lacks;) {
        run_one(team, self, LMCOLL_ALLTOALL, 300000);
        lacks = spy.read_bytes[0] < 100000 || spy.read_bytes[1] < 100000;
        MUST(lmcoll_allreduce(team, LMCOLL_IN_PLACE, &lacks, 1, LMCOLL_INT32, LMCOLL_MAX));
    }
    rank_meet(self);
    spy.first_adapter_fails = self->rank == 1;
    run_each(team, self->rank, self->size, 100000, 1);
    if (self->rank == 1)
        require_note(team, "verbs: rail 0 lost ", true);
    rank_meet(self);
    MUST(lmcoll_team_destroy(team));
}

static void both_rails_read_a_long_message_until_an_adapter_fails(void)
{
    run("verbs", "1", 2, read_on_both_rails);
}

/* The root offers its buffer, gives up, and then reuses it before the other rank looks. */
static void offer_and_give_up(struct rank *self)
{
    static char data[300000];
    lmcoll_team *team = join(self, "verbs");
    lmcoll_request *request;
    if (self->rank == 0) {
        memset(data, 1, sizeof data);
        MUST(lmcoll_post(
            team,
            &(lmcoll_args){
                .struct_size = sizeof(lmcoll_args), .collective = LMCOLL_BCAST, .recv = data, .count = sizeof data},
            &request));
        MUST_FAIL(lmcoll_request_wait_for(request, 100), LMNGR_PENDING, "");
        MUST(lmcoll_team_abort(team, NULL));
        MUST_FAIL(lmcoll_request_wait(request), LMNGR_ERR_ABORTED, "");
        MUST(lmcoll_request_free(request));
        memset(data, 2, sizeof data);
    }
    rank_meet(self);
    if (self->rank == 1) {
        MUST_FAIL(lmcoll_bcast(team, data, sizeof data, 0), LMNGR_ERR_PEER, "rank 0 aborted");
        REQUIRE(spy.read_bytes[0] + spy.read_bytes[1] > 0 && !memchr(data, 2, sizeof data),
                "it read the reused buffer");
    }
    rank_meet(self);
    MUST(lmcoll_team_destroy(team));
}

static void a_cancelled_offer_cannot_be_read(void)
{
    run("verbs", "1", 2, offer_and_give_up);
}

/* ---- The wire ---- */

static lmcoll_team *join_and_cut(struct rank *self)
{
    set_option("LMNGR_VERBS_DEVICES", self->rank ? "rxe1" : "rxe0");
    lmcoll_team *team = join(self, "verbs");
    rank_meet(self);
    REQUIRE(self->rank > 0 || system("cut-wire") == 0, "cannot cut the wire");
    rank_meet(self);
    return team;
}

static void mend(void)
{
    shared->stage = 1;
    REQUIRE(system("cut-wire mend") == 0, "cannot mend the wire");
}

/* It lasts longer than a queue pair goes on trying. */
static void wait_out_an_outage(struct rank *self)
{
    lmcoll_team *team = join_and_cut(self);
    if (self->rank == 0 && fork() == 0) {
        sleep(8);
        mend();
        _exit(0);
    }
    run_one(team, self, LMCOLL_ALLREDUCE, 200000);
    REQUIRE(shared->stage == 1, "the call ended during the outage");
    MUST(lmcoll_team_destroy(team));
}

static void an_outage_of_the_only_rail_ends_nothing(void)
{
    run("verbs", "1", 2, wait_out_an_outage);
}

static void go_on_or_give_up(struct rank *self)
{
    bool has_tcp = strstr(getenv("LMNGR_TRANSPORTS"), "tcp"); /* NOLINT(clang-analyzer-core.NonNullParamChecker) */
    set_option("LMNGR_VERBS_TIMEOUT", has_tcp ? NULL : "3");
    lmcoll_team *team = join_and_cut(self);
    if (has_tcp)
        run_each(team, self->rank, self->size, 100000, 1);
    else
        MUST_FAIL(lmcoll_barrier(team), LMNGR_ERR_PEER, "died");
    rank_meet(self);
    if (self->rank == 0)
        mend();
    MUST(lmcoll_team_destroy(team));
}

static void tcp_takes_over_from_a_dead_wire_if_it_is_allowed(void)
{
    run("verbs,tcp", "1", 2, go_on_or_give_up);
    run("verbs", "1", 2, go_on_or_give_up);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {CASE(only_ranks_with_network_work_pin_and_within_half_of_the_limit),
                                             CASE(an_unusable_adapter_gives_way_to_tcp),
                                             CASE(the_next_transport_serves_peers_beyond_the_bound),
                                             CASE(without_another_transport_a_refusal_is_blamed_on_its_rank),
                                             CASE(options_and_a_devices_real_inline_size_are_obeyed),
                                             CASE(the_faster_network_wins_the_trial_and_sums_stay_the_same),
                                             CASE(both_rails_read_a_long_message_until_an_adapter_fails),
                                             CASE(a_cancelled_offer_cannot_be_read),
                                             CASE(an_outage_of_the_only_rail_ends_nothing),
                                             CASE(tcp_takes_over_from_a_dead_wire_if_it_is_allowed)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
