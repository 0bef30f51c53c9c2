/* Batches, regions, notifications and queues, while all goes well or the input is bad. */
#include "net/transfer/wire.h"
#include "tests/transfer/rig.h"
#include <poll.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

static bool is_readable(int fd, int timeout_ms)
{
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, timeout_ms) == 1;
}

/* A second agent in this process, and its connection to the first. */
static lmngr_peer *connect_to_us(lmngr_agent **other)
{
    size_t len;
    const void *address = lmngr_agent_address(rig.agent, &len);
    lmngr_peer *peer;
    OK(lmngr_agent_create(NULL, other));
    OK(lmngr_agent_connect(*other, address, len, PATIENCE_MS, &peer));
    return peer;
}

/* Slot i of ours goes to a slot of the target's that a prime stride picks. */
static void check_batch(struct target *target, lmngr_remote *remote, size_t count, size_t slot, bool equal)
{
    uint64_t *here = calloc(3 * count, sizeof *here), *there = here + count, *lengths = there + count, seed = count;
    unsigned char *expected = calloc(count, slot);
    CHECK(here && expected && count * slot <= MEMORY);
    fill(rig.memory, count * slot, seed);
    memset(target->memory, 0, count * slot);
    for (size_t i = 0; i < count; i++) {
        lengths[i] = equal ? slot : draw(&seed, slot + 1);
        here[i] = i * slot + draw(&seed, slot - lengths[i] + 1);
        there[i] = i * 7919 % count * slot + draw(&seed, slot - lengths[i] + 1);
        memcpy(expected + there[i], rig.memory + here[i], lengths[i]);
    }
    lmngr_batch *batch = BATCH(.local_offsets = here, .remote = remote, .remote_offsets = there, .count = count,
                               .length = slot, .lengths = equal ? NULL : lengths);
    OK(run(lmngr_put, batch));
    CHECK(memcmp(target->memory, expected, count * slot) == 0);
    memset(expected, 0xff, count * slot);
    for (size_t i = 0; i < count; i++)
        memcpy(expected + here[i], rig.memory + here[i], lengths[i]);
    memset(rig.memory, 0xff, count * slot);
    OK(run(lmngr_get, batch));
    CHECK(memcmp(rig.memory, expected, count * slot) == 0);
    free(expected);
    free(here);
}

Test(blocks, scattered_blocks_of_any_length_land_and_nothing_else_changes)
{
    struct target *target = rig_start(1, 0);
    lmngr_remote *remote = target_open(target, 0, 0, MEMORY, LMNGR_WRITABLE);
    const size_t shapes[][2] = {{1, 1},           {1, 4096},    {3000, 3},   {100, 5001},
                                {3, 3 * MIB + 1}, {2500, 4096}, {700, 17001}};
    for (size_t i = 0; i < (rig.is_slow ? 4 : LMI_COUNT(shapes)); i++)
        for (int equal = 0; equal < 2; equal++)
            check_batch(target, remote, shapes[i][0], shapes[i][1], equal);
    check_batch(target, remote, 1, rig.is_slow ? 3 * MIB : MEMORY, true);
    OK(run(lmngr_put, BATCH(.remote = remote)));
    lmngr_remote_close(remote);
    rig_end();
}

