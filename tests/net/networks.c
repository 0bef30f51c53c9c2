/* Two nodes that are network namespaces of the test's own. Unless a case says so, no option names the network. */
#include "bench/net/hosts.h"
#include "tests/coll/harness/cases.h"

#include <signal.h>

static atomic_int *stage;

/* Each node also has a bridge for containers, with the same address as the other's, and one with an address of its own
 * that leads nowhere. Both come before the wire in the kernel's list. */
static void make_nodes(const char *transports)
{
    if (!hosts_create())
        skip_case("this user cannot make namespaces");
    for (int node = 0; node < 2; node++) {
        hosts_run(node, "ip link add name docker0 up type veth peer name lxcbr0 && ip link set lxcbr0 up && "
                        "ip address add 172.17.0.1/16 dev docker0");
        hosts_run(node, "ip address add 10.0.3.%d/24 dev lxcbr0", node + 1);
    }
    stage = job_share(sizeof *stage);
    set_option("LMNGR_TRANSPORTS", transports);
    set_option("LMNGR_TCP_INTERFACES", NULL);
    set_option("LMNGR_OFI_PROVIDER", NULL);
    set_option("LMNGR_OFI_INTERFACE", NULL);
}

static void run_on_wire(const char *transports, struct job job, rank_body *body)
{
    make_nodes(transports);
    hosts_add_wire(0, false);
    job.layout.nodes = job.layout.nodes ? job.layout.nodes : "1";
    job.has_modules = true;
    job_run(&job, body);
}

static lmcoll_team *join_on_own_node(struct rank *self, const char *transport)
{
    hosts_enter(self->places[self->rank].node);
    self->params.p2p = NULL;
    lmcoll_team *team = rank_join(self);
    lmcoll_team_info info = {.struct_size = sizeof info};
    MUST(lmcoll_team_query(team, &info));
    REQUIRE(strstr(info.transports, transport), "the team uses %s: %s", info.transports, info.notes);
    return team;
}

static void run_the_mix(struct rank *self)
{
    run_mix(self, join_on_own_node(self, self->job->arg), 48, 2500000);
}

static void quickly_tcp_finds_the_wire_among_bridges_with_no_option(void)
{
    run_on_wire(NULL, (struct job){.ranks = 5, .layout.nodes = "3,2", .seed = 7, .arg = "tcp"}, run_the_mix);
}

static void quickly_ipv6_serves_where_one_node_lacks_ipv4(void)
{
    make_nodes(NULL);
    hosts_add_wire(0, true);
    hosts_run(0, "ip address add 10.7.0.1/24 dev wire0 && ip address add fd07::1/64 dev wire0 nodad");
    hosts_run(1, "ip address add fd07::2/64 dev wire0 nodad");
    const struct job job = {.ranks = 2, .layout.nodes = "1", .has_modules = true, .arg = "tcp"};
    job_run(&job, run_the_mix);
    set_option("LMNGR_TCP_INTERFACES", "wire0");
    job_run(&job, run_the_mix);
}

#if LMNGR_WITH_FABRIC
static void run_the_mix_on_the_wire(struct rank *self)
{
    set_option("LMNGR_OFI_INTERFACE", "wire0");
    lmcoll_team *team = join_on_own_node(self, "ofi");
    require_note(team, self->places[self->rank].node ? "interface wire0 (10.7.0.2)" : "interface wire0 (10.7.0.1)",
                 true);
    run_mix(self, team, 48, 2500000);
}

static void quickly_libfabric_serves_whoever_sets_its_option(void)
{
    run_on_wire(NULL, (struct job){.ranks = 4, .layout = {.nodes = "2", .order = ORDER_CYCLIC}, .seed = 8},
                run_the_mix_on_the_wire);
}

static void use_other_providers(struct rank *self)
{
    set_option("LMNGR_OFI_PROVIDER", self->rank ? "udp" : "tcp");
    set_option("LMNGR_OFI_INTERFACE", "wire0");
    lmcoll_team *team = join_on_own_node(self, "tcp");
    require_note(team, "no ofi: ", true);
    run_mix(self, team, 8, 100000);
}

static void quickly_a_transport_that_cannot_join_gives_way_to_tcp(void)
{
    run_on_wire(NULL, (struct job){.ranks = 2}, use_other_providers);
}

