/* The choice of ports, addresses, rail leaders and bounds, over made-up devices. */
#include "net/verbs/choose.h"
#include "bcol/net/state.h"
#include "net/verbs/bounds.h"
#include <arpa/inet.h>
#include <criterion/criterion.h>
#include <stdio.h>

enum { IB = IBV_GID_TYPE_IB, V1 = IBV_GID_TYPE_ROCE_V1, V2 = IBV_GID_TYPE_ROCE_V2, EDR = 32, HDR = 64 };

static struct verbs_candidate ports[16];
static struct ibv_gid_entry tables[16][16];
static size_t port_count;

static struct verbs_candidate *add_port(const char *device, uint8_t port, uint8_t speed)
{
    struct verbs_candidate *it = &ports[port_count];
    *it = (struct verbs_candidate){.port = port,
                                   .attr = {.state = IBV_PORT_ACTIVE, .active_width = 2, .active_speed = speed},
                                   .gids = tables[port_count++]};
    snprintf(it->device, sizeof it->device, "%s", device);
    return it;
}

static void add_gid(uint32_t index, uint32_t type, const char *address)
{
    struct verbs_candidate *it = &ports[port_count - 1];
    struct ibv_gid_entry *entry = &it->gids[it->gid_count++];
    *entry = (struct ibv_gid_entry){.gid_index = index, .gid_type = type};
    cr_assert_eq(inet_pton(AF_INET6, address, entry->gid.raw), 1);
}

static struct verbs_candidate *add_roce(const char *device, uint8_t port, uint8_t speed)
{
    struct verbs_candidate *it = add_port(device, port, speed);
    add_gid(0, V1, "fe80::1");
    add_gid(1, V2, "fe80::1");
    add_gid(2, V1, "::ffff:192.0.2.1");
    add_gid(3, V2, "::ffff:192.0.2.1");
    return it;
}

/* "device:port/gid" for each rail, or the status and the error. */
static const char *chosen(const char *devices, const char *gids)
{
    static char text[1024];
    struct verbs_choice rails[NET_MOST_RAILS];
    unsigned count;
    lmngr_status status = net_verbs_choose(ports, port_count, devices, gids, rails, &count);
    if (status != LMNGR_OK)
        snprintf(text, sizeof text, "%s %s", lmngr_status_name(status), lmngr_last_error());
    for (size_t i = 0, len = 0; status == LMNGR_OK && i < count; i++)
        len += (size_t)snprintf(text + len, sizeof text - len, "%s%s:%u/%u", i ? " " : "", rails[i].candidate->device,
                                rails[i].candidate->port, rails[i].gid->gid_index);
    return text;
}

Test(gids, the_best_wins_wherever_it_stands)
{
    static const struct {
        uint32_t type;
        const char *address;
    } worst_first[] = {{V2, "::"},      {V2, "::ffff:127.0.0.1"}, {V1, "::ffff:192.0.2.1"},
                       {V2, "fe80::1"}, {V2, "2001:db8::1"},      {V2, "::ffff:192.0.2.1"}};
    for (size_t count = 2; count <= LMI_COUNT(worst_first); count++) {
        for (size_t turn = 0; turn < count; turn++) {
            char expected[32];
            port_count = 0;
            add_port("a", 1, EDR);
            for (size_t i = 0; i < count; i++) /* with holes between the indices */
                add_gid((uint32_t)(3 * i + 1), worst_first[(i + count - 1 - turn) % count].type,
                        worst_first[(i + count - 1 - turn) % count].address);
            snprintf(expected, sizeof expected, "a:1/%zu", 3 * turn + 1);
            cr_assert_str_eq(chosen("", ""), expected);
        }
    }
}

Test(gids, a_self_assigned_ipv4_address_loses_to_ipv6)
{
    add_port("a", 1, EDR);
    add_gid(0, V2, "::ffff:169.254.1.1");
    add_gid(5, V2, "fd00::5");
    cr_assert_str_eq(chosen("", ""), "a:1/5");
}