Test(blocks, bad_input_is_refused_before_any_byte_moves)
{
    struct target *target = rig_start(2, 0), *other = target + 1;
    struct bytes descriptor = target_register(target, 0, 4096, 8192, LMNGR_WRITABLE), damaged;
    lmngr_remote *remote = open_region(target->peer, &descriptor), *read_only = target_open(target, 1, 0, 4096, 0),
                 *none;
    lmngr_transfer *transfer;
    lmngr_peer *peer;
    memset(rig.memory, 1, 8192);
    const uint64_t good[] = {0, 4096}, bad[][2] = {{0, 4097}, {0, 8192}, {0, UINT64_MAX}, {0, INT64_MAX}};
    for (size_t i = 0; i < LMI_COUNT(bad); i++)
        FAILS(LMNGR_ERR_ARG,
              lmngr_put(
                  BATCH(.local_offsets = good, .remote = remote, .remote_offsets = bad[i], .count = 2, .length = 4096),
                  &transfer),
              "out of range");
    FAILS(LMNGR_ERR_ARG, lmngr_put(BATCH(BLOCK(remote, MEMORY, 0, 1)), &transfer), "local region");
    FAILS(LMNGR_ERR_ARG, lmngr_put(BATCH(BLOCK(read_only, 0, 0, 1)), &transfer), "read-only");
    FAILS(LMNGR_ERR_ARG, lmngr_put(BATCH(.remote = remote, .count = 1), &transfer), "NULL");
    FAILS(LMNGR_ERR_LIMIT, lmngr_notify(target->peer, rig.memory, LMNGR_MAX_NOTIFICATION + 1, &transfer), "the most");
    OK(run(lmngr_get, BATCH(BLOCK(read_only, 0, 0, 4096))));
    CHECK(is_all(target->memory, 16384, 0) && is_all(rig.memory, 4096, 0));

    for (size_t at = 0; at < descriptor.len; at++) {
        damaged = descriptor;
        damaged.data[at] ^= 1;
        FAILS(LMNGR_ERR_ARG, lmngr_peer_open(target->peer, damaged.data, damaged.len, 0, PATIENCE_MS, &none),
              "descriptor");
        GIVES(LMNGR_ERR_ARG, lmngr_peer_open(target->peer, descriptor.data, at, 0, PATIENCE_MS, &none));
    }
    struct descriptor altered;
    memcpy(&altered, descriptor.data, sizeof altered);
    altered.name.secret++;
    altered.checksum = descriptor_checksum(&altered);
    GIVES(LMNGR_ERR_NOT_FOUND, lmngr_peer_open(target->peer, &altered, sizeof altered, 0, PATIENCE_MS, &none));
    altered.layout++;
    altered.checksum = descriptor_checksum(&altered);
    FAILS(LMNGR_ERR_MISMATCH, lmngr_peer_open(target->peer, &altered, sizeof altered, 0, PATIENCE_MS, &none),
          "release");
    target_connect(other);
    FAILS(LMNGR_ERR_ARG, lmngr_peer_open(other->peer, descriptor.data, descriptor.len, 0, PATIENCE_MS, &none),
          "another agent");

    struct net_address address;
    memcpy(&address, target->address.data, sizeof address);
    GIVES(LMNGR_ERR_ARG, lmngr_agent_connect(rig.agent, &address, sizeof address - 1, PATIENCE_MS, &peer));
    address.id++;
    GIVES(LMNGR_ERR_ARG, lmngr_agent_connect(rig.agent, &address, sizeof address, PATIENCE_MS, &peer));
    address.layout++;
    net_address_seal(&address);
    FAILS(LMNGR_ERR_MISMATCH, lmngr_agent_connect(rig.agent, &address, sizeof address, PATIENCE_MS, &peer), "release");
    lmngr_remote_close(remote);
    lmngr_remote_close(read_only);
    rig_end();
}

