/* Sockets that never block, written from and read into the caller's memory. epoll reports them by edges. */
#include "net/tcp/tcp.h"

#include "lmngr/core/options.h"
#include "net/tcp/interfaces.h"
#include <errno.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/queue.h>
#include <unistd.h>

enum {
    /* Takes whatever follows the payload in hand, so that short frames cost one call between them. */
    BUFFER_BYTES = 16 << 10,
    MOST_PIECES = 1024,
    READS_AT_ONCE = 4,
    ACCEPTS_AT_ONCE = 16,
    /* The kernel keeps a connection that has sent nothing for about so long. */
    DEFERRED_ACCEPT_S = 3,
    KEEPALIVE_S = 60
};

struct tcp_stream {
    struct net_stream base;
    struct net_watcher watcher;
    LIST_ENTRY(tcp_stream) link;
    int fd, error; /* the latter is one that a write has taken from the socket */
    bool is_blocked, is_lost;
    struct net_ip to; /* zero unless this end called */
};

struct tcp_listener {
    struct net_watcher watcher;
    struct net_network *network;
    int fd;
};

struct tcp {
    struct tcp_interfaces interfaces;
    struct tcp_listener listeners[NET_MOST_IPS];
    size_t listener_count;
    int spare_fd;     /* closed to take a call when the process has no other */
    bool has_backlog; /* calls wait that epoll will not report again */
    LIST_HEAD(, tcp_stream) streams;
    struct iovec pieces[MOST_PIECES];
    char buffer[BUFFER_BYTES];
};

static lmngr_status refused(const char *call)
{
    bool is_limit = errno == EMFILE || errno == ENFILE;
    return LMI_FAIL(is_limit ? LMNGR_ERR_LIMIT : LMNGR_ERR_SYSTEM, "%s failed: %m%s", call,
                    is_limit ? "; raise ulimit -n" : "");
}

static void set_option(int fd, int level, int name, int value)
{
    setsockopt(fd, level, name, &value, sizeof value);
}

static int watch(const struct net_network *network, int operation, int fd, struct net_watcher *watcher)
{
    struct epoll_event event = {EPOLLIN | EPOLLOUT | EPOLLRDHUP | EPOLLET, {.ptr = watcher}};
    return epoll_ctl(network->epoll_fd, operation, fd, &event);
}

/* ---- Streams ---- */

static void lose(struct tcp_stream *stream, int error)
{
    char ip[INET6_ADDRSTRLEN];
    stream->is_lost = true;
    errno = error;
    if (error == 0)
        lmi_set_error("the far end closed a TCP connection");
    else if (stream->to.port)
        lmi_set_error("TCP to %s, port %u: %m", net_tcp_print(&stream->to, ip), ntohs(stream->to.port));
    else
        lmi_set_error("TCP: %m");
    stream->base.network->events->lost(&stream->base, error == ECONNREFUSED ? LMNGR_ERR_NOT_FOUND
                                                      : error == EFAULT     ? LMNGR_ERR_SYSTEM
                                                                            : LMNGR_ERR_PEER);
}

/* A short read means that the socket is empty, unless its end is known to follow. */
static void read_input(struct tcp_stream *stream, bool has_end)
{
    struct net_network *network = stream->base.network;
    struct tcp *tcp = network->state;
    for (int reads = 0; reads < READS_AT_ONCE; reads++) {
        size_t count = network->events->room(&stream->base, tcp->pieces, MOST_PIECES - 1);
        size_t room = net_total(tcp->pieces, count);
        tcp->pieces[count] = (struct iovec){tcp->buffer, sizeof tcp->buffer};
        ssize_t got = count ? recvmsg(stream->fd, &(struct msghdr){.msg_iov = tcp->pieces, .msg_iovlen = count + 1}, 0)
                            : recv(stream->fd, tcp->buffer, sizeof tcp->buffer, 0);
        if (got < 0 && errno == EAGAIN && !stream->error)
            return;
        if (got <= 0) {
            lose(stream, stream->error ? stream->error : got < 0 ? errno : 0);
            return;
        }
        if (room > 0)
            network->events->placed(&stream->base, lmi_min((size_t)got, room));
        if ((size_t)got > room)
            network->events->received(&stream->base, tcp->buffer, (size_t)got - room);
        if ((size_t)got < room + sizeof tcp->buffer && !has_end)
            return;
    }
    watch(network, EPOLL_CTL_MOD, stream->fd, &stream->watcher);
}

