#include "net/tcp/interfaces.h"

#include "lmngr/core/process.h"
#include <arpa/inet.h>
#include <ifaddrs.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

enum { V4_OFFSET = 12 };

static const struct net_ip loopback = {.bytes = {[10] = 0xff, 0xff, 127, 0, 0, 1}};

static struct in6_addr as_v6(const struct net_ip *ip)
{
    struct in6_addr address;
    memcpy(&address, ip->bytes, sizeof address);
    return address;
}

static bool is_v4(const struct net_ip *ip)
{
    return memcmp(ip->bytes, loopback.bytes, V4_OFFSET) == 0;
}

static bool is_loopback(const struct net_ip *ip)
{
    struct in6_addr address = as_v6(ip);
    return is_v4(ip) ? ip->bytes[V4_OFFSET] == 127 : IN6_IS_ADDR_LOOPBACK(&address);
}

static bool is_link_local(const struct net_ip *ip)
{
    struct in6_addr address = as_v6(ip);
    return IN6_IS_ADDR_LINKLOCAL(&address);
}

union tcp_address net_tcp_socket_address(const struct net_ip *ip, unsigned scope)
{
    union tcp_address address = {.v6 = {.sin6_family = AF_INET6,
                                        .sin6_port = ip->port,
                                        .sin6_addr = as_v6(ip),
                                        .sin6_scope_id = is_link_local(ip) ? scope : 0}};
    if (is_v4(ip)) {
        address.v4 = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = ip->port};
        memcpy(&address.v4.sin_addr, ip->bytes + V4_OFFSET, sizeof address.v4.sin_addr);
    }
    return address;
}

const char *net_tcp_print(const struct net_ip *ip, char text[INET6_ADDRSTRLEN])
{
    return inet_ntop(is_v4(ip) ? AF_INET : AF_INET6, ip->bytes + (is_v4(ip) ? V4_OFFSET : 0), text, INET6_ADDRSTRLEN);
}

/* ---- This node's ---- */

static bool read_local(const struct ifaddrs *entry, struct tcp_local *local)
{
    const union tcp_address *address = (const void *)entry->ifa_addr;
    if (!address || (address->any.sa_family != AF_INET && address->any.sa_family != AF_INET6))
        return false;
    *local = (struct tcp_local){.ip = loopback};
    snprintf(local->name, sizeof local->name, "%s", entry->ifa_name);
    if (address->any.sa_family == AF_INET) {
        memcpy(local->ip.bytes + V4_OFFSET, &address->v4.sin_addr, sizeof address->v4.sin_addr);
    } else {
        memcpy(local->ip.bytes, &address->v6.sin6_addr, sizeof local->ip.bytes);
        local->scope = address->v6.sin6_scope_id;
    }
    return true;
}

/* Keeps the best, and of each interface only one address of each family. */
static void consider(struct tcp_interfaces *all, const struct tcp_local *local)
{
    struct tcp_local *locals = all->locals;
    size_t place = 0;
    while (place < all->count &&
           (locals[place].ip.rail != local->ip.rail || is_v4(&locals[place].ip) != is_v4(&local->ip) ||
            strcmp(locals[place].name, local->name) != 0))
        place++;
    place -= place == NET_MOST_IPS;
    if (place < all->count && locals[place].merit >= local->merit)
        return;
    all->count += place == all->count;
    for (; place > 0 && locals[place - 1].merit < local->merit; place--)
        locals[place] = locals[place - 1];
    locals[place] = *local;
}

/* Adapters come before bridges and tunnels, faster ones first. The order only decides which is tried first. */
static long merit_of(const struct tcp_local *local)
{
    char path[64], text[32];
    snprintf(path, sizeof path, "/sys/class/net/%s/speed", local->name);
    long megabits = lmi_read_text(path, text, sizeof text) ? strtol(text, NULL, 10) : 0;
    snprintf(path, sizeof path, "/sys/class/net/%s/device", local->name);
    bool is_adapter = stat(path, &(struct stat){0}) == 0;
    return 2 * (is_adapter ? 1 + (megabits > 0 && megabits < INT_MAX ? megabits : 0) : 0) + is_v4(&local->ip);
}

static void list_all(const struct ifaddrs *entries, struct tcp_interfaces *all)
{
    all->rails = 1;
    consider(all, &(struct tcp_local){.ip = loopback, .name = "lo", .merit = LONG_MAX});
    struct tcp_local local;
    for (const struct ifaddrs *entry = entries; entry; entry = entry->ifa_next) {
        if (read_local(entry, &local) && entry->ifa_flags & IFF_UP && !is_loopback(&local.ip) &&
            !is_link_local(&local.ip)) {
            local.merit = entry->ifa_flags & IFF_RUNNING ? merit_of(&local) : -1;
            consider(all, &local);
        }
    }
}

