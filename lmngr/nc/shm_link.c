#include "lmngr/nc/shm_link.h"

#include "lmngr/core/process.h"
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

/* The digit is the protocol's version. */
#define OWNER_PREFIX "lmngr1-"
#define CLIENT_PREFIX "lmngr1-ask-"

enum { BACKLOG = 4096, UNMAPPED_USER = 65534 };

struct address {
    struct sockaddr_un unix_address;
    socklen_t len;
};

union descriptor_space {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
};

static struct address abstract_address(const char *prefix, uint64_t first, uint64_t second)
{
    struct address address = {.unix_address.sun_family = AF_UNIX};
    char *path = address.unix_address.sun_path;
    int len =
        snprintf(path + 1, sizeof address.unix_address.sun_path - 1, "%s%" PRIx64 "-%" PRIx64, prefix, first, second);
    address.len = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)len);
    return address;
}

static int close_keeping_errno(int fd)
{
    int error = errno;
    close(fd);
    errno = error;
    return -1;
}

enum peer { SAME_USER, OTHER_USER, UNKNOWN_USER };

/* In a user namespace, all users that it does not map look like one, so that one proves nothing. */
static enum peer identify(int connection)
{
    struct ucred peer;
    socklen_t len = sizeof peer;
    if (getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &len) != 0)
        return UNKNOWN_USER;
    if (peer.uid != geteuid())
        return OTHER_USER;
    return peer.uid != UNMAPPED_USER || lmi_in_first_user_namespace(false) ? SAME_USER : UNKNOWN_USER;
}

/* ---- The owner ---- */

int lmi_shm_listen(const uint64_t owner[2])
{
    struct address address = abstract_address(OWNER_PREFIX, owner[0], owner[1]);
    int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (listener >= 0 &&
        (bind(listener, (struct sockaddr *)&address.unix_address, address.len) != 0 || listen(listener, BACKLOG) != 0))
        return close_keeping_errno(listener);
    return listener;
}

int lmi_shm_accept(int listener, uint64_t *id)
{
    struct address client = {.len = sizeof client.unix_address - 1};
    int connection = accept4(listener, (struct sockaddr *)&client.unix_address, &client.len, SOCK_CLOEXEC);
    const char *name = client.unix_address.sun_path + 1;
    bool asks = connection >= 0 && strncmp(name, CLIENT_PREFIX, strlen(CLIENT_PREFIX)) == 0;
    *id = asks && identify(connection) == SAME_USER ? strtoull(name + strlen(CLIENT_PREFIX), NULL, 16) : 0;
    return connection;
}

void lmi_shm_answer(int connection, struct lmi_shm_grant grant, int fd)
{
    struct iovec payload = {&grant, sizeof grant};
    struct msghdr message = {.msg_iov = &payload, .msg_iovlen = 1};
    union descriptor_space space = {.bytes = {0}};
    if (fd >= 0) {
        space.header =
            (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        memcpy(space.bytes + CMSG_LEN(0), &fd, sizeof fd);
        message.msg_control = space.bytes;
        message.msg_controllen = sizeof space.bytes;
    }
    sendmsg(connection, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
}

/* ---- The client ---- */

static int connect_to_owner(int connection, const lmngr_shm_key *key)
{
    struct address address = abstract_address(OWNER_PREFIX, key->owner[0], key->owner[1]);
    int result;
    while ((result = connect(connection, (struct sockaddr *)&address.unix_address, address.len)) != 0 && errno == EINTR)
        ;
    return result;
}

bool lmngr_shm_owner_alive(const lmngr_shm_key *key)
{
    if (!key)
        return false;
    int connection = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (connection < 0)
        return true; /* we cannot tell, and a wrong "dead" would fail a healthy job */
    bool alive = connect_to_owner(connection, key) == 0 ? identify(connection) != OTHER_USER : errno != ECONNREFUSED;
    close(connection);
    return alive;
}

/* Other clients may be asking for the same id, so the clock makes the address unique. */
static int socket_asking_for(uint64_t id)
{
    int connection = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    for (uint64_t unique = lmi_now_ns(); connection >= 0; unique++) {
        struct address address = abstract_address(CLIENT_PREFIX, id, unique);
        if (bind(connection, (struct sockaddr *)&address.unix_address, address.len) == 0)
            break;
        if (errno != EADDRINUSE)
            return close_keeping_errno(connection);
    }
    return connection;
}

static lmngr_status receive_grant(int connection, struct lmi_shm_grant *grant, int *fd)
{
    struct iovec payload = {grant, sizeof *grant};
    union descriptor_space space = {.bytes = {0}};
    /* CMSG_LEN leaves room for exactly one descriptor. */
    struct msghdr message = {
        .msg_iov = &payload, .msg_iovlen = 1, .msg_control = space.bytes, .msg_controllen = CMSG_LEN(sizeof *fd)};
    ssize_t len;
    while ((len = recvmsg(connection, &message, MSG_CMSG_CLOEXEC)) < 0 && errno == EINTR)
        ;
    if (len < 0)
        return LMI_FAIL(errno == ECONNRESET ? LMNGR_ERR_PEER : LMNGR_ERR_SYSTEM,
                        "no answer from the owner of the shared memory: %m");
    *fd = -1;
    if (message.msg_controllen >= CMSG_LEN(sizeof *fd) && space.header.cmsg_type == SCM_RIGHTS)
        memcpy(fd, space.bytes + CMSG_LEN(0), sizeof *fd);
    if (*fd >= 0 && (size_t)len == sizeof *grant)
        return LMNGR_OK;
    if (*fd >= 0)
        close(*fd);
    if (message.msg_flags & MSG_CTRUNC)
        return LMI_FAIL(LMNGR_ERR_SYSTEM, "no descriptor is free to receive shared memory; raise `ulimit -n`");
    return LMI_FAIL(LMNGR_ERR_PEER, "the owner of the shared memory %s",
                    len == 0 ? "hung up without an answer" : "no longer has the region");
}

lmngr_status lmi_shm_ask(const lmngr_shm_key *key, unsigned limit_ms, struct lmi_shm_grant *grant, int *fd)
{
    int connection = socket_asking_for(key->id);
    if (connection < 0)
        return LMI_FAIL(LMNGR_ERR_SYSTEM, "cannot make a socket to ask for shared memory: %m%s",
                        errno == EMFILE ? "; raise `ulimit -n`" : "");
    const struct timeval limit = {limit_ms / 1000, limit_ms % 1000 * 1000};
    setsockopt(connection, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
    setsockopt(connection, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
    lmngr_status status;
    if (connect_to_owner(connection, key) != 0)
        status = LMI_FAIL(errno == ECONNREFUSED ? LMNGR_ERR_PEER : LMNGR_ERR_SYSTEM,
                          "cannot reach the owner of the shared memory: %m; it has exited, has nothing registered, or "
                          "is on another node or in another network namespace");
    else if (identify(connection) != SAME_USER)
        status =
            LMI_FAIL(LMNGR_ERR_PEER, "the shared memory belongs to another user, or to one that cannot be identified");
    else
        status = receive_grant(connection, grant, fd);
    close(connection);
    return status;
}