static void attend(struct tcp_stream *stream, uint32_t events)
{
    if (stream->is_blocked && events & EPOLLOUT) {
        stream->is_blocked = false;
        stream->base.network->events->writable(&stream->base);
    }
    if (!stream->is_lost && events & ~(uint32_t)EPOLLOUT)
        read_input(stream, events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR));
}

static void stream_ready(struct net_watcher *watcher, uint32_t events)
{
    attend(NET_CONTAINER(watcher, struct tcp_stream, watcher), events);
}

/* What has arrived is read before a broken connection is reported, so that waits for epoll's event. */
static size_t tcp_write(struct net_stream *base, const struct iovec *pieces, size_t count)
{
    struct tcp_stream *stream = (struct tcp_stream *)base;
    const struct msghdr message = {.msg_iov = (struct iovec *)pieces, .msg_iovlen = count};
    ssize_t sent = count == 1 ? send(stream->fd, pieces->iov_base, pieces->iov_len, MSG_NOSIGNAL)
                              : sendmsg(stream->fd, &message, MSG_NOSIGNAL);
    if (sent < 0 && errno == EFAULT) {
        lose(stream, errno);
    } else if (sent < 0 && errno != EAGAIN && !stream->error) {
        stream->error = errno;
        shutdown(stream->fd, SHUT_RDWR);
    }
    stream->is_blocked = sent < 0 || (size_t)sent < net_total(pieces, count);
    return sent < 0 ? 0 : (size_t)sent;
}

static bool tcp_is_silent(struct net_stream *base)
{
    struct tcp_info info;
    return getsockopt(((struct tcp_stream *)base)->fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}) == 0 &&
           (info.tcpi_state == TCP_SYN_SENT || info.tcpi_retransmits > 0 || info.tcpi_probes > 1);
}

/* Closes the descriptor if it fails. */
static lmngr_status add_stream(struct net_network *network, int fd, unsigned rail, struct tcp_stream **added)
{
    struct tcp_stream *stream = malloc(sizeof *stream);
    if (stream)
        *stream = (struct tcp_stream){.base = {.network = network, .rail = rail}, .watcher = {stream_ready}, .fd = fd};
    if (!stream || watch(network, EPOLL_CTL_ADD, fd, &stream->watcher) != 0) {
        lmngr_status status = refused(stream ? "epoll_ctl" : "malloc");
        free(stream);
        close(fd);
        return status;
    }
    set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
    set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, KEEPALIVE_S);
    LIST_INSERT_HEAD(&((struct tcp *)network->state)->streams, stream, link);
    *added = stream;
    return LMNGR_OK;
}

