/* Two nodes that are network namespaces of the test's own, joined by a veth pair. No option names the network. */
#include "tests/coll/harness/cases.h"

#include <fcntl.h>
#include <sched.h>
#include <stdarg.h>

static int nodes[2];

static __attribute__((format(printf, 1, 2))) void shell(const char *format, ...)
{
    char command[256] = "PATH=$PATH:/sbin:/usr/sbin; ";
    va_list args;
    va_start(args, format);
    vsnprintf(command + strlen(command), sizeof command - strlen(command), format, args);
    va_end(args);
    REQUIRE(system(command) == 0, "failed: %s", command);
}

static void write_file(const char *path, const char *text)
{
    int fd = open(path, O_WRONLY);
    REQUIRE(fd >= 0 && write(fd, text, strlen(text)) > 0, "cannot write %s", path);
    close(fd);
}

static void become_root_of_own_namespaces(void)
{
    char user[32], group[32];
    snprintf(user, sizeof user, "0 %u 1", getuid());
    snprintf(group, sizeof group, "0 %u 1", getgid());
    if (unshare(CLONE_NEWUSER) != 0)
        skip_case("this user cannot make namespaces");
    write_file("/proc/self/setgroups", "deny");
    write_file("/proc/self/uid_map", user);
    write_file("/proc/self/gid_map", group);
}

static void enter(int node)
{
    REQUIRE(setns(nodes[node], CLONE_NEWNET) == 0, "cannot enter node %d", node);
}

/* Each node also has a bridge for containers, with the same address, as real ones do. */
static void make_nodes(void)
{
    become_root_of_own_namespaces();
    for (int node = 0; node < 2; node++) {
        REQUIRE(unshare(CLONE_NEWNET) == 0, "cannot make a network namespace");
        nodes[node] = open("/proc/self/ns/net", O_RDONLY);
        shell("ip link set lo up && ip link add name docker0 up type veth peer name inner && ip link set inner up");
        shell("ip address add 172.17.0.1/16 dev docker0");
    }
    shell("ip link add name wire1 type veth peer name wire0 netns /proc/self/fd/%d", nodes[0]);
    for (int node = 0; node < 2; node++) {
        enter(node);
        shell("ip address add 10.7.0.%d/24 dev wire%d && ip link set wire%d up", node + 1, node, node);
    }
    for (int node = 0; node < 2; node++) {
        enter(node);
        shell("until ip link show wire%d | grep -q 'state UP'; do sleep 0.05; done", node);
    }
    set_option("LMNGR_TRANSPORTS", "shm,ofi");
    set_option("LMNGR_OFI_PROVIDER", NULL);
    set_option("LMNGR_OFI_INTERFACE", NULL);
}

static void run_on_nodes(const char *layout, int ranks, rank_body *body)
{
    make_nodes();
    job_run(&(struct job){.ranks = ranks, .layout.nodes = layout, .seed = 7}, body);
}

static lmcoll_team *join_on_own_node(struct rank *self)
{
    enter(self->places[self->rank].node);
    return rank_join(self);
}

static void run_the_mix(struct rank *self)
{
    lmcoll_team *team = join_on_own_node(self);
    require_note(team, self->places[self->rank].node ? "interface wire1 (10.7.0.2)" : "interface wire0 (10.7.0.1)",
                 true);
    run_mix(self, team, 64, 2500000);
}

static void quickly_the_suite_passes_across_two_networks(void)
{
    run_on_nodes("3,2", 5, run_the_mix);
    set_option("LMNGR_OFI_PROVIDER", "tcp");
    job_run(&(struct job){.ranks = 4, .layout = {.nodes = "2", .order = ORDER_CYCLIC}, .seed = 8}, run_the_mix);
}

static void choose_the_wrong_interface(struct rank *self)
{
    enter(self->rank);
    set_option("LMNGR_OFI_INTERFACE", "docker0");
    lmcoll_team *team = NULL;
    MUST_FAIL(lmcoll_team_create(&self->params, &team), LMNGR_ERR_UNSUPPORTED,
              "on docker0 (172.17.0.1) cannot reach rank 1");
    REQUIRE(strstr(lmngr_last_error(), "LMNGR_OFI_INTERFACE"), "%s", lmngr_last_error());
}

static void slowly_an_interface_that_does_not_join_the_nodes_is_an_error(void)
{
    run_on_nodes("1", 2, choose_the_wrong_interface);
}

static void drop_what_node_1_sends(void)
{
    shell("ip neighbour replace 10.7.0.1 lladdr 02:00:00:00:00:01 dev wire1 nud permanent");
}

static void lose_packets_for_a_while(struct rank *self)
{
    lmcoll_team *team = join_on_own_node(self);
    rank_meet(self);
    if (self->rank == 1) {
        drop_what_node_1_sends();
        sleep(7);
        shell("ip neighbour delete 10.7.0.1 dev wire1");
    }
    run_each(team, self->rank, self->size, 300000, 1);
    MUST(lmcoll_team_destroy(team));
}

static void slowly_seconds_of_packet_loss_end_nothing(void)
{
    run_on_nodes("1", 2, lose_packets_for_a_while);
}

static void lose_a_node(struct rank *self)
{
    lmcoll_team *team = join_on_own_node(self);
    rank_meet(self);
    if (self->rank == 1)
        drop_what_node_1_sends();
    else
        MUST_FAIL(lmcoll_barrier(team), LMNGR_ERR_PEER, "rank 1 died");
    rank_meet(self);
    MUST(lmcoll_team_destroy(team));
}

static void slowly_a_silent_node_is_named(void)
{
    run_on_nodes("1", 2, lose_a_node);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {CASE(quickly_the_suite_passes_across_two_networks),
                                             CASE(slowly_an_interface_that_does_not_join_the_nodes_is_an_error),
                                             CASE(slowly_seconds_of_packet_loss_end_nothing),
                                             CASE(slowly_a_silent_node_is_named)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
