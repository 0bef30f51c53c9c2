#include "tests/transfer/rig.h"

#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

struct rig rig;

enum order { START, REGISTER, CLOSE_REGION, NOTIFICATION, HAMMER, CLOSE_AGENT };

struct command {
    enum order order;
    size_t slot, offset, len;
    unsigned flags;
    struct bytes address, descriptor;
};

bool way_is(const char *way)
{
    return strcmp(rig.way, way) == 0;
}

static void choose_way(void)
{
    const char *way = getenv("WAY");
    rig.way = way ? way : "mapping";
    rig.is_local = way_is("mapping") || way_is("single-copy");
    rig.is_slow = way_is("rdma") || way_is("ofi");
    setenv("LMNGR_TCP_INTERFACES", way_is("namespaces") ? "wire0,wire1" : "lo", 1);
    setenv("LMNGR_ALLOW_PTRACE", "1", 1);
    if (way_is("tcp") || way_is("ofi") || way_is("rdma"))
        setenv("LMNGR_TRANSPORTS", way_is("rdma") ? "verbs" : rig.way, 1);
    if (way_is("ofi")) {
        setenv("LMNGR_OFI_PROVIDER", "tcp", 1);
        setenv("LMNGR_OFI_INTERFACE", "lo", 1);
        setenv("FI_TCP_IFACE", "lo", 1);
    }
    if (way_is("namespaces")) {
        setenv("LMNGR_TRANSPORTS", "shm,tcp", 1);
        rig.way = "tcp";
    }
}

static struct bytes bytes_of(const void *data, size_t len)
{
    struct bytes bytes = {.len = len};
    CHECK(len < sizeof bytes.data);
    memcpy(bytes.data, data, len);
    return bytes;
}

static struct bytes address_of(const lmngr_agent *agent)
{
    size_t len;
    const void *address = lmngr_agent_address(agent, &len);
    return bytes_of(address, len);
}

struct bytes descriptor_of(const lmngr_local *local)
{
    size_t len;
    const void *descriptor = lmngr_local_descriptor(local, &len);
    return bytes_of(descriptor, len);
}

lmngr_local *make_region(lmngr_agent *agent, unsigned char *memory, int fd, size_t offset, size_t len, unsigned flags)
{
    lmngr_local *local;
    lmngr_region region = {sizeof region, memory + offset, len, .fd = way_is("single-copy") ? -1 : fd,
                           .offset = offset};
    OK(lmngr_agent_register_region(agent, &region, flags, &local));
    return local;
}

lmngr_remote *open_region(lmngr_peer *peer, const struct bytes *descriptor)
{
    lmngr_remote *remote;
    lmngr_remote_info info = {.struct_size = sizeof info};
    OK(lmngr_peer_open(peer, descriptor->data, descriptor->len, LMNGR_WAY_AUTO, PATIENCE_MS, &remote));
    /* A faster network takes over a moment after the first frame. */
    for (int waited_ms = 0; OK(lmngr_remote_query(remote, &info)), strcmp(info.way_name, rig.way) != 0; waited_ms++) {
        CHECK(!rig.is_local && waited_ms < PATIENCE_MS);
        usleep(1000);
    }
    return remote;
}

lmngr_transfer *begin(mover *move, const lmngr_batch *batch)
{
    lmngr_transfer *transfer;
    OK(move(batch, &transfer));
    return transfer;
}

lmngr_status end(lmngr_transfer *transfer)
{
    lmngr_status status = lmngr_transfer_wait(transfer, PATIENCE_MS);
    CHECK(status != LMNGR_PENDING);
    lmngr_transfer_free(transfer);
    return status;
}

lmngr_status run(mover *move, const lmngr_batch *batch)
{
    lmngr_transfer *transfer;
    lmngr_status status = move(batch, &transfer);
    return status == LMNGR_OK ? end(transfer) : status;
}

void fill(unsigned char *bytes, size_t len, uint64_t seed)
{
    for (size_t at = 0; at < len; at += sizeof seed) {
        uint64_t word = (seed + at + 1) * 0x9e3779b97f4a7c15U & 0x7f7f7f7f7f7f7f7fU;
        if (len - at >= sizeof word)
            memcpy(bytes + at, &word, sizeof word);
        else
            memcpy(bytes + at, &word, len - at);
    }
}

bool is_all(const unsigned char *bytes, size_t len, unsigned char value)
{
    return len == 0 || (bytes[0] == value && memcmp(bytes, bytes + 1, len - 1) == 0);
}

/* ---- In a target ---- */

static void answer(const struct target *target, struct bytes bytes)
{
    CHECK(write(target->socket, &bytes, sizeof bytes) == sizeof bytes);
}

static lmngr_status hammer(const struct target *target, const struct command *command)
{
    lmngr_peer *peer;
    rig.local = make_region(rig.agent, target->memory, target->fd, 0, MEMORY, 0);
    OK(lmngr_agent_connect(rig.agent, command->address.data, command->address.len, PATIENCE_MS, &peer));
    lmngr_remote *remote = open_region(peer, &command->descriptor);
    lmngr_status status = run(lmngr_put, BATCH(BLOCK(remote, 0, 0, command->len)));
    answer(target, (struct bytes){0});
    while (status == LMNGR_OK)
        status = run(lmngr_put, BATCH(BLOCK(remote, 0, 0, command->len)));
    lmngr_remote_close(remote);
    lmngr_peer_release(peer);
    OK(lmngr_local_close(rig.local));
    return status;
}