static lmngr_status explain_missing(const struct ifaddrs *entries, const char *names, const char *name, size_t len)
{
    char found[200] = "";
    struct tcp_local local;
    for (const struct ifaddrs *entry = entries; entry; entry = entry->ifa_next)
        if (read_local(entry, &local) && net_find_name(found, local.name, strlen(local.name)) < 0)
            snprintf(found + strlen(found), sizeof found - strlen(found), "%s%s", *found ? ", " : "", local.name);
    return LMI_FAIL(
        LMNGR_ERR_ARG,
        "LMNGR_TCP_INTERFACES is \"%.100s\", but no interface \"%.*s\" has an IP address here; these do: %s", names,
        (int)lmi_min(len, 40), name, *found ? found : "none");
}

/* Every rail's first address has more merit than any rail's second, so none is crowded out. */
static lmngr_status list_named(const struct ifaddrs *entries, const char *names, struct tcp_interfaces *all)
{
    const char *name;
    for (size_t len; (name = net_nth_name(names, (int)all->rails, &len)); all->rails++) {
        if (all->rails == NET_MOST_RAILS)
            return LMI_FAIL(LMNGR_ERR_ARG, "LMNGR_TCP_INTERFACES names more than %d interfaces; name fewer",
                            NET_MOST_RAILS);
        bool is_found = false, has_v4 = false;
        struct tcp_local local;
        /* getifaddrs() lists IPv4 first. */
        for (const struct ifaddrs *entry = entries; entry; entry = entry->ifa_next) {
            if (!read_local(entry, &local) || strlen(local.name) != len || strncasecmp(local.name, name, len) != 0)
                continue;
            local.ip.rail = (uint8_t)all->rails;
            local.merit = (is_v4(&local.ip) ? 4 : has_v4 ? 0 : 2) + !is_link_local(&local.ip);
            consider(all, &local);
            is_found = true;
            has_v4 |= is_v4(&local.ip);
        }
        if (!is_found)
            return explain_missing(entries, names, name, len);
    }
    return LMNGR_OK;
}

static uint64_t identify_stack(void)
{
    struct {
        char boot[40];
        uint64_t namespace;
    } facts = {0};
    struct stat namespace;
    if (!lmi_read_text("/proc/sys/kernel/random/boot_id", facts.boot, sizeof facts.boot) ||
        stat("/proc/thread-self/ns/net", &namespace) != 0)
        return 0;
    facts.namespace = namespace.st_ino;
    uint64_t words[sizeof facts / sizeof(uint64_t)];
    memcpy(words, &facts, sizeof words);
    return net_proof(&(struct net_secret){{0}}, words, LMI_COUNT(words)) | 1;
}

lmngr_status net_tcp_list_interfaces(const char *names, struct tcp_interfaces *interfaces)
{
    struct ifaddrs *entries;
    *interfaces = (struct tcp_interfaces){.are_named = net_find_name(names, NULL, 0) > 0, .stack = identify_stack()};
    if (getifaddrs(&entries) != 0)
        return LMI_FAIL(LMNGR_ERR_SYSTEM, "cannot list the network interfaces: %m");
    lmngr_status status = LMNGR_OK;
    if (interfaces->are_named)
        status = list_named(entries, names, interfaces);
    else
        list_all(entries, interfaces);
    freeifaddrs(entries);
    return status;
}

/* ---- A peer's ---- */

static bool is_own(const struct tcp_interfaces *own, const struct net_ip *ip)
{
    for (size_t i = 0; i < own->count; i++)
        if (memcmp(own->locals[i].ip.bytes, ip->bytes, sizeof ip->bytes) == 0)
            return true;
    return false;
}

static const struct tcp_local *source_for(const struct tcp_interfaces *own, const struct net_ip *ip)
{
    for (const struct tcp_local *local = own->locals; local < own->locals + own->count; local++)
        if (local->ip.rail == ip->rail && is_v4(&local->ip) == is_v4(ip))
            return local;
    return NULL;
}

/* An address that this node has too, such as that of a private bridge, leads nowhere else. */
const struct net_ip *net_tcp_candidate(const struct tcp_interfaces *own, const struct net_address *peer, unsigned rail,
                                       unsigned nth, const struct tcp_local **from)
{
    bool is_elsewhere = own->stack && peer->stack && own->stack != peer->stack, has_loopback = false;
    for (const struct net_ip *ip = peer->ips; ip < peer->ips + peer->ip_count; ip++) {
        *from = own->are_named ? source_for(own, ip) : NULL;
        if (ip->rail != rail || (!*from && (own->are_named || is_link_local(ip))))
            continue;
        has_loopback |= is_loopback(ip);
        bool is_useless = is_loopback(ip) ? is_elsewhere
                                          : (is_own(own, ip) && (is_elsewhere || has_loopback)) ||
                                                (*from && is_loopback(&(*from)->ip) && has_loopback);
        if (!is_useless && nth-- == 0)
            return ip;
    }
    return NULL;
}
