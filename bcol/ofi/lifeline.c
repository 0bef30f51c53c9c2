#include "bcol/ofi/lifeline.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct ofi_listener {
    struct ofi_listener *next;
    int *fds; /* the listening socket, and then the connections */
    size_t count, room;
};

/* Guards the list and all in it. A forked child closes their sockets, or it would keep a dead parent seeming alive. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct ofi_listener *listeners;

static void close_sockets(struct ofi_listener *listener)
{
    while (listener->count > 0)
        close(listener->fds[--listener->count]);
}

static void lock_listeners(void)
{
    pthread_mutex_lock(&lock);
}

static void unlock_listeners(void)
{
    pthread_mutex_unlock(&lock);
}

static void close_in_child(void)
{
    for (struct ofi_listener *listener = listeners; listener; listener = listener->next)
        close_sockets(listener);
    unlock_listeners();
}

static void handle_forks(void)
{
    pthread_atfork(lock_listeners, unlock_listeners, close_in_child);
}

static bool make_room(struct ofi_listener *listener)
{
    if (listener->count < listener->room)
        return true;
    size_t room = 2 * listener->room + 8;
    int *fds = realloc(listener->fds, room * sizeof *fds);
    if (!fds)
        return false;
    listener->fds = fds;
    listener->room = room;
    return true;
}

static socklen_t length_of(const union ofi_ip_address *address)
{
    return address->any.sa_family == AF_INET ? sizeof address->v4 : sizeof address->v6;
}

static int open_socket(const union ofi_ip_address *address)
{
    return socket(address->any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

static bool start_listening(struct ofi_listener *listener, union ofi_ip_address *address)
{
    int fd = make_room(listener) ? open_socket(address) : -1;
    if (fd < 0)
        return false;
    listener->fds[listener->count++] = fd;
    *(address->any.sa_family == AF_INET ? &address->v4.sin_port : &address->v6.sin6_port) = 0;
    socklen_t len = length_of(address);
    return bind(fd, &address->any, len) == 0 && listen(fd, SOMAXCONN) == 0 && getsockname(fd, &address->any, &len) == 0;
}

struct ofi_listener *bcol_ofi_listener_open(const struct sockaddr_storage *address, union ofi_ip_address *bound)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, handle_forks);
    struct ofi_listener *listener = calloc(1, sizeof *listener);
    if (!listener)
        return NULL;
    union ofi_ip_address own;
    memcpy(&own, address, sizeof own);
    lock_listeners();
    listener->next = listeners;
    listeners = listener;
    bool listens = start_listening(listener, &own);
    unlock_listeners();
    if (!listens) {
        bcol_ofi_listener_close(listener);
        return NULL;
    }
    *bound = own;
    return listener;
}

void bcol_ofi_listener_accept(struct ofi_listener *listener)
{
    lock_listeners();
    for (int fd; make_room(listener) && (fd = accept4(listener->fds[0], NULL, NULL, SOCK_CLOEXEC)) >= 0;)
        listener->fds[listener->count++] = fd;
    unlock_listeners();
}

void bcol_ofi_listener_close(struct ofi_listener *listener)
{
    lock_listeners();
    struct ofi_listener **at = &listeners;
    while (*at != listener)
        at = &(*at)->next;
    *at = listener->next;
    close_sockets(listener);
    unlock_listeners();
    free(listener->fds);
    free(listener);
}

static void set_option(int fd, int level, int name, int value)
{
    setsockopt(fd, level, name, &value, sizeof value);
}

/* Returns an errno, or 0. */
static int start_connecting(struct ofi_lifeline *lifeline, const union ofi_ip_address *peer)
{
    enum { KEEPALIVE_S = 3 };
    int fd = lifeline->fd = open_socket(peer);
    if (fd < 0)
        return errno;
    lifeline->is_open = true;
    set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
    set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, KEEPALIVE_S);
    set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, KEEPALIVE_S);
    set_option(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, OFI_SILENCE_S * 1000);
    return connect(fd, &peer->any, length_of(peer)) == 0 || errno == EINPROGRESS ? 0 : errno;
}

static int read_error(struct ofi_lifeline *lifeline)
{
    struct pollfd state = {.fd = lifeline->fd, .events = POLLOUT | POLLRDHUP};
    if (poll(&state, 1, 0) <= 0)
        return 0;
    if (state.revents == POLLOUT) {
        lifeline->is_connected = true;
        return 0;
    }
    int error = 0;
    getsockopt(lifeline->fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    return error ? error : ECONNRESET;
}

enum ofi_life bcol_ofi_lifeline_check(struct ofi_lifeline *lifeline, const union ofi_ip_address *peer, uint64_t now_ns)
{
    if (peer->any.sa_family == AF_UNSPEC)
        return OFI_LIFE_UNKNOWN;
    if (!lifeline->connecting_since_ns)
        lifeline->connecting_since_ns = now_ns;
    int error = lifeline->is_open ? 0 : start_connecting(lifeline, peer);
    if (error == 0)
        error = read_error(lifeline);
    if (error == 0)
        return lifeline->is_connected ? OFI_LIFE_ALIVE : OFI_LIFE_UNKNOWN;

    bool was_connected = lifeline->is_connected;
    bcol_ofi_lifeline_close(lifeline);
    if (error == ECONNREFUSED || error == ECONNRESET || error == EPIPE)
        return OFI_LIFE_ENDED;
    /* A lost ARP reply ends an attempt within seconds. Other errors, such as a lack of descriptors, are this rank's. */
    bool is_unanswered = error == ETIMEDOUT || error == EHOSTUNREACH || error == ENETUNREACH;
    if (was_connected || (is_unanswered && now_ns - lifeline->connecting_since_ns >= OFI_SILENCE_S * 1000000000ULL))
        return OFI_LIFE_SILENT;
    return OFI_LIFE_UNKNOWN;
}

void bcol_ofi_lifeline_close(struct ofi_lifeline *lifeline)
{
    if (lifeline->is_open)
        close(lifeline->fd);
    lifeline->is_open = lifeline->is_connected = false;
}
