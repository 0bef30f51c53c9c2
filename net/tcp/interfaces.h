/* This node's IP addresses, and which of a peer's are worth a call. */
#ifndef NET_TCP_INTERFACES_H
#define NET_TCP_INTERFACES_H

#include "net/driver/driver.h"
#include <net/if.h>
#include <netinet/in.h>

struct tcp_interfaces {
    bool are_named; /* each name is then a rail; otherwise all addresses belong to one */
    unsigned rails;
    uint64_t stack;
    size_t count;
    struct tcp_local {
        struct net_ip ip;
        char name[IF_NAMESIZE];
        unsigned scope;
        long merit;
    } locals[NET_MOST_IPS]; /* the best first */
};

union tcp_address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

/* `names` is a list as users type it, and may be blank. */
lmngr_status net_tcp_list_interfaces(const char *names, struct tcp_interfaces *interfaces);

/* The nth of the peer's addresses that may reach it on the rail, or NULL. *from is the one to call from, or NULL. */
const struct net_ip *net_tcp_candidate(const struct tcp_interfaces *own, const struct net_address *peer, unsigned rail,
                                       unsigned nth, const struct tcp_local **from);

union tcp_address net_tcp_socket_address(const struct net_ip *ip, unsigned scope);
const char *net_tcp_print(const struct net_ip *ip, char text[INET6_ADDRSTRLEN]);

#endif
