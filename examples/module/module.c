/* A module that has a switch add up short vectors for the nodes' leaders. docs/modules.md walks through it. */
#include "switch.h"
#include <errno.h>
#include <lmngr/bcol.h>
#include <lmngr/lmngr.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

static const lmcoll_module module;

struct endpoint {
    lmcoll_endpoint base;
    const lmcoll_setup *setup;
    lmngr_nc *nc;
    uint64_t job;
    atomic_size_t sums; /* its teams may be on different threads */
};

/* A team has at most one group of leaders, so its port serves as that too. */
struct port {
    lmcoll_port base;
    uint32_t id;
    const int *ranks, *members;
    const uint32_t *ids;
    int socket;
    lmngr_block *block;
};

static lmngr_status no_memory(void)
{
    return lmcoll_module_error(LMNGR_ERR_NOMEM, "no memory; free some");
}

/* ---- The device ---- */

/* 0 or an errno; EAGAIN if the reply is not there yet. */
static int take_reply(int socket, int flags, struct switch_reply *reply)
{
    ssize_t len;
    while ((len = recv(socket, reply, sizeof *reply, flags)) < 0 && errno == EINTR)
        continue;
    return len < 0 ? errno : len == sizeof *reply ? reply->error : ECONNRESET;
}

/* Makes a connection and its first request, which carries `fd` unless that is -1. Gives the socket, or -errno. */
static int call_switch(struct switch_request *request, int fd, struct switch_reply *reply)
{
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof fd)] = {0};
    struct msghdr message = {.msg_iov = &(struct iovec){request, sizeof *request}, .msg_iovlen = 1};
    if (fd >= 0) {
        message.msg_control = control;
        message.msg_controllen = sizeof control;
        struct cmsghdr *header = CMSG_FIRSTHDR(&message);
        *header = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        memcpy(CMSG_DATA(header), &fd, sizeof fd);
    }
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    const char *path = getenv("SWITCH_SOCKET");
    snprintf(address.sun_path, sizeof address.sun_path, "%s", path ? path : "");
    int opened = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (opened < 0)
        return -errno;
    bool is_sent = connect(opened, (struct sockaddr *)&address, sizeof address) == 0 &&
                   sendmsg(opened, &message, MSG_NOSIGNAL) >= 0;
    int error = is_sent ? take_reply(opened, 0, reply) : errno;
    if (error)
        close(opened);
    return error ? -error : opened;
}

/* Returns once the switch has let go of the connection, and so can no longer write to memory for it. */
static void hang_up(int socket)
{
    shutdown(socket, SHUT_WR);
    char byte;
    for (ssize_t len; (len = recv(socket, &byte, 1, 0)) > 0 || (len < 0 && errno == EINTR);)
        continue;
}

/* ---- The network context, through which the pool registers its memory with the switch ---- */

struct registration {
    int socket;
    uint32_t key;
    char *start;
};

static int register_region(void *arg, const lmngr_region *region, void **handle)
{
    (void)arg;
    if (region->fd < 0)
        return ENOTSUP;
    struct registration *registration = malloc(sizeof *registration);
    if (!registration)
        return ENOMEM;
    struct switch_request request = {.kind = SWITCH_REGISTER, .offset = region->offset, .len = region->len};
    struct switch_reply reply = {0};
    int socket = call_switch(&request, region->fd, &reply);
    if (socket < 0) {
        free(registration);
        return -socket;
    }
    *registration = (struct registration){socket, reply.key, region->addr};
    *handle = registration;
    return 0;
}

static int deregister_region(void *arg, void *handle)
{
    (void)arg;
    struct registration *registration = handle;
    hang_up(registration->socket);
    close(registration->socket);
    free(registration);
    return 0;
}

/* ---- Endpoints: one for each rank ---- */

static void close_endpoint(lmcoll_endpoint *base)
{
    struct endpoint *endpoint = (struct endpoint *)base;
    lmcoll_module_drop_nc(endpoint->setup->pool, endpoint->nc);
    free(endpoint);
}

/* If this fails on any rank, all go on without the module, and the team's notes say why. */
static lmngr_status open_endpoint(const lmcoll_setup *setup, void *address, lmcoll_endpoint **opened)
{
    static const lmngr_nc_ops ops = {.struct_size = sizeof ops,
                                     .name = "switch",
                                     .reg = register_region,
                                     .dereg = deregister_region,
                                     .flags = LMNGR_NC_NO_PIN};
    const char *path = getenv("SWITCH_SOCKET");
    if (!path || !*path)
        return lmcoll_module_error(LMNGR_ERR_UNSUPPORTED, "there is no switch; set SWITCH_SOCKET");
    if (setup->nodes == 1)
        return lmcoll_module_error(LMNGR_ERR_UNSUPPORTED, "one node needs no switch");
    if (getentropy(address, sizeof(uint64_t)) != 0)
        return lmcoll_module_error(LMNGR_ERR_SYSTEM, "no random name for the job: %s", strerror(errno));
    struct endpoint *endpoint = malloc(sizeof *endpoint);
    if (!endpoint)
        return no_memory();
    *endpoint = (struct endpoint){.base = {&module}, .setup = setup};
    lmngr_status status = lmngr_nc_create(&ops, NULL, &endpoint->nc);
    if (status == LMNGR_OK)
        status = lmngr_append_nc(setup->pool, endpoint->nc);
    if (status == LMNGR_OK)
        *opened = &endpoint->base;
    else
        close_endpoint(&endpoint->base);
    return status;
}