Test(gids, infiniband_takes_the_first_that_is_set)
{
    add_port("a", 1, EDR);
    add_gid(0, IB, "fe80::");
    add_gid(1, IB, "fe80::2:c903:1");
    add_gid(2, IB, "fe80::2:c903:2");
    cr_assert_str_eq(chosen("", ""), "a:1/1");
}

Test(ports, the_fastest_configured_ones_are_taken_in_order_of_name)
{
    add_roce("mlx5_10", 1, HDR);
    add_roce("mlx5_2", 2, HDR);
    add_roce("mlx5_2", 1, HDR);
    add_roce("slow", 1, EDR);
    add_roce("down", 1, HDR)->attr.state = IBV_PORT_DOWN;
    add_roce("unconfigured", 1, HDR)->gid_count = 2;
    cr_assert_str_eq(chosen("", ""), "mlx5_2:1/3 mlx5_2:2/3 mlx5_10:1/3");
    add_port("ib", 1, EDR);
    add_gid(0, IB, "fe80::1");
    cr_assert_str_eq(chosen("", ""), "ib:1/0");
}

Test(ports, at_most_eight_are_taken)
{
    for (uint8_t port = 10; port > 0; port--)
        add_roce("a", port, EDR);
    cr_assert_str_eq(chosen("", ""), "a:1/3 a:2/3 a:3/3 a:4/3 a:5/3 a:6/3 a:7/3 a:8/3");
    cr_assert(strstr(chosen("a", ""), "at most 8"));
}

Test(ports, having_none_is_not_a_bad_option)
{
    cr_assert(strstr(chosen("", "3"), "LMNGR_ERR_UNSUPPORTED no InfiniBand or RoCE device"));
    add_roce("a", 1, EDR)->attr.state = IBV_PORT_INIT;
    add_port("b", 1, EDR);
    cr_assert(strstr(chosen("", ""), "LMNGR_ERR_UNSUPPORTED no RDMA port is active"));
}

static void add_mixed_ports(void)
{
    add_roce("a", 1, HDR);
    add_roce("a", 2, HDR)->attr.state = IBV_PORT_DOWN;
    add_roce("ab", 1, EDR);
    add_roce("ab", 2, EDR);
}

Test(options, override_the_choice_and_the_order, .init = add_mixed_ports)
{
    cr_assert_str_eq(chosen("ab:2,a", ""), "ab:2/3 a:1/3");
    cr_assert_str_eq(chosen("ab", "1"), "ab:1/1 ab:2/1");
    cr_assert_str_eq(chosen("ab", "0,2"), "ab:1/0 ab:2/2");
    cr_assert_str_eq(chosen("", "2"), "a:1/2");
}

Test(options, bad_values_are_named, .init = add_mixed_ports)
{
    static const char *const devices[] = {"c", "a:2", "a:3", "a:0", "a:", "a:1x", "a,", ",a", "a,a:1", "a:-1", "a:257"};
    static const char *const gids[] = {"4", "-1", "x", "1,", "1,2", "1 2", "4294967297", "1,1,1,1,1,1,1,1,1"};
    char expected[128];
    for (size_t i = 0; i < LMI_COUNT(devices); i++) {
        snprintf(expected, sizeof expected, "LMNGR_ERR_ARG LMNGR_VERBS_DEVICES=%s", devices[i]);
        cr_assert(strstr(chosen(devices[i], ""), expected), "%s", expected);
    }
    for (size_t i = 0; i < LMI_COUNT(gids); i++) {
        snprintf(expected, sizeof expected, "LMNGR_ERR_ARG LMNGR_VERBS_GID_INDEX=%s", gids[i]);
        cr_assert(strstr(chosen("", gids[i]), expected), "%s", expected);
    }
}

Test(options, blanks_do_not_matter, .init = add_mixed_ports)
{
    cr_assert_str_eq(chosen("ab:2 , a", "0, 2"), "ab:2/0 a:1/2");
    cr_assert(strstr(chosen("ab a", ""), "commas must separate"));
}

