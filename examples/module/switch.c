/* The switch itself. A real module has hardware in its place. */
#include "switch.h"

#include <errno.h>
#include <math.h>
#include <poll.h>
#include <stdbool.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

enum { MOST_CLIENTS = 256 };

/* A registration's key is its index. The last socket is the listener. */
static struct pollfd sockets[MOST_CLIENTS + 1];
static struct client {
    char *memory; /* of a registration */
    size_t len;
    bool is_member, is_waiting;
    uint64_t job, name;
    struct switch_request request;
} clients[MOST_CLIENTS];

static void reply(struct client *client, int error)
{
    const struct switch_reply message = {error, (uint32_t)(client - clients)};
    send(sockets[message.key].fd, &message, sizeof message, MSG_NOSIGNAL | MSG_DONTWAIT);
    client->is_waiting = false;
}

static void admit(int listener)
{
    int socket = accept(listener, NULL, NULL), index = 0;
    while (index < MOST_CLIENTS && sockets[index].fd >= 0)
        index++;
    if (index < MOST_CLIENTS)
        sockets[index].fd = socket;
    else
        close(socket);
}

static void dismiss(int index)
{
    if (clients[index].memory)
        munmap(clients[index].memory, clients[index].len);
    clients[index] = (struct client){0};
    close(sockets[index].fd);
    sockets[index].fd = -1;
}

static int map(struct client *client, const struct cmsghdr *header)
{
    int fd = -1;
    if (header)
        memcpy(&fd, CMSG_DATA(header), sizeof fd);
    void *memory =
        mmap(NULL, client->request.len, PROT_READ | PROT_WRITE, MAP_SHARED, fd, (off_t)client->request.offset);
    int error = memory == MAP_FAILED ? errno : 0;
    close(fd);
    if (error == 0)
        *client = (struct client){.memory = memory, .len = client->request.len};
    return error;
}

static void take_request(int index)
{
    struct client *client = &clients[index];
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
    struct msghdr message = {.msg_iov = &(struct iovec){&client->request, sizeof client->request},
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = sizeof control};
    if (recvmsg(sockets[index].fd, &message, 0) != sizeof client->request) {
        dismiss(index);
    } else if (client->request.kind == SWITCH_REGISTER) {
        reply(client, map(client, CMSG_FIRSTHDR(&message)));
    } else if (client->request.kind == SWITCH_ENTER) {
        *client = (struct client){.is_member = true, .job = client->request.job, .name = client->request.members[0]};
        reply(client, 0);
    } else {
        client->is_waiting = true;
    }
}

static struct client *find_member(uint64_t job, uint64_t name)
{
    for (struct client *client = clients; client < clients + MOST_CLIENTS; client++)
        if (client->is_member && client->job == job && client->name == name)
            return client;
    return NULL;
}

/* NULL unless all of it is registered. */
static char *vector_of(const struct switch_request *request)
{
    const struct client *region = &clients[request->key % MOST_CLIENTS];
    bool fits = request->offset < region->len && request->len <= region->len - request->offset;
    return fits ? region->memory + request->offset : NULL;
}

static void add(char *sum, const char *term, const struct switch_request *request)
{
    for (size_t at = 0; at + sizeof(uint64_t) <= request->len; at += sizeof(uint64_t)) {
        union {
            double real;
            uint64_t integer;
        } left, right;
        memcpy(&left, sum + at, sizeof left);
        memcpy(&right, term + at, sizeof right);
        if (request->type == SWITCH_INT64)
            left.integer += right.integer;
        else /* lmngr promises one NaN, whichever went in */
            left.real = isnan(left.real + right.real) ? NAN : left.real + right.real;
        memcpy(sum + at, &left, sizeof left);
    }
}

/* 0 if all the members have asked for the same, EAGAIN if some have yet to, or else what is wrong. */
static int gather_members(const struct client *client, struct client **members)
{
    const struct switch_request *request = &client->request;
    int error = request->size > SWITCH_MOST_MEMBERS ? EINVAL : 0;
    for (size_t i = 0; error != EINVAL && i < request->size; i++) {
        if (!(members[i] = find_member(client->job, request->members[i])))
            return ECONNABORTED;
        const struct switch_request *theirs = &members[i]->request;
        if (!members[i]->is_waiting)
            error = EAGAIN;
        else if (theirs->len != request->len || theirs->type != request->type || !vector_of(theirs))
            error = EINVAL;
    }
    return error;
}

static void try_sum(struct client *client)
{
    struct client *members[SWITCH_MOST_MEMBERS];
    const struct switch_request *request = &client->request;
    size_t size = request->size;
    int error = gather_members(client, members);
    if (error != 0 && error != EAGAIN)
        reply(client, error);
    if (error != 0)
        return;
    for (size_t i = 1; i < size; i++)
        add(vector_of(&members[0]->request), vector_of(&members[i]->request), request);
    for (size_t i = 1; i < size; i++)
        memmove(vector_of(&members[i]->request), vector_of(&members[0]->request), request->len);
    for (size_t i = 0; i < size; i++)
        reply(members[i], 0);
}

void switch_serve(int listener)
{
    for (int i = 0; i <= MOST_CLIENTS; i++)
        sockets[i] = (struct pollfd){.fd = i == MOST_CLIENTS ? listener : -1, .events = POLLIN};
    for (;;) {
        if (poll(sockets, MOST_CLIENTS + 1, -1) < 0)
            continue;
        for (int i = 0; i < MOST_CLIENTS; i++)
            if (sockets[i].revents)
                take_request(i);
        for (int i = 0; i < MOST_CLIENTS; i++)
            if (clients[i].is_waiting)
                try_sum(&clients[i]);
        if (sockets[MOST_CLIENTS].revents)
            admit(listener);
    }
}
