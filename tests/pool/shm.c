#include "tests/pool/shared.h"

#include "lmngr/nc/shm_link.h"
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

TestSuite(shm, .timeout = 200);

static size_t mapping_len_at(const void *addr)
{
    FILE *maps = fopen("/proc/self/maps", "r");
    CHECK(maps);
    size_t len = 0;
    for (char line[1024], *rest; fgets(line, sizeof line, maps);) {
        uintptr_t start = strtoull(line, &rest, 16), end = strtoull(rest + 1, NULL, 16);
        if (start <= (uintptr_t)addr && (uintptr_t)addr < end)
            len = end - start;
    }
    fclose(maps);
    return len;
}

Test(shm, a_peer_shares_the_block_and_nothing_outlasts_the_last_region)
{
    size_t descriptors = count_entries("/proc/self/fd");
    struct shared shared = share(NULL);
    finish_child(start_child(increment_as_peer, &shared));
    increment_as_peer(&shared);
    CHECK(shared.bytes[0] == 2);
    void *view;
    OK(lmngr_shm_attach(&shared.key, &view));
    unshare_pool(&shared);
    CHECK(((char *)view)[shared.offset] == 2 && !lmngr_shm_owner_alive(&shared.key));
    GIVES(LMNGR_ERR_ARG, lmngr_shm_detach(&shared.key, (char *)view + 1));
    OK(lmngr_shm_detach(&shared.key, view));
    GIVES(LMNGR_ERR_ARG, lmngr_shm_detach(&shared.key, view));
    GIVES(LMNGR_ERR_PEER, lmngr_shm_attach(&shared.key, &view));
    CHECK(count_entries("/proc/self/fd") == descriptors);

    struct shared next = share(NULL);
    CHECK(memcmp(next.key.owner, shared.key.owner, sizeof next.key.owner) == 0 && next.key.id != shared.key.id);
    FAILS(LMNGR_ERR_PEER, lmngr_shm_attach(&shared.key, &view), "no longer has");
    next.key.len++;
    FAILS(LMNGR_ERR_PEER, lmngr_shm_attach(&next.key, &view), "the key says");
    unshare_pool(&next);
}

Test(shm, find_wants_the_whole_range_in_one_region_even_off_a_page)
{
    struct shared first = share(PARAMS(.block_size = 1000, .alignment = 8, .list_size = 1, .max_list_size = 2));
    struct shared second = first;
    second.bytes = lmngr_block_addr(second.block = take(first.pool));
    OK(lmngr_shm_find(second.bytes + 10, 990, &second.key, &second.offset));
    CHECK(second.offset == 10 && second.key.len == 1000 && second.key.id != first.key.id);
    increment_as_peer(&second);
    CHECK(second.bytes[10] == 1);
    GIVES(LMNGR_ERR_NOT_FOUND, lmngr_shm_find(first.bytes + 999, 2, &second.key, &second.offset));
    GIVES(LMNGR_ERR_NOT_FOUND, lmngr_shm_find(first.bytes - 1, 1, &second.key, &second.offset));
    GIVES(LMNGR_ERR_NOT_FOUND, lmngr_shm_find(first.bytes, SIZE_MAX, &second.key, &second.offset));
    cr_assert_str_eq(lmngr_last_error(), "no error");
    OK(lmngr_free(second.block));
    unshare_pool(&first);
}

Test(shm, regions_may_lie_inside_one_another)
{
    struct shared outer = share(NULL);
    struct mock mock;
    mock_start(&mock, 0, 0);
    OK(lmngr_append_nc(outer.pool, mock.nc));
    lmngr_region given = *(const lmngr_region *)lmngr_block_handle(outer.block, mock.nc);
    CHECK(ftruncate(given.fd, 0) != 0);
    given.addr = outer.bytes + 4096;
    given.offset = given.len = 4096;
    struct shared inner = share(PARAMS(.block_size = 4096, .memory = &given));
    increment_as_peer(&inner);
    CHECK(outer.bytes[4096] == 1);
    lmngr_shm_key key;
    size_t offset;
    OK(lmngr_shm_find(outer.bytes + 9000, 1, &key, &offset));
    CHECK(key.id == outer.key.id && offset == 9000);
    unshare_pool(&inner);
    unshare_pool(&outer);
    mock_end(&mock);
}

