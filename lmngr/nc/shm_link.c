#include "lmngr/nc/shm_link.h"

#include "lmngr/core/options.h"
#include "lmngr/core/process.h"
#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

/* The digit is the protocol's version. */
#define OWNER_PREFIX "lmngr2-"

enum { BACKLOG = 4096, UNMAPPED_USER = 65534, DEFAULT_LIMIT_MS = 30000 };

enum verdict { REFUSED, GRANTED, ASK_AGAIN };

struct answer {
    uint64_t verdict, proof;
    struct lmi_shm_grant grant;
};

struct address {
    struct sockaddr_un unix_address;
    socklen_t len;
};

union descriptor_space {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
};

static struct address address_of(const uint64_t owner[2])
{
    struct address address = {.unix_address.sun_family = AF_UNIX};
    char *path = address.unix_address.sun_path;
    int len = snprintf(path + 1, sizeof address.unix_address.sun_path - 1, OWNER_PREFIX "%" PRIx64, owner[0]);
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
    struct address address = address_of(owner);
    int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (listener >= 0 &&
        (bind(listener, (struct sockaddr *)&address.unix_address, address.len) != 0 || listen(listener, BACKLOG) != 0))
        return close_keeping_errno(listener);
    return listener;
}

bool lmi_shm_read_request(int connection, uint64_t *id)
{
    ssize_t len = recv(connection, id, sizeof *id, MSG_DONTWAIT);
    bool is_waiting = len < 0 && errno == EAGAIN, is_same_user = identify(connection) == SAME_USER;
    if (len != sizeof *id || !is_same_user)
        *id = 0;
    return !is_waiting || !is_same_user;
}

static void answer_and_close(int connection, struct answer answer, int fd)
{
    struct iovec payload = {&answer, sizeof answer};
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
    close(connection);
}

void lmi_shm_grant(int connection, const uint64_t owner[2], struct lmi_shm_grant grant, int fd)
{
    answer_and_close(connection, (struct answer){GRANTED, owner[1], grant}, fd);
}

void lmi_shm_refuse(int connection)
{
    answer_and_close(connection, (struct answer){.verdict = REFUSED}, -1);
}

void lmi_shm_turn_away(int connection)
{
    answer_and_close(connection, (struct answer){.verdict = ASK_AGAIN}, -1);
}

/* ---- The client ---- */

static int connect_to_owner(int connection, const lmngr_shm_key *key)
{
    struct address address = address_of(key->owner);
    return connect(connection, (struct sockaddr *)&address.unix_address, address.len);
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

pid_t lmi_shm_owner_pid(const lmngr_shm_key *key)
{
    struct ucred owner = {0};
    int connection = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (connection < 0)
        return 0;
    if (connect_to_owner(connection, key) == 0)
        getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &owner, &(socklen_t){sizeof owner});
    close(connection);
    return owner.pid;
}

static int ms_until(uint64_t deadline_ns)
{
    uint64_t now = lmi_now_ns();
    return now < deadline_ns ? (int)lmi_min((deadline_ns - now) / 1000000 + 1, INT_MAX) : 0;
}

