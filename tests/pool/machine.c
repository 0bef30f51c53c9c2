/* Needs the guest: two NUMA nodes, and a root that may change users and set huge pages aside. */
#include "tests/pool/shared.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

static void require_guest(void)
{
    if (!getenv("GUEST"))
        cr_skip_test("this changes the machine, so it runs only under tests/guest-run --guest");
}

TestSuite(machine, .init = require_guest, .timeout = 280);

static void move_to_node(int node)
{
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(2 * (size_t)node, &cpus);
    CHECK(sched_setaffinity(0, sizeof cpus, &cpus) == 0);
}

/* Pages are touched from the other node, where they would land if the pool did nothing. */
static void expect_on_node(lmngr_params *params, int node)
{
    params->list_size = 1;
    params->max_list_size = 2;
    lmngr_pool *pool = make_pool(params);
    move_to_node(1 - node);
    lmngr_block *blocks[2];
    OK(lmngr_alloc_bulk(pool, blocks, 2));
    for (size_t i = 0; i < 2; i++) {
        void *page = memset(lmngr_block_addr(blocks[i]), 1, 4 * KIB);
        int found = -1;
        CHECK(syscall(SYS_move_pages, 0, 1UL, &page, NULL, &found, 0) == 0 && found == node);
    }
    CHECK(query(pool).numa_node == node);
    OK(lmngr_free_bulk(blocks, 2));
    OK(lmngr_destroy(pool));
}

Test(machine, pages_land_on_the_node_that_is_asked_for)
{
    for (int node = 0; node < 2; node++) {
        expect_on_node(PARAMS(.placement = LMNGR_PLACE_NODE, .numa_node = node), node);
        expect_on_node(PARAMS(.placement = LMNGR_PLACE_NODE, .numa_node = node, .flags = LMNGR_POOL_PRIVATE), node);
        move_to_node(node);
        expect_on_node(PARAMS(.placement = LMNGR_PLACE_CALLER), node);
    }
    expect_on_node(PARAMS(.placement = LMNGR_PLACE_DEVICE, .device = "far0"), 1);
    expect_on_node(PARAMS(.placement = LMNGR_PLACE_DEVICE, .device = "rxe-far"), 1);
    lmngr_pool *anywhere = MAKE_POOL(.placement = LMNGR_PLACE_DEVICE, .device = "rxe0");
    CHECK(query(anywhere).numa_node == -1);
    OK(lmngr_destroy(anywhere));

    lmngr_device devices[3] = {{.struct_size = sizeof devices[0]}};
    size_t count;
    OK(lmngr_list_devices(1, devices, 3, &count));
    CHECK(count == 3 && strcmp(devices[0].name, "rxe-far") == 0 && devices[0].distance == 10);
    CHECK(strcmp(devices[1].name, "rxe0") == 0 && devices[1].distance == -1 && strcmp(devices[2].name, "rxe1") == 0);
    OK(lmngr_list_devices(0, devices, 1, &count));
    CHECK(count == 3 && devices[0].numa_node == 1 && devices[0].distance == 20);
}

static void set_huge_pages(int count)
{
    FILE *setting = fopen("/proc/sys/vm/nr_hugepages", "w");
    CHECK(setting && fprintf(setting, "%d\n", count) > 0 && fclose(setting) == 0);
}

#define HUGE_BLOCKS(mode, ...) PARAMS(.block_size = 2 * MIB, .huge_pages = LMNGR_HUGE_##mode, __VA_ARGS__)

static size_t page_size_of(const lmngr_params *params)
{
    struct shared shared = share(params);
    increment_as_peer(&shared);
    CHECK(shared.bytes[0] == 1);
    size_t page_size = query(shared.pool).page_size;
    unshare_pool(&shared);
    return page_size;
}

