/* All that it takes to reach an agent. Fields are in the host's byte order; `layout` shows any difference. */
#ifndef NET_ADDRESS_H
#define NET_ADDRESS_H

#include "net/driver/secret.h"

/* Raise NET_LAYOUT whenever anything that agents send each other changes. */
enum { NET_LAYOUT = 0x4c4e0001, NET_MOST_RAILS = 8, NET_MOST_IPS = 10 };

/* Where an agent listens for TCP. */
struct net_ip {
    uint8_t bytes[16]; /* IPv6, or IPv4 mapped into it */
    uint16_t port;     /* in the network's byte order */
    uint8_t rail, unused;
};

struct net_address {
    uint32_t layout, ip_count;
    uint64_t id;
    struct net_secret secret;
    uint64_t stack; /* equal for agents in one network namespace of one machine; 0 if unknown */
    struct net_ip ips[NET_MOST_IPS];
    struct net_fabric_address {
        char provider[28]; /* empty without libfabric */
        uint32_t format;
        char name[96];
    } fabric;
    char name[48]; /* for messages: "rank 3", or a host and a process */
    uint64_t checksum;
};

/* What a peer needs, beside a virtual address, to reach registered memory on each rail. */
struct net_key {
    uint32_t rails[NET_MOST_RAILS];
};

/* Fills in the layout, the id, and a name from the rank. */
void net_address_of_rank(struct net_address *address, uint64_t id, int rank);

/* Sets the checksum, after the last change. */
void net_address_seal(struct net_address *address);

/* Copies what a user or a peer gave, if it is whole and of this release. */
lmngr_status net_address_read(const void *bytes, size_t len, struct net_address *address);

#endif