static void tcp_disconnect(struct net_stream *base)
{
    struct tcp_stream *stream = (struct tcp_stream *)base;
    struct tcp *tcp = base->network->state;
    /* Otherwise the kernel goes on sending into a dead rail. */
    if (!stream->is_lost && tcp_is_silent(base))
        setsockopt(stream->fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
    /* A child that is between vfork() and exec() would keep it in the set. */
    epoll_ctl(base->network->epoll_fd, EPOLL_CTL_DEL, stream->fd, NULL);
    close(stream->fd);
    if (tcp->spare_fd < 0)
        tcp->spare_fd = eventfd(0, EFD_CLOEXEC);
    LIST_REMOVE(stream, link);
    free(stream);
}

static int open_socket(sa_family_t family)
{
    return socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

static int bind_source(int fd, const struct tcp_local *from)
{
    struct net_ip ip = from->ip;
    ip.port = 0;
    union tcp_address source = net_tcp_socket_address(&ip, from->scope);
    set_option(fd, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1);
    return bind(fd, &source.any, sizeof source);
}

static lmngr_status tcp_connect(struct net_network *network, unsigned rail, const struct net_address *to, unsigned nth,
                                struct net_stream **connected)
{
    const struct tcp_local *from;
    const struct net_ip *ip = net_tcp_candidate(&((struct tcp *)network->state)->interfaces, to, rail, nth, &from);
    if (!ip)
        return LMI_FAIL(LMNGR_ERR_NOT_FOUND,
                        "%s has no address that TCP can reach from here; set LMNGR_TCP_INTERFACES on both sides to a "
                        "network that joins them",
                        to->name);
    union tcp_address target = net_tcp_socket_address(ip, from ? from->scope : 0);
    int fd = open_socket(target.any.sa_family);
    if (fd < 0 && errno != EAFNOSUPPORT)
        return refused("opening a socket");
    bool has_failed = fd < 0 || (from && bind_source(fd, from) != 0) || connect(fd, &target.any, sizeof target) != 0;
    int error = has_failed && errno != EINPROGRESS ? errno : 0;
    if (error && error != ECONNREFUSED) {
        char text[INET6_ADDRSTRLEN];
        lmi_set_error("TCP to %s: %m", net_tcp_print(ip, text));
        if (fd >= 0)
            close(fd);
        return LMNGR_ERR_PEER;
    }
    struct tcp_stream *stream;
    NET_TRY(add_stream(network, fd, rail, &stream));
    stream->to = *ip;
    stream->error = error;
    *connected = &stream->base;
    return LMNGR_OK;
}

/* ---- Listening ---- */

static void take_calls(struct tcp_listener *listener)
{
    struct net_network *network = listener->network;
    struct tcp *tcp = network->state;
    for (int calls = 0; calls < ACCEPTS_AT_ONCE; calls++) {
        int fd = accept4(listener->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
        bool is_surplus = fd < 0 && (errno == EMFILE || errno == ENFILE) && tcp->spare_fd >= 0;
        if (is_surplus) {
            close(tcp->spare_fd);
            fd = accept4(listener->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
        }
        bool is_empty = fd < 0 && errno == EAGAIN;
        if (is_surplus)
            tcp->spare_fd = fd < 0 ? eventfd(0, EFD_CLOEXEC) : -1;
        if (is_empty)
            return;
        struct tcp_stream *stream;
        if (fd < 0 || add_stream(network, fd, 0, &stream) != LMNGR_OK)
            break;
        stream->base.is_surplus = is_surplus;
        if (network->events->accepted(&stream->base))
            read_input(stream, false);
        else
            tcp_disconnect(&stream->base);
    }
    tcp->has_backlog = true;
}

static void listener_ready(struct net_watcher *watcher, uint32_t events)
{
    (void)events;
    take_calls(NET_CONTAINER(watcher, struct tcp_listener, watcher));
}

static void tcp_poll(struct net_network *network, struct net_stream *stream)
{
    struct tcp *tcp = network->state;
    if (stream) {
        attend((struct tcp_stream *)stream, EPOLLIN | EPOLLOUT);
    } else if (tcp->has_backlog) {
        tcp->has_backlog = false;
        for (size_t i = 0; i < tcp->listener_count; i++)
            take_calls(&tcp->listeners[i]);
    }
}

static uint64_t tcp_arm(struct net_network *network)
{
    return ((struct tcp *)network->state)->has_backlog ? NET_MS : UINT64_MAX;
}

/* The kernel chooses the port. */
static lmngr_status listen_at(struct net_network *network, union tcp_address at, uint16_t *port)
{
    struct tcp *tcp = network->state;
    struct tcp_listener *listener = &tcp->listeners[tcp->listener_count];
    *listener = (struct tcp_listener){{listener_ready}, network, open_socket(at.any.sa_family)};
    if (listener->fd < 0)
        return refused("opening a socket");
    set_option(listener->fd, IPPROTO_TCP, TCP_DEFER_ACCEPT, DEFERRED_ACCEPT_S);
    if (at.any.sa_family == AF_INET6)
        set_option(listener->fd, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    if (bind(listener->fd, &at.any, sizeof at) != 0 || listen(listener->fd, SOMAXCONN) != 0 ||
        getsockname(listener->fd, &at.any, &(socklen_t){sizeof at}) != 0 ||
        watch(network, EPOLL_CTL_ADD, listener->fd, &listener->watcher) != 0) {
        lmngr_status status = refused("listening for TCP");
        close(listener->fd);
        return status;
    }
    *port = at.any.sa_family == AF_INET ? at.v4.sin_port : at.v6.sin6_port;
    tcp->listener_count++;
    return LMNGR_OK;
}

/* Named interfaces are listened on one by one, so that no other network can call. */
static lmngr_status start_listening(struct net_network *network, struct net_address *address)
{
    const struct tcp_interfaces *interfaces = &((struct tcp *)network->state)->interfaces;
    uint16_t port = 0;
    if (!interfaces->are_named &&
        listen_at(network, (union tcp_address){.v6.sin6_family = AF_INET6}, &port) != LMNGR_OK)
        NET_TRY(listen_at(network, (union tcp_address){.v4.sin_family = AF_INET}, &port));
    lmngr_status status = LMNGR_OK;
    unsigned served = 0;
    for (const struct tcp_local *local = interfaces->locals; local < interfaces->locals + interfaces->count; local++) {
        lmngr_status own = interfaces->are_named
                               ? listen_at(network, net_tcp_socket_address(&local->ip, local->scope), &port)
                               : LMNGR_OK;
        if (own != LMNGR_OK) {
            status = own;
            continue;
        }
        served |= 1U << local->ip.rail;
        address->ips[address->ip_count] = local->ip;
        address->ips[address->ip_count++].port = port;
    }
    return served == (1U << interfaces->rails) - 1 ? LMNGR_OK : status;
}

/* ---- The network ---- */

static lmngr_status tcp_open(struct net_network *network, struct net_address *address)
{
    struct tcp *tcp = network->state = calloc(1, sizeof *tcp);
    if (!tcp)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for TCP; free some");
    if ((tcp->spare_fd = eventfd(0, EFD_CLOEXEC)) < 0)
        return refused("eventfd");
    NET_TRY(net_tcp_list_interfaces(network->interfaces ? network->interfaces : lmi_option_text(LMI_OPT_TCP_INTERFACES),
                                    &tcp->interfaces));
    network->rails = tcp->interfaces.rails;
    network->home_rail = (unsigned)network->local_rank % network->rails;
    address->stack = tcp->interfaces.stack;
    return start_listening(network, address);
}

static void close_descriptors(struct net_network *network)
{
    struct tcp *tcp = network->state;
    for (struct tcp_stream *stream = LIST_FIRST(&tcp->streams); stream; stream = LIST_NEXT(stream, link))
        close(stream->fd);
    for (size_t i = 0; i < tcp->listener_count; i++)
        close(tcp->listeners[i].fd);
    if (tcp->spare_fd >= 0)
        close(tcp->spare_fd);
}

static void tcp_close(struct net_network *network)
{
    struct tcp *tcp = network->state;
    for (size_t i = 0; tcp && i < tcp->listener_count; i++)
        epoll_ctl(network->epoll_fd, EPOLL_CTL_DEL, tcp->listeners[i].fd, NULL);
    if (tcp)
        close_descriptors(network);
    free(tcp);
}

static void tcp_describe(struct net_network *network, FILE *out)
{
    const struct tcp_interfaces *interfaces = &((struct tcp *)network->state)->interfaces;
    for (unsigned rail = 0; rail < interfaces->rails; rail++) {
        if (interfaces->are_named)
            fprintf(out, "tcp: rail %u", rail);
        else
            fprintf(out, "tcp: whichever reaches a peer");
        for (const struct tcp_local *it = interfaces->locals; it < interfaces->locals + interfaces->count; it++) {
            char text[INET6_ADDRSTRLEN];
            if (it->ip.rail == rail)
                fprintf(out, ", %s (%s)", it->name, net_tcp_print(&it->ip, text));
        }
        fputc('\n', out);
    }
}

const struct net_driver net_tcp = {.name = "tcp",
                                   .patience_ns = 20 * NET_MS,
                                   .open = tcp_open,
                                   .close = tcp_close,
                                   .describe = tcp_describe,
                                   .connect = tcp_connect,
                                   .disconnect = tcp_disconnect,
                                   .write = tcp_write,
                                   .poll = tcp_poll,
                                   .arm = tcp_arm,
                                   .is_silent = tcp_is_silent,
                                   .forked = close_descriptors};