Test(blocks, memory_that_cannot_be_a_region_is_refused)
{
    rig_start(0, 0);
    lmngr_local *local;
    char *page = mmap(NULL, 8192, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(munmap(page + 4096, 4096) == 0);
    FAILS(LMNGR_ERR_ARG, lmngr_agent_register(rig.agent, page, 8192, 0, &local), "not mapped");
    FAILS(LMNGR_ERR_ARG, lmngr_agent_register(rig.agent, page, 0, 0, &local), "empty");
    FAILS(LMNGR_ERR_ARG, lmngr_agent_register(rig.agent, page, 1, LMNGR_WRITABLE | LMNGR_CONSTANT, &local), "flags");
    FAILS(LMNGR_ERR_ARG, lmngr_agent_register(rig.agent, page, 4096, LMNGR_WRITABLE, &local), "read-only");
    FAILS(LMNGR_ERR_NOMEM, lmngr_agent_alloc(rig.agent, SIZE_MAX / 2, 0, &local), "larger than");
    lmngr_region region = {sizeof region, rig.memory, 4096, .fd = rig.fd, .offset = MEMORY};
    FAILS(LMNGR_ERR_ARG, lmngr_agent_register_region(rig.agent, &region, 0, &local), "too few");
    region = (lmngr_region){sizeof region, page + 4096, 4096, .fd = rig.fd, .kind = LMNGR_MEMORY_DMABUF};
    FAILS(LMNGR_ERR_UNSUPPORTED, lmngr_agent_register_region(rig.agent, &region, 0, &local), "needs RDMA");
    rig_end();
}

Test(blocks, a_way_can_be_asked_for)
{
    struct target *target = rig_start(1, 0);
    struct bytes descriptor = target_register(target, 0, 0, MIB, LMNGR_WRITABLE);
    const bool works[] = {true, way_is("mapping"), rig.is_local, way_is("rdma"), true};
    for (lmngr_way way = LMNGR_WAY_MAPPING; way <= LMNGR_WAY_MESSAGES; way++) {
        lmngr_remote *remote;
        lmngr_remote_info info = {.struct_size = sizeof info};
        lmngr_status status = lmngr_peer_open(target->peer, descriptor.data, descriptor.len, way, PATIENCE_MS, &remote);
        CHECK(status == LMNGR_OK || (status == LMNGR_ERR_UNSUPPORTED && !works[way]));
        CHECK(status != LMNGR_OK || works[way] || way == LMNGR_WAY_RDMA); /* this machine may have real adapters */
        if (status != LMNGR_OK)
            continue;
        OK(lmngr_remote_query(remote, &info));
        CHECK(info.way == way && info.len == MIB && info.flags == LMNGR_WRITABLE);
        check_batch(target, remote, 50, 10000, false);
        lmngr_remote_close(remote);
    }
    rig_end();
}

/* The block at offset 0, whose first byte the target reads with each notification, is the batch's last. */
Test(blocks, a_notification_follows_its_data)
{
    struct target *target = rig_start(1, 0);
    lmngr_remote *remote = target_open(target, 0, 0, MEMORY, LMNGR_WRITABLE);
    const uint64_t offsets[] = {4096, 0}, lengths[] = {3 * MIB, 4096};
    for (char round = 1, rounds = rig.is_slow ? 4 : 30; round < rounds; round++) {
        memset(rig.memory, round, 4096);
        lmngr_transfer *transfer =
            begin(lmngr_put, BATCH(.local_offsets = offsets, .remote = remote, .remote_offsets = offsets, .count = 2,
                                   .lengths = lengths, .notify = &round, .notify_len = 1));
        struct bytes heard = target_notification(target);
        CHECK(heard.len == 2 && heard.data[0] == round && heard.data[1] == round);
        OK(end(transfer));
    }
    OK(run(lmngr_get, BATCH(BLOCK(remote, 0, 0, 8), .notify = "")));
    CHECK(target_notification(target).len == 1);
    lmngr_remote_close(remote);
    rig_end();
}

Test(blocks, unread_notifications_are_bounded_and_none_is_lost_when_the_sender_leaves)
{
    enum { LEN = 60000 };
    rig_start(0, 0);
    lmngr_agent *sender;
    lmngr_peer *peer = connect_to_us(&sender);
    lmngr_notification got = {.struct_size = sizeof got};
    lmngr_transfer *transfer;
    uint32_t sent = 0, taken = 0, *payload = calloc(1, LEN);
    GIVES(LMNGR_PENDING, lmngr_agent_notification(rig.agent, 1, &got));
    for (lmngr_status status;
         (*payload = sent, status = lmngr_notify(peer, payload, LEN, &transfer)) != LMNGR_ERR_EXHAUSTED; sent++) {
        OK(status);
        OK(end(transfer));
    }
    CHECK(sent == 16 * MIB / LEN && strstr(lmngr_last_error(), "unread"));
    for (int round = 0; round < 2; round++) {
        for (; taken < sent; taken++) {
            CHECK(is_readable(lmngr_agent_notification_fd(rig.agent), 0));
            OK(lmngr_agent_notification(rig.agent, 0, &got));
            CHECK(*(uint32_t *)got.payload == taken && *lmngr_peer_name(got.peer));
            free(got.payload);
            lmngr_peer_release(got.peer);
        }
        CHECK(!is_readable(lmngr_agent_notification_fd(rig.agent), 0));
        if (round > 0)
            break;
        for (transfer = NULL; sent < taken + 1000;) {
            lmngr_transfer *earlier = transfer;
            if (lmngr_notify(peer, &sent, sizeof sent, &transfer) != LMNGR_OK) /* until the credit has come */
                continue;
            lmngr_transfer_free(earlier);
            sent++;
        }
        OK(end(transfer));
        OK(lmngr_agent_close(sender));
    }
    GIVES(LMNGR_ERR_STATE, lmngr_notify(peer, "", 0, &transfer));
    lmngr_peer_release(peer);
    free(payload);
    rig_end();
}

Test(blocks, finished_transfers_show_on_a_descriptor)
{
    enum { COUNT = 40, LEN = 300 * KIB };
    struct target *target = rig_start(1, 0);
    lmngr_remote *remote = target_open(target, 0, 0, MEMORY, LMNGR_WRITABLE);
    lmngr_transfer *transfers[COUNT];
    size_t count = rig.is_slow ? 8 : COUNT;
    fill(rig.memory, count * LEN, 1);
    for (size_t i = 0; i < count; i++) {
        transfers[i] = begin(lmngr_put, BATCH(BLOCK(remote, i * LEN, i * LEN, LEN)));
        OK(lmngr_transfer_report(transfers[i], &transfers[i]));
    }
    lmngr_remote_close(remote);
    void *tag;
    for (size_t i = 0; i < count; i++) {
        CHECK(is_readable(lmngr_agent_completion_fd(rig.agent), PATIENCE_MS));
        OK(lmngr_agent_completion(rig.agent, 0, &tag));
        lmngr_transfer **slot = tag;
        OK(lmngr_transfer_wait(*slot, 0));
        OK(lmngr_transfer_report(*slot, NULL));
        lmngr_transfer_free(*slot);
        *slot = NULL;
    }
    CHECK(!is_readable(lmngr_agent_completion_fd(rig.agent), 0) &&
          memcmp(rig.memory, target->memory, count * LEN) == 0);
    GIVES(LMNGR_PENDING, lmngr_agent_completion(rig.agent, 0, &tag));
    rig_end();
}

static void move_own_part(void *arg, size_t thread)
{
    enum { PART = MIB };
    struct target *target = rig.targets;
    lmngr_remote *remote = open_region(target->peer, arg);
    uint64_t seed = thread, at = thread * PART;
    for (int round = 0; round < (rig.is_slow ? 4 : 40); round++) {
        size_t len = 1 + draw(&seed, round % 2 ? PART : 5000);
        fill(rig.memory + at, len, seed);
        OK(run(lmngr_put, BATCH(BLOCK(remote, at, at, len))));
        memset(rig.memory + at, 0xff, len);
        OK(run(lmngr_get, BATCH(BLOCK(remote, at, at, len))));
        CHECK(rig.memory[at + len - 1] < 0x80 && memcmp(rig.memory + at, target->memory + at, len) == 0);
    }
    lmngr_remote_close(remote);
}

Test(blocks, threads_share_an_agent_and_a_peer)
{
    struct bytes descriptor = target_register(rig_start(1, 0), 0, 0, MEMORY, LMNGR_WRITABLE);
    run_threads(4, move_own_part, &descriptor);
    rig_end();
}

Test(blocks, a_pool_that_grows_needs_no_new_descriptor)
{
    enum { LEN = 64 * KIB };
    rig_start(0, 0);
    lmngr_agent *other;
    lmngr_peer *peer = connect_to_us(&other);
    lmngr_pool *pool = MAKE_POOL(.block_size = LEN, .list_size = 1, .max_list_size = 4,
                                 .flags = way_is("single-copy") ? LMNGR_POOL_PRIVATE : 0);
    lmngr_local *local, *source;
    lmngr_block *blocks[3];
    OK(lmngr_agent_register_pool(rig.agent, pool, LMNGR_WRITABLE, &local));
    OK(lmngr_agent_alloc(other, 4 * LEN, 0, &source));
    unsigned char *bytes = lmngr_local_addr(source);
    fill(bytes, 4 * LEN, 5);
    struct bytes descriptor = descriptor_of(local);
    lmngr_remote *remote = open_region(peer, &descriptor);
    for (size_t i = 0; i < 3; i++) {
        blocks[i] = take(pool);
        lmngr_batch batch = {sizeof batch, source, BLOCK(remote, 0, 0, (i + 1) * LEN + 1)};
        FAILS(LMNGR_ERR_ARG, run(lmngr_put, &batch), "out of range");
        CHECK(is_all(lmngr_block_addr(blocks[i]), LEN, 0));
        batch.length--;
        OK(run(lmngr_put, &batch));
        CHECK(memcmp(lmngr_local_addr(local), bytes, batch.length) == 0 && lmngr_local_len(local) == batch.length);
    }
    size_t trimmed;
    OK(lmngr_free_bulk(blocks, 3));
    CHECK(lmngr_trim(pool, &trimmed) == LMNGR_OK && trimmed == 0);
    FAILS(LMNGR_ERR_STATE, lmngr_destroy(pool), "region");
    OK(lmngr_local_close(local));
    OK(lmngr_destroy(pool));
    OK(lmngr_agent_close(other));
    OK(lmngr_local_close(source));
    lmngr_remote_close(remote);
    lmngr_peer_release(peer);
    rig_end();
}

static size_t count_lines(const char *path, const char *word)
{
    FILE *file = fopen(path, "r");
    size_t count = 0;
    CHECK(file);
    for (char line[512]; fgets(line, sizeof line, file);)
        count += strstr(line, word) != NULL;
    fclose(file);
    return count;
}

static size_t pinned_kib(void)
{
    FILE *file = fopen("/proc/self/status", "r");
    size_t kib = 0;
    CHECK(file);
    for (char line[512]; fgets(line, sizeof line, file);)
        kib = strncmp(line, "VmPin:", 6) == 0 ? strtoul(line + 6, NULL, 10) : kib;
    fclose(file);
    return kib;
}

Test(blocks, views_of_one_buffer_share_its_registration_and_its_mapping)
{
    enum { VIEWS = 10000, LEN = 100 };
    static lmngr_local *views[VIEWS];
    lmngr_remote *remotes[20];
    rig_start(0, 0);
    lmngr_agent *other;
    lmngr_peer *peer = connect_to_us(&other);
    lmngr_local *whole, *copy;
    size_t count = rig.is_slow ? VIEWS / 10 : VIEWS, unregistered = pinned_kib();
    OK(lmngr_agent_alloc(rig.agent, VIEWS * LEN, 0, &whole));
    OK(lmngr_agent_alloc(other, LEN, 0, &copy));
    unsigned char *bytes = lmngr_local_addr(whole);
    fill(bytes, VIEWS * LEN, 9);
    size_t pinned = pinned_kib(), mappings = count_lines("/proc/self/maps", "lmngr-pool");
    CHECK(!way_is("rdma") || pinned >= unregistered + 2 * VIEWS * LEN / KIB); /* on both rails */
    for (size_t i = 0; i < count; i++)
        OK(lmngr_agent_register(rig.agent, bytes + i * LEN, LEN, 0, &views[i]));
    CHECK(pinned_kib() == pinned);
    OK(lmngr_local_revoke(whole));
    for (size_t i = 0; i < LMI_COUNT(remotes); i++) {
        struct bytes descriptor = descriptor_of(views[i * 37]);
        OK(lmngr_peer_open(peer, descriptor.data, descriptor.len, 0, PATIENCE_MS, &remotes[i]));
        OK(run(lmngr_get, &(lmngr_batch){sizeof(lmngr_batch), copy, BLOCK(remotes[i], 0, 0, LEN)}));
        CHECK(memcmp(lmngr_local_addr(copy), bytes + i * 37 * LEN, LEN) == 0);
    }
    CHECK(count_lines("/proc/self/maps", "lmngr-pool") == mappings + (rig.is_local ? 2 : 0)); /* it and the gates */
    for (size_t i = 0; i < LMI_COUNT(remotes); i++)
        lmngr_remote_close(remotes[i]);
    OK(lmngr_local_close(whole));
    for (size_t i = 0; i < count; i++)
        OK(lmngr_local_close(views[i]));
    OK(lmngr_local_close(copy));
    lmngr_peer_release(peer);
    OK(lmngr_agent_close(other));
    rig_end();
}