/* TCP is sent over a bridge that joins nothing, as if a firewall dropped it. */
static void die_behind_a_firewall(struct rank *self)
{
    set_option("LMNGR_OFI_INTERFACE", "wire0");
    set_option("LMNGR_TCP_INTERFACES", "lxcbr0");
    set_option("LMNGR_VERBS_TIMEOUT", "3");
    lmcoll_team *team = join_on_own_node(self, "ofi");
    run_each(team, self->rank, self->size, 100, 1);
    rank_meet(self);
    if (self->rank == 1)
        raise(SIGKILL);
    MUST_FAIL(lmcoll_barrier(team), LMNGR_ERR_PEER, "rank 1 died");
    MUST(lmcoll_team_destroy(team));
}

static void quickly_a_death_is_named_where_tcp_is_blocked(void)
{
    run_on_wire("shm,ofi", (struct job){.ranks = 2, .may_die = 2}, die_behind_a_firewall);
}
#endif

static void choose_the_wrong_interface(struct rank *self)
{
    hosts_enter(self->rank);
    set_option("LMNGR_TCP_INTERFACES", self->job->arg);
    lmcoll_team *team = NULL;
    MUST_FAIL(lmcoll_team_create(&self->params, &team), LMNGR_ERR_UNSUPPORTED, "set LMNGR_TCP_INTERFACES");
}

static void quickly_an_interface_that_cannot_join_the_nodes_is_an_error(void)
{
    run_on_wire("shm,tcp", (struct job){.ranks = 2, .arg = "docker0"}, choose_the_wrong_interface);
    job_run(&(struct job){.ranks = 2, .layout.nodes = "1", .arg = "lo"}, choose_the_wrong_interface);
}

static void slowly_an_interface_on_which_nobody_answers_is_an_error(void)
{
    run_on_wire("shm,tcp", (struct job){.ranks = 2, .arg = "lxcbr0"}, choose_the_wrong_interface);
}

/* The outage begins while ranks 0 and 1 talk, and ranks 2 and 3 have yet to meet the other of them. */
static void lose_packets_for_a_while(struct rank *self)
{
    lmcoll_team *team = join_on_own_node(self, "tcp");
    rank_meet(self);
    if (self->rank == 1) {
        hosts_cut(0, CUT_SILENTLY);
        *stage = 1;
        if (fork() == 0) {
            sleep((unsigned)self->job->seed);
            *stage = 2;
            hosts_mend(0, CUT_SILENTLY);
            _exit(0);
        }
    }
    await_count(stage, 1);
    run_each(team, self->rank, self->size, 300000, 1);
    REQUIRE(*stage == 2, "the calls ended during the outage");
    MUST(lmcoll_team_destroy(team));
}

static void outlast(uint64_t seconds)
{
    run_on_wire(NULL, (struct job){.ranks = 4, .layout = {.nodes = "2", .order = ORDER_CYCLIC}, .seed = seconds},
                lose_packets_for_a_while);
}

static void quickly_a_short_outage_ends_nothing(void)
{
    outlast(3);
}

/* By then TCP itself would wait until the 51st second. */
static void slowly_an_outage_of_27_s_ends_nothing(void)
{
    outlast(27);
}

static void lose_a_node(struct rank *self)
{
    set_option("LMNGR_VERBS_TIMEOUT", "1.5");
    lmcoll_team *team = join_on_own_node(self, "tcp");
    rank_meet(self);
    double began = seconds_now();
    if (self->rank == 1) {
        hosts_cut(0, CUT_SILENTLY);
    } else {
        MUST_FAIL(lmcoll_barrier(team), LMNGR_ERR_PEER, "rank 1 died");
        REQUIRE(strstr(lmngr_last_error(), "LMNGR_VERBS_TIMEOUT") && seconds_now() - began > 1.4, "%s",
                lmngr_last_error());
    }
    rank_meet(self);
    MUST(lmcoll_team_destroy(team));
}

static void quickly_a_silent_node_is_named(void)
{
    run_on_wire(NULL, (struct job){.ranks = 2}, lose_a_node);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {
        CASE(quickly_tcp_finds_the_wire_among_bridges_with_no_option),
        CASE(quickly_ipv6_serves_where_one_node_lacks_ipv4),
#if LMNGR_WITH_FABRIC
        CASE(quickly_libfabric_serves_whoever_sets_its_option),
        CASE(quickly_a_transport_that_cannot_join_gives_way_to_tcp),
        CASE(quickly_a_death_is_named_where_tcp_is_blocked),
#endif
        CASE(quickly_an_interface_that_cannot_join_the_nodes_is_an_error),
        CASE(quickly_a_short_outage_ends_nothing),
        CASE(quickly_a_silent_node_is_named),
        CASE(slowly_an_interface_on_which_nobody_answers_is_an_error),
        CASE(slowly_an_outage_of_27_s_ends_nothing)
    };
    return run_cases(argc, argv, cases, COUNT(cases));
}