Test(shm, a_peer_can_map_just_a_part_of_a_region)
{
    struct shared shared = share(PARAMS(.block_size = 64 * MIB, .list_size = 1));
    size_t page = (size_t)getpagesize(), offset = 40 * MIB + page - 3;
    char *part, *again;
    OK(lmi_shm_attach_part(&shared.key, offset, 6, 0, (void **)&part));
    OK(lmi_shm_attach_part(&shared.key, offset + 5, 1, 0, (void **)&again));
    memcpy(part, "part!", 6);
    CHECK(strcmp(shared.bytes + offset, "part!") == 0 && mapping_len_at(part) == 2 * page);
    OK(lmngr_shm_detach(&shared.key, part));
    shared.bytes[offset + 5] = 9;
    CHECK(*again == 9);
    OK(lmngr_shm_detach(&shared.key, again));
    GIVES(LMNGR_ERR_ARG, lmi_shm_attach_part(&shared.key, 64 * MIB - 1, 2, 0, (void **)&part));
    GIVES(LMNGR_ERR_ARG, lmi_shm_attach_part(&shared.key, 1, SIZE_MAX, 0, (void **)&part));
    GIVES(LMNGR_ERR_ARG, lmi_shm_attach_part(&shared.key, 0, 0, 0, (void **)&part));
    unshare_pool(&shared);
}

Test(shm, memory_without_a_descriptor_is_refused)
{
    lmngr_nc *nc;
    lmngr_pool *pool = MAKE_POOL(.flags = LMNGR_POOL_PRIVATE);
    OK(lmngr_nc_create_shm(&nc));
    OK(lmngr_init(pool));
    FAILS(LMNGR_ERR_REGISTER, lmngr_append_nc(pool, nc), "memory that a descriptor backs");
    OK(lmngr_nc_destroy(nc));
    OK(lmngr_destroy(pool));
}

static int channel[2];

/* With an argument, it uses up its descriptors before it tells its key. */
static void own_and_idle(void *out_of_descriptors)
{
    struct shared shared = share(NULL);
    if (out_of_descriptors) {
        CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){64, 64}) == 0);
        while (dup(channel[1]) >= 0)
            ;
    }
    CHECK(write(channel[1], &shared, sizeof shared) == sizeof shared);
    pause();
}

static pid_t start_owner(struct shared *shared, bool out_of_descriptors)
{
    CHECK(pipe(channel) == 0);
    pid_t owner = start_child(own_and_idle, out_of_descriptors ? shared : NULL);
    close(channel[1]);
    CHECK(read(channel[0], shared, sizeof *shared) == sizeof *shared);
    return owner;
}

static void signal_and_await(pid_t child, int signal)
{
    CHECK(kill(child, signal) == 0 && waitpid(child, NULL, WUNTRACED) == child);
}

static void expect_dead_owner(void *shared)
{
    void *view;
    GIVES(LMNGR_ERR_PEER, lmngr_shm_attach(&((struct shared *)shared)->key, &view));
}

static pid_t start_waiting_peer(void (*run)(void *), struct shared *shared)
{
    pid_t peer = start_child(run, shared);
    usleep(50000);
    CHECK(waitpid(peer, NULL, WNOHANG) == 0);
    return peer;
}

Test(shm, a_stopped_owner_is_waited_for_and_a_killed_one_is_not)
{
    struct shared shared;
    pid_t owner = start_owner(&shared, false);
    signal_and_await(owner, SIGSTOP);
    /* More probes than its socket can queue. */
    for (int i = 0; i < 4200; i++)
        CHECK(lmngr_shm_owner_alive(&shared.key));
    pid_t peer = start_waiting_peer(increment_as_peer, &shared);
    kill(owner, SIGCONT);
    finish_child(peer);

    signal_and_await(owner, SIGSTOP);
    peer = start_waiting_peer(expect_dead_owner, &shared);
    signal_and_await(owner, SIGKILL);
    finish_child(peer);
    CHECK(!lmngr_shm_owner_alive(&shared.key));
}

Test(shm, an_attach_gives_up_on_an_owner_that_stays_stopped)
{
    struct shared shared;
    void *view;
    pid_t owner = start_owner(&shared, false);
    signal_and_await(owner, SIGSTOP);
    setenv("LMNGR_TIMEOUT", "0.1", 1);
    FAILS(LMNGR_ERR_TIMEOUT, lmngr_shm_attach(&shared.key, &view), "stopped");
    signal_and_await(owner, SIGKILL);
}

static bool is_in_a_socket_name(uint64_t word)
{
    char text[20], line[512];
    bool found = false;
    snprintf(text, sizeof text, "%" PRIx64, word);
    FILE *sockets = fopen("/proc/net/unix", "r");
    CHECK(sockets);
    while (fgets(line, sizeof line, sockets))
        found |= strstr(line, text) != NULL;
    fclose(sockets);
    return found;
}

Test(shm, only_a_whole_key_opens_a_region_and_no_list_of_sockets_shows_one)
{
    struct shared shared = share(NULL), other = share(NULL);
    void *view;
    CHECK(!is_in_a_socket_name(shared.key.owner[1]) && !is_in_a_socket_name(shared.key.id));
    const uint64_t wrong_ids[] = {0, 1, 2, other.key.id - 1, other.key.id + 1};
    for (size_t i = 0; i < LMI_COUNT(wrong_ids); i++) {
        lmngr_shm_key key = shared.key;
        key.id = wrong_ids[i];
        FAILS(LMNGR_ERR_PEER, lmngr_shm_attach(&key, &view), "damaged");
    }
    shared.key.owner[1]++;
    FAILS(LMNGR_ERR_PEER, lmngr_shm_attach(&shared.key, &view), "damaged");
    unshare_pool(&shared);
    unshare_pool(&other);
}