static struct bytes take_notification(const struct target *target)
{
    lmngr_notification notification = {.struct_size = sizeof notification};
    OK(lmngr_agent_notification(rig.agent, PATIENCE_MS, &notification));
    struct bytes bytes = bytes_of(notification.payload, notification.len);
    bytes.data[bytes.len++] = (char)target->memory[0];
    lmngr_peer_release(notification.peer);
    free(notification.payload);
    return bytes;
}

static void serve(void *arg)
{
    const struct target *target = arg;
    lmngr_local *regions[SLOTS] = {0};
    const char *far = getenv("FAR_NAMESPACE");
    if (far)
        CHECK(setns(open(far, O_RDONLY), CLONE_NEWNET) == 0);
    for (struct command command; read(target->socket, &command, sizeof command) == sizeof command;) {
        struct bytes bytes = {0};
        if (command.order == START) {
            OK(lmngr_agent_create(&(lmngr_agent_params){sizeof(lmngr_agent_params), PATIENCE_MS}, &rig.agent));
            bytes = address_of(rig.agent);
        } else if (command.order == REGISTER) {
            regions[command.slot] =
                make_region(rig.agent, target->memory, target->fd, command.offset, command.len, command.flags);
            bytes = descriptor_of(regions[command.slot]);
        } else if (command.order == CLOSE_REGION) {
            OK(lmngr_local_close(regions[command.slot]));
        } else if (command.order == NOTIFICATION) {
            bytes = take_notification(target);
        } else if (command.order == HAMMER) {
            bytes.data[0] = (char)hammer(target, &command);
        } else {
            OK(lmngr_agent_close(rig.agent));
        }
        answer(target, bytes);
    }
}

/* ---- In the test ---- */

static struct bytes hear(const struct target *target)
{
    struct bytes bytes;
    CHECK(read(target->socket, &bytes, sizeof bytes) == sizeof bytes);
    return bytes;
}

static struct bytes ask(const struct target *target, struct command command)
{
    CHECK(write(target->socket, &command, sizeof command) == sizeof command);
    return hear(target);
}

static unsigned char *map_memory(int *fd)
{
    CHECK((*fd = memfd_create("memory", 0)) >= 0 && ftruncate(*fd, MEMORY) == 0);
    unsigned char *memory = mmap(NULL, MEMORY, PROT_READ | PROT_WRITE, MAP_SHARED, *fd, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

struct target *rig_start(size_t targets, uint64_t timeout_ms)
{
    choose_way();
    for (struct target *target = rig.targets; target < rig.targets + targets; target++) {
        int ends[2];
        CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0);
        target->memory = map_memory(&target->fd);
        target->socket = ends[0];
        target->pid = start_child(serve, target);
        close(ends[0]);
        target->socket = ends[1];
    }
    OK(lmngr_agent_create(&(lmngr_agent_params){sizeof(lmngr_agent_params), timeout_ms ? timeout_ms : PATIENCE_MS},
                          &rig.agent));
    if (getenv("FAR_NAMESPACE")) /* for further agents in this process */
        setenv("LMNGR_NODE_ID", "elsewhere", 1);
    rig.memory = map_memory(&rig.fd);
    rig.local = make_region(rig.agent, rig.memory, rig.fd, 0, MEMORY, LMNGR_WRITABLE);
    if (targets > 0)
        target_connect(rig.targets);
    return rig.targets;
}

void rig_end(void)
{
    OK(lmngr_local_close(rig.local));
    OK(lmngr_agent_close(rig.agent));
    for (struct target *target = rig.targets; target < rig.targets + MOST_TARGETS; target++) {
        lmngr_peer_release(target->peer);
        if (target->pid) {
            CHECK(waitpid(target->pid, NULL, WNOHANG) == 0);
            target_signal(target, SIGKILL);
        }
    }
}

void target_connect(struct target *target)
{
    target->address = ask(target, (struct command){.order = START});
    OK(lmngr_agent_connect(rig.agent, target->address.data, target->address.len, PATIENCE_MS, &target->peer));
}

struct bytes target_register(struct target *target, size_t slot, size_t offset, size_t len, unsigned flags)
{
    return ask(target, (struct command){.order = REGISTER, .slot = slot, .offset = offset, .len = len, .flags = flags});
}

lmngr_remote *target_open(struct target *target, size_t slot, size_t offset, size_t len, unsigned flags)
{
    struct bytes descriptor = target_register(target, slot, offset, len, flags);
    return open_region(target->peer, &descriptor);
}

void target_close_region(struct target *target, size_t slot)
{
    ask(target, (struct command){.order = CLOSE_REGION, .slot = slot});
}

struct bytes target_notification(struct target *target)
{
    return ask(target, (struct command){.order = NOTIFICATION});
}

void target_hammer(struct target *target, const lmngr_local *local)
{
    ask(target, (struct command){.order = HAMMER,
                                 .len = lmngr_local_len((lmngr_local *)local),
                                 .address = address_of(rig.agent),
                                 .descriptor = descriptor_of(local)});
}

lmngr_status target_await(struct target *target)
{
    return (lmngr_status)(signed char)hear(target).data[0];
}

void target_close_agent(struct target *target)
{
    ask(target, (struct command){.order = CLOSE_AGENT});
}

void target_signal(struct target *target, int signal)
{
    CHECK(kill(target->pid, signal) == 0);
    CHECK(signal == SIGCONT || waitpid(target->pid, NULL, WUNTRACED) == target->pid);
    if (signal == SIGKILL)
        target->pid = 0;
}