Test(machine, when_huge_pages_run_out_prefer_goes_on_and_require_fails_cleanly)
{
    setenv("LMNGR_COLLAPSE", "0", 1); /* or it would get transparent ones */
    set_huge_pages(2);
    CHECK(page_size_of(HUGE_BLOCKS(OFF, .list_size = 2)) == 4 * KIB);
    CHECK(page_size_of(HUGE_BLOCKS(PREFER, .list_size = 2)) == 2 * MIB);
    CHECK(page_size_of(HUGE_BLOCKS(PREFER, .list_size = 3)) == 4 * KIB);
    CHECK(page_size_of(HUGE_BLOCKS(PREFER, .list_size = 1, .max_list_size = 3)) == 4 * KIB);
    CHECK(page_size_of(PARAMS(.huge_pages = LMNGR_HUGE_REQUIRE)) == 2 * MIB);
    expect_on_node(PARAMS(.huge_pages = LMNGR_HUGE_REQUIRE, .placement = LMNGR_PLACE_NODE, .numa_node = 1), 1);

    lmngr_pool *large = make_pool(HUGE_BLOCKS(REQUIRE, .list_size = 3));
    FAILS(LMNGR_ERR_NOMEM, lmngr_init(large), "vm.nr_hugepages");
    lmngr_pool *growing = make_pool(HUGE_BLOCKS(REQUIRE, .list_size = 1, .max_list_size = 3));
    lmngr_block *blocks[3];
    OK(lmngr_alloc_bulk(growing, blocks, 2));
    FAILS(LMNGR_ERR_NOMEM, lmngr_alloc(growing, &blocks[2]), "huge pages");
    set_huge_pages(4);
    OK(lmngr_alloc(growing, &blocks[2]));
    OK(lmngr_free_bulk(blocks, 3));
    OK(lmngr_trim(growing, NULL));
    OK(lmngr_init(large));
    OK(lmngr_destroy(large));
    OK(lmngr_destroy(growing));
    set_huge_pages(0);
}

static bool is_sent_a_descriptor(const lmngr_shm_key *key)
{
    char answer[64], control[64];
    struct iovec payload = {answer, sizeof answer};
    struct msghdr message = {
        .msg_iov = &payload, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
    for (int tries = 0; tries < 3; tries++) { /* a client that is slow to ask is turned away */
        message.msg_controllen = sizeof control;
        CHECK(recvmsg(connect_by_hand(key, key->id), &message, 0) > 0);
        if (message.msg_controllen > 0)
            return true;
    }
    return false;
}

static void ask_as_another_user(void *arg)
{
    const struct shared *shared = arg;
    void *view;
    CHECK(is_sent_a_descriptor(&shared->key));
    CHECK(setuid(1234) == 0);
    CHECK(!is_sent_a_descriptor(&shared->key));
    FAILS(LMNGR_ERR_PEER, lmngr_shm_attach(&shared->key, &view), "another user");
}

/* Here every user, the owner's own too, looks like the same unmapped one. */
static void own_in_empty_user_namespace(void *unused)
{
    (void)unused;
    CHECK(unshare(CLONE_NEWUSER) == 0);
    struct shared shared = share(NULL);
    CHECK(!is_sent_a_descriptor(&shared.key));
}

static void ask_once_descriptors_are_free(void *shared)
{
    CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){128, 128}) == 0);
    increment_as_peer(shared);
}

/* The user that unmapped ones look like is a real one in the first namespace, and must be told so with no descriptor.
 */
static void own_as_nobody(void *unused)
{
    (void)unused;
    CHECK(setuid(65534) == 0 && setrlimit(RLIMIT_NOFILE, &(struct rlimit){64, 128}) == 0);
    struct shared shared = share(NULL);
    while (dup(STDERR_FILENO) >= 0)
        ;
    finish_child(start_child(ask_once_descriptors_are_free, &shared));
}

static void ask_from_a_container(void *shared)
{
    CHECK(unshare(CLONE_NEWPID | CLONE_NEWNS | CLONE_NEWIPC) == 0);
    CHECK(mount("none", "/dev/shm", "tmpfs", 0, "size=4k") == 0);
    finish_child(start_child(increment_as_peer, shared));
}

Test(machine, shared_memory_crosses_pid_namespaces_but_not_users)
{
    struct shared shared = share(NULL);
    finish_child(start_child(ask_as_another_user, &shared));
    finish_child(start_child(own_in_empty_user_namespace, NULL));
    finish_child(start_child(own_as_nobody, NULL));
    finish_child(start_child(ask_from_a_container, &shared));
    CHECK(shared.bytes[0] == 1);
    unshare_pool(&shared);
}