Test(ports, an_unfit_device_is_passed_over_and_named)
{
    add_roce("a", 1, HDR)->unfit = "it has no shared receive queue";
    cr_assert(strstr(chosen("", ""), "LMNGR_ERR_UNSUPPORTED a cannot be used: it has no shared receive queue"));
    cr_assert(strstr(chosen("a", ""), "it has no shared receive queue"));
    add_roce("b", 1, EDR);
    cr_assert_str_eq(chosen("", ""), "b:1/3");
}

Test(partitions, full_membership_comes_first)
{
    static const uint16_t table[] = {0x7fff, 0, 0x8000, 0x0002, 0x8005, 0x8002};
    cr_assert_eq(net_verbs_choose_pkey(table, 6, VERBS_AUTO), 4);
    cr_assert_eq(net_verbs_choose_pkey(table, 4, VERBS_AUTO), 0);
    cr_assert_eq(net_verbs_choose_pkey(table, 6, 0x0002), 5);
    cr_assert_eq(net_verbs_choose_pkey(table, 6, 0xffff), 0);
    cr_assert_eq(net_verbs_choose_pkey(table, 6, 0x8003), -1);
    cr_assert_eq(net_verbs_choose_pkey(table + 1, 2, VERBS_AUTO), -1);
}

Test(traffic_class, only_roce_v2_has_one_by_default)
{
    cr_assert_eq(net_verbs_traffic_class(&(struct ibv_gid_entry){.gid_type = V2}, VERBS_AUTO), 106);
    cr_assert_eq(net_verbs_traffic_class(&(struct ibv_gid_entry){.gid_type = V2}, 0), 0);
    cr_assert_eq(net_verbs_traffic_class(&(struct ibv_gid_entry){.gid_type = V1}, VERBS_AUTO), 0);
    cr_assert_eq(net_verbs_traffic_class(&(struct ibv_gid_entry){.gid_type = IB}, VERBS_AUTO), 0);
}

Test(rail_leaders, each_rail_has_its_own_and_a_near_one_if_possible)
{
    const int16_t rails[] = {3, 1, 0, 1}, ranks[] = {0, 0, 1, 1, 1};
    struct rail_leaders leaders = bcol_net_match_rails(rails, 4, ranks, 5);
    cr_assert_eq(leaders.count, 4);
    cr_assert_arr_eq(leaders.local_ranks, ((int[]){1, 2, 0, 3}), 4 * sizeof(int));
    leaders = bcol_net_match_rails(rails, 4, (int16_t[]){-1, -1}, 2);
    cr_assert(leaders.count == 2 && leaders.local_ranks[0] == 0 && leaders.local_ranks[1] == 1);
    const int numa_nodes[] = {3, 1, 0, 1};
    cr_assert(net_nearest(numa_nodes, 4, 1, 6) == 1 && net_nearest(numa_nodes, 4, 1, 7) == 3);
    cr_assert_eq(net_nearest(numa_nodes, 4, -1, 6), 2);
}

Test(bounds, a_node_never_exceeds_its_queue_pairs)
{
    unsigned seed = 1;
    for (int round = 0; round < 2000; round++) {
        int ranks = 1 + rand_r(&seed) % 512;
        unsigned ports_of_adapter = 1 + (unsigned)rand_r(&seed) % 2;
        size_t node_qps = verbs_node_qps((size_t)1024 << rand_r(&seed) % 10, VERBS_NODE_QPS), total = 0;
        for (int rank = 0; rank < ranks; rank++) {
            size_t peers = verbs_max_peers(node_qps, ports_of_adapter, ranks, rank);
            total += peers * ports_of_adapter;
        }
        cr_assert(total <= node_qps && node_qps <= 16384 && total >= node_qps / 2 - 2);
    }
    cr_assert_eq(verbs_max_peers(VERBS_NODE_QPS, 1, 128, 5), 64);
}

Test(bounds, queues_and_back_off_follow_the_senders)
{
    cr_assert(verbs_blocks(2) == 32 && verbs_blocks(100) >= 200 && verbs_blocks(9999) == VERBS_MOST_BLOCKS);
    cr_assert(verbs_backoff_code(2) == 8 && verbs_backoff_code(128) == 12 && verbs_backoff_code(9999) == 20);
}