/* This and the next two give LMNGR_PENDING where the client should ask again. */
static lmngr_status receive_grant(int connection, const lmngr_shm_key *key, struct lmi_shm_grant *grant, int *fd)
{
    struct answer answer = {.verdict = REFUSED};
    struct iovec payload = {&answer, sizeof answer};
    union descriptor_space space = {.bytes = {0}};
    /* CMSG_LEN leaves room for exactly one descriptor. */
    struct msghdr message = {
        .msg_iov = &payload, .msg_iovlen = 1, .msg_control = space.bytes, .msg_controllen = CMSG_LEN(sizeof *fd)};
    ssize_t len = recvmsg(connection, &message, MSG_CMSG_CLOEXEC | MSG_DONTWAIT);
    if (len < 0 && errno == EAGAIN)
        return LMNGR_PENDING;
    if (len < 0)
        return LMI_FAIL(errno == ECONNRESET ? LMNGR_ERR_PEER : LMNGR_ERR_SYSTEM,
                        "no answer from the owner of the shared memory: %m");
    *fd = -1;
    if (message.msg_controllen >= CMSG_LEN(sizeof *fd) && space.header.cmsg_type == SCM_RIGHTS)
        memcpy(fd, space.bytes + CMSG_LEN(0), sizeof *fd);
    *grant = answer.grant;
    if (*fd >= 0 && len == sizeof answer && answer.verdict == GRANTED && answer.proof == key->owner[1])
        return LMNGR_OK;
    if (*fd >= 0)
        close(*fd);
    if (answer.verdict == ASK_AGAIN)
        return LMNGR_PENDING;
    if (message.msg_flags & MSG_CTRUNC)
        return LMI_FAIL(LMNGR_ERR_SYSTEM, "no descriptor is free to receive shared memory; raise `ulimit -n`");
    return LMI_FAIL(LMNGR_ERR_PEER, "the owner of the shared memory %s",
                    len == 0 ? "hung up without an answer" : "no longer has the region, or the key is damaged");
}

static lmngr_status ask_on(int connection, const lmngr_shm_key *key, uint64_t deadline_ns, struct lmi_shm_grant *grant,
                           int *fd)
{
    int ms = ms_until(deadline_ns) + 1; /* a full backlog makes connect() wait, and for ever if this is 0 */
    const struct timeval limit = {ms / 1000, ms % 1000 * 1000};
    setsockopt(connection, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
    if (connect_to_owner(connection, key) != 0) {
        if (errno == EAGAIN || errno == EINTR)
            return LMNGR_PENDING;
        return LMI_FAIL(errno == ECONNREFUSED ? LMNGR_ERR_PEER : LMNGR_ERR_SYSTEM,
                        "cannot reach the owner of the shared memory: %m; it has exited, has nothing registered, or "
                        "is on another node or in another network namespace");
    }
    if (identify(connection) != SAME_USER)
        return LMI_FAIL(LMNGR_ERR_PEER,
                        "the shared memory belongs to another user, or to one that cannot be identified");
    send(connection, &key->id, sizeof key->id, MSG_NOSIGNAL); /* if the owner has hung up, its answer says why */
    while (poll(&(struct pollfd){.fd = connection, .events = POLLIN}, 1, ms_until(deadline_ns)) < 0 && errno == EINTR)
        ;
    return receive_grant(connection, key, grant, fd);
}

static lmngr_status ask_once(const lmngr_shm_key *key, uint64_t deadline_ns, struct lmi_shm_grant *grant, int *fd)
{
    int connection = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (connection < 0)
        return LMI_FAIL(LMNGR_ERR_SYSTEM, "cannot make a socket to ask for shared memory: %m%s",
                        errno == EMFILE ? "; raise `ulimit -n`" : "");
    lmngr_status status = ask_on(connection, key, deadline_ns, grant, fd);
    close(connection);
    return status;
}

lmngr_status lmi_shm_ask(const lmngr_shm_key *key, unsigned limit_ms, struct lmi_shm_grant *grant, int *fd)
{
    size_t ms = limit_ms;
    lmngr_status status = ms ? LMNGR_OK : lmi_option(LMI_OPT_TIMEOUT, &ms);
    if (status != LMNGR_OK)
        return status;
    ms = ms ? lmi_min(ms, INT_MAX - 2) : DEFAULT_LIMIT_MS;
    uint64_t deadline_ns = lmi_now_ns() + ms * 1000000;
    while ((status = ask_once(key, deadline_ns, grant, fd)) == LMNGR_PENDING)
        if (ms_until(deadline_ns) == 0)
            return LMI_FAIL(LMNGR_ERR_TIMEOUT,
                            "the owner of the shared memory has not answered in %zu ms, and may be stopped%s", ms,
                            limit_ms ? "" : "; LMNGR_TIMEOUT sets how long to wait");
    return status;
}