static long faults_to_read(const volatile char *bytes, size_t len)
{
    struct rusage before, after;
    getrusage(RUSAGE_THREAD, &before);
    for (size_t at = 0; at < len; at += 4096)
        (void)bytes[at];
    getrusage(RUSAGE_THREAD, &after);
    return after.ru_minflt - before.ru_minflt;
}

Test(shm, a_peers_view_is_aligned_for_the_owners_huge_pages)
{
    enum { HUGE = 2 * MIB, LEN = 16 * MIB, SKIPPED = 3 * 4096 };
    struct shared shared = share(PARAMS(.block_size = LEN, .list_size = 1, .huge_pages = LMNGR_HUGE_PREFER));
    char *view, *part;
    OK(lmngr_shm_attach(&shared.key, (void **)&view));
    OK(lmi_shm_attach_part(&shared.key, SKIPPED, LEN - SKIPPED, 0, (void **)&part));
    CHECK((uintptr_t)view % HUGE == 0 && (uintptr_t)part % HUGE == SKIPPED);
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__) /* their shadows fault too */
    CHECK(query(shared.pool).huge_bytes < LEN || faults_to_read(view, LEN) < 4 * LEN / HUGE);
#else
    (void)faults_to_read;
#endif
    OK(lmngr_shm_detach(&shared.key, part));
    OK(lmngr_shm_detach(&shared.key, view));
    unshare_pool(&shared);
}

Test(shm, peers_can_read_a_file_that_is_open_only_for_reading)
{
    char path[] = "/tmp/lmngr-test-XXXXXX", text[4096] = "weights", *view;
    int writer = mkstemp(path), fd = open(path, O_RDONLY);
    CHECK(unlink(path) == 0 && write(writer, text, sizeof text) == sizeof text && close(writer) == 0);
    lmngr_region file = {sizeof file, mmap(NULL, sizeof text, PROT_READ, MAP_SHARED, fd, 0), sizeof text, .fd = fd};
    struct shared shared = share(PARAMS(.block_size = sizeof text, .memory = &file, .access = LMNGR_ACCESS_READ));
    OK(lmngr_shm_attach(&shared.key, (void **)&view));
    CHECK(strcmp(view, text) == 0);
    OK(lmngr_shm_detach(&shared.key, view));
    unshare_pool(&shared);
}

Test(shm, an_owner_with_no_free_descriptor_still_serves)
{
    struct shared shared;
    pid_t owner = start_owner(&shared, true);
    for (int i = 0; i < 3; i++)
        increment_as_peer(&shared);
    signal_and_await(owner, SIGKILL);
}

Test(shm, silent_clients_hold_nobody_up)
{
    struct shared shared = share(NULL);
    int clients[100];
    for (uint64_t i = 0; i < LMI_COUNT(clients); i++)
        clients[i] = connect_by_hand(&shared.key, i % 2 * shared.key.id);
    increment_as_peer(&shared);
    CHECK(shared.bytes[0] == 1);
    for (size_t i = 0; i < LMI_COUNT(clients); i++) /* the owner hangs up on each */
        while (recv(clients[i], &(char){0}, 1, 0) > 0)
            ;
    unshare_pool(&shared);
}

static void linger(void *view)
{
    CHECK(msync(view, 1, MS_ASYNC) != 0);
    CHECK(write(channel[1], "", 1) == 1);
    pause();
}

Test(shm, a_forked_child_keeps_neither_the_owner_alive_nor_its_attachments)
{
    struct shared shared = share(NULL);
    void *view;
    char byte;
    OK(lmngr_shm_attach(&shared.key, &view));
    CHECK(pipe(channel) == 0);
    pid_t child = start_child(linger, view);
    close(channel[1]);
    CHECK(read(channel[0], &byte, 1) == 1);
    OK(lmngr_shm_detach(&shared.key, view));
    unshare_pool(&shared);
    unshare_pool((shared = share(NULL), &shared));
    CHECK(!lmngr_shm_owner_alive(&shared.key));
    signal_and_await(child, SIGKILL);
}

static void share_and_attach(void *unused, size_t me)
{
    (void)unused, (void)me;
    for (int round = 0; round < 50; round++) {
        struct shared shared = share(PARAMS(.list_size = 1));
        increment_as_peer(&shared);
        CHECK(shared.bytes[0] == 1);
        unshare_pool(&shared);
    }
}

Test(shm, threads_start_use_and_stop_the_server_at_once)
{
    run_threads(3, share_and_attach, NULL);
}