/* Rank 0's address tells this job from the switch's others. */
static lmngr_status join(lmcoll_endpoint *endpoint, const void *addresses)
{
    memcpy(&((struct endpoint *)endpoint)->job, addresses, sizeof(uint64_t));
    return LMNGR_OK;
}

static void describe(lmcoll_endpoint *endpoint, char *text, size_t room)
{
    snprintf(text, room, "switch: %zu sums\n", atomic_load(&((struct endpoint *)endpoint)->sums));
}

/* ---- Ports: one for each team ---- */

static lmngr_status open_port(lmcoll_endpoint *endpoint, uint32_t *id, int size, const int *ranks, const uint32_t *ids,
                              lmcoll_port **opened)
{
    (void)size;
    struct port *port = malloc(sizeof *port);
    if (!port)
        return no_memory();
    *port = (struct port){.base = {endpoint}, .id = *id, .ranks = ranks, .ids = ids, .socket = -1};
    *opened = &port->base;
    return LMNGR_OK;
}

static void close_port(lmcoll_port *base)
{
    struct port *port = (struct port *)base;
    if (port->socket >= 0)
        close(port->socket);
    free(port);
}

/* The switch then fails the other members' sums. Any thread may be here, so the socket lasts as long as the port. */
static void fail(lmcoll_port *base, lmcoll_failure failure)
{
    (void)failure;
    const struct port *port = (struct port *)base;
    if (port->socket >= 0)
        shutdown(port->socket, SHUT_WR);
}

/* ---- Groups, and the operation ---- */

static uint64_t member_name(int rank, uint32_t id)
{
    return (uint64_t)rank << 32 | id;
}

static int start_sum(const struct port *port, const lmcoll_task *task)
{
    const struct endpoint *endpoint = (struct endpoint *)port->base.endpoint;
    const struct registration *registration = lmngr_block_handle(port->block, endpoint->nc);
    char *vector = memcpy(lmngr_block_addr(port->block), task->send, task->len);
    struct switch_request request = {.kind = SWITCH_SUM,
                                     .type = task->type == LMCOLL_DOUBLE ? SWITCH_DOUBLE : SWITCH_INT64,
                                     .key = registration->key,
                                     .offset = (uint64_t)(vector - registration->start),
                                     .len = task->len,
                                     .size = (uint64_t)task->size};
    for (int i = 0; i < task->size; i++)
        request.members[i] = member_name(port->ranks[port->members[i]], port->ids[port->members[i]]);
    return send(port->socket, &request, sizeof request, MSG_NOSIGNAL) < 0 ? errno : 0;
}

/* It never waits: the library calls again for as long as it gives LMNGR_PENDING. */
static lmngr_status allreduce(void *group, lmcoll_task *task)
{
    const struct port *port = group;
    int error = task->progress == 0 ? start_sum(port, task) : 0;
    task->progress = 1;
    if (error == 0)
        error = take_reply(port->socket, MSG_DONTWAIT, &(struct switch_reply){0});
    if (error == EAGAIN)
        return LMNGR_PENDING;
    if (error)
        return lmcoll_module_error(LMNGR_ERR_SYSTEM, "%s; a member or the switch has failed", strerror(error));
    memcpy(task->recv, lmngr_block_addr(port->block), task->len);
    ((struct endpoint *)port->base.endpoint)->sums++;
    return LMNGR_OK;
}

/* Without a free block, or a place in the switch, it declines. The library then uses its own algorithms. */
static lmngr_status open_group(lmcoll_port *base, const lmcoll_group_setup *setup, void **group)
{
    struct port *port = (struct port *)base;
    const struct endpoint *endpoint = (struct endpoint *)base->endpoint;
    if (setup->level != LMCOLL_LEVEL_NETWORK || setup->size > SWITCH_MOST_MEMBERS ||
        lmngr_alloc(endpoint->setup->pool, &port->block) != LMNGR_OK)
        return LMNGR_ERR_UNSUPPORTED;
    struct switch_request request = {
        .kind = SWITCH_ENTER, .job = endpoint->job, .members = {member_name(endpoint->setup->rank, port->id)}};
    if ((port->socket = call_switch(&request, -1, &(struct switch_reply){0})) < 0) {
        lmngr_free(port->block);
        return LMNGR_ERR_UNSUPPORTED;
    }
    port->members = setup->members;
    setup->operations[LMCOLL_ALLREDUCE] = (lmcoll_operation){.run = allreduce,
                                                             .max_len = lmngr_block_size(port->block),
                                                             .types = 1U << LMCOLL_DOUBLE | 1U << LMCOLL_INT64,
                                                             .ops = 1U << LMCOLL_SUM,
                                                             .flags = LMCOLL_OPERATION_ORDERED};
    *group = port;
    return LMNGR_OK;
}

/* A sum may be under way, so the block goes back only once the switch has let go. */
static void close_group(void *group)
{
    const struct port *port = group;
    hang_up(port->socket);
    lmngr_free(port->block);
}

static const lmcoll_module module = {.struct_size = sizeof module,
                                     .version = LMCOLL_MODULE_VERSION,
                                     .priority = 80,
                                     .name = "switch",
                                     .address_len = sizeof(uint64_t),
                                     .open = open_endpoint,
                                     .join = join,
                                     .describe = describe,
                                     .close = close_endpoint,
                                     .port_open = open_port,
                                     .port_close = close_port,
                                     .fail = fail,
                                     .group_open = open_group,
                                     .group_close = close_group};

lmngr_status lmcoll_module_init(void)
{
    return lmcoll_module_register(&module);
}
