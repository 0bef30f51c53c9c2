#include "net/verbs/choose.h"
#include <ctype.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>

/* How far packets from a GID get, worst first. */
enum reach { REACH_NONE, REACH_HOST, REACH_ROCE_V1, REACH_LINK, REACH_IPV6, REACH_IPV4, REACH_INFINIBAND };

static enum reach gid_reach(const struct ibv_gid_entry *entry)
{
    struct in6_addr ip;
    memcpy(&ip, entry->gid.raw, sizeof ip);
    const uint8_t *ipv4 = &ip.s6_addr[12];
    if (entry->gid.global.interface_id == 0 || entry->gid_index > UINT8_MAX) /* a path has 8 bits for the index */
        return REACH_NONE;
    if (entry->gid_type == IBV_GID_TYPE_IB)
        return REACH_INFINIBAND;
    if (IN6_IS_ADDR_LOOPBACK(&ip) || (IN6_IS_ADDR_V4MAPPED(&ip) && ipv4[0] == 127))
        return REACH_HOST;
    if (entry->gid_type == IBV_GID_TYPE_ROCE_V1)
        return REACH_ROCE_V1;
    if (IN6_IS_ADDR_V4MAPPED(&ip))
        return ipv4[0] == 169 && ipv4[1] == 254 ? REACH_LINK : REACH_IPV4;
    return IN6_IS_ADDR_LINKLOCAL(&ip) ? REACH_LINK : REACH_IPV6;
}

static const struct ibv_gid_entry *best_gid(const struct verbs_candidate *candidate)
{
    const struct ibv_gid_entry *best = NULL;
    for (size_t i = 0; i < candidate->gid_count; i++)
        if (gid_reach(&candidate->gids[i]) > (best ? gid_reach(best) : REACH_NONE))
            best = &candidate->gids[i];
    return best;
}

/* Indexed by the position of the bit that the port reports. */
static unsigned by_bit(const unsigned values[8], uint8_t bit)
{
    return bit ? values[__builtin_ctz(bit)] : 1;
}

/* Ports that are striped together must be alike: a slow or unconfigured one would hold back or break the rest. */
static unsigned port_merit(const struct verbs_candidate *candidate)
{
    static const unsigned lanes[8] = {1, 4, 8, 12, 2, 1, 1, 1};
    static const unsigned gigabits[8] = {2, 5, 10, 10, 14, 25, 50, 100};
    const struct ibv_gid_entry *gid = best_gid(candidate);
    if (candidate->unfit || candidate->attr.state != IBV_PORT_ACTIVE || !gid)
        return 0;
    return (unsigned)gid_reach(gid) << 16 |
           by_bit(lanes, candidate->attr.active_width) * by_bit(gigabits, candidate->attr.active_speed);
}

static bool comes_before(const struct verbs_candidate *a, const struct verbs_candidate *b)
{
    int order = strverscmp(a->device, b->device);
    return order < 0 || (order == 0 && a->port < b->port);
}

static lmngr_status none_will_do(const struct verbs_candidate *candidates, size_t count)
{
    for (const struct verbs_candidate *it = candidates; it < candidates + count; it++)
        if (it->unfit && it->attr.state == IBV_PORT_ACTIVE)
            return LMI_FAIL(LMNGR_ERR_UNSUPPORTED, "%s cannot be used: %s", it->device, it->unfit);
    return LMI_FAIL(LMNGR_ERR_UNSUPPORTED, count ? "no RDMA port is active and has a GID; see ibv_devinfo"
                                                 : "no InfiniBand or RoCE device was found");
}

static lmngr_status choose_best(const struct verbs_candidate *candidates, size_t count, struct verbs_choice *rails,
                                unsigned *rail_count)
{
    size_t best = 0;
    for (size_t i = 0; i < count; i++)
        best = lmi_max(best, port_merit(&candidates[i]));
    if (best == 0)
        return none_will_do(candidates, count);
    for (const struct verbs_candidate *last = NULL; *rail_count < NET_MOST_RAILS;) {
        const struct verbs_candidate *next = NULL;
        for (const struct verbs_candidate *it = candidates; it < candidates + count; it++)
            if (port_merit(it) == best && (!last || comes_before(last, it)) && (!next || comes_before(it, next)))
                next = it;
        if (!next)
            break;
        rails[(*rail_count)++].candidate = last = next;
    }
    return LMNGR_OK;
}

static const char blanks[] = " \t";

/* Reads digits up to a comma or the end, and moves *text there. */
static bool read_number(const char **text, unsigned long *number)
{
    char *end;
    *text += strspn(*text, blanks);
    if (!isdigit((unsigned char)**text))
        return false;
    *number = strtoul(*text, &end, 10);
    *text = end + strspn(end, blanks);
    return **text == ',' || **text == '\0';
}

/* Adds the active ports that the item at *text names, and moves *text to the item's end. */
static const char *add_named(const struct verbs_candidate *candidates, size_t count, const char **text,
                             struct verbs_choice *rails, unsigned *rail_count)
{
    const char *name = *text + strspn(*text, blanks), *problem = "there is no such device or port";
    size_t name_len = strcspn(name, ":, \t");
    unsigned long port = 0;
    unsigned before = *rail_count;
    *text = name + name_len + strspn(name + name_len, blanks);
    if (**text && !strchr(":,", **text))
        return "commas must separate the ports";
    if (**text == ':') {
        ++*text;
        if (!read_number(text, &port) || port == 0)
            return "a port is a number from 1";
    }
    for (size_t i = 0; i < count; i++) {
        const struct verbs_candidate *it = &candidates[i];
        if (strlen(it->device) != name_len || memcmp(it->device, name, name_len) != 0 || (port && port != it->port))
            continue;
        problem = it->unfit ? it->unfit : "it is not active or has no GID";
        if (port_merit(it) == 0)
            continue;
        for (unsigned rail = 0; rail < *rail_count; rail++)
            if (rails[rail].candidate == it)
                return "it is named twice";
        if (*rail_count == NET_MOST_RAILS)
            return "at most 8 rails can be used";
        rails[(*rail_count)++].candidate = it;
    }
    return *rail_count == before ? problem : NULL;
}

static lmngr_status choose_named(const struct verbs_candidate *candidates, size_t count, const char *devices,
                                 struct verbs_choice *rails, unsigned *rail_count)
{
    const char *text = devices;
    do {
        const char *item = text, *problem = add_named(candidates, count, &text, rails, rail_count);
        if (problem)
            return LMI_FAIL(LMNGR_ERR_ARG,
                            "LMNGR_VERBS_DEVICES=%s: cannot use \"%.*s\": %s; name active ports that ibv_devinfo "
                            "lists, such as mlx5_0:1,mlx5_1",
                            devices, (int)strcspn(item, ","), item, problem);
    } while (*text++ == ',');
    return LMNGR_OK;
}

static lmngr_status choose_gids(const char *indices, struct verbs_choice *rails, unsigned rail_count)
{
    unsigned long wanted[NET_MOST_RAILS];
    unsigned count = 0;
    const char *text = indices;
    do {
        if (count == NET_MOST_RAILS || !read_number(&text, &wanted[count++]))
            return LMI_FAIL(LMNGR_ERR_ARG, "LMNGR_VERBS_GID_INDEX=%s is not a list of numbers, such as 3 or 3,5",
                            indices);
    } while (*text++ == ',');
    if (count != 1 && count != rail_count)
        return LMI_FAIL(LMNGR_ERR_ARG, "LMNGR_VERBS_GID_INDEX=%s has %u indices for %u rails; give one, or one each",
                        indices, count, rail_count);
    for (unsigned rail = 0; rail < rail_count; rail++) {
        const struct verbs_candidate *candidate = rails[rail].candidate;
        unsigned long index = wanted[count == 1 ? 0 : rail];
        rails[rail].gid = NULL;
        for (size_t i = 0; i < candidate->gid_count; i++)
            if (candidate->gids[i].gid_index == index && gid_reach(&candidate->gids[i]) != REACH_NONE)
                rails[rail].gid = &candidate->gids[i];
        if (!rails[rail].gid)
            return LMI_FAIL(LMNGR_ERR_ARG, "LMNGR_VERBS_GID_INDEX=%s: %s:%u has no GID %lu; see ibv_devinfo -v",
                            indices, candidate->device, candidate->port, index);
    }
    return LMNGR_OK;
}

lmngr_status net_verbs_choose(const struct verbs_candidate *candidates, size_t count, const char *devices,
                              const char *gid_indices, struct verbs_choice rails[NET_MOST_RAILS], unsigned *rail_count)
{
    *rail_count = 0;
    lmngr_status status = *devices ? choose_named(candidates, count, devices, rails, rail_count)
                                   : choose_best(candidates, count, rails, rail_count);
    if (status != LMNGR_OK)
        return status;
    for (unsigned rail = 0; rail < *rail_count; rail++)
        rails[rail].gid = best_gid(rails[rail].candidate);
    return *gid_indices ? choose_gids(gid_indices, rails, *rail_count) : LMNGR_OK;
}

int net_verbs_choose_pkey(const uint16_t *table, int len, int wanted)
{
    enum { FULL_MEMBER = 0x8000, PARTITION = 0x7fff };
    int limited = -1; /* two limited members cannot talk, but the peers may be full ones */
    for (int i = 0; i < len; i++) {
        if (!(table[i] & PARTITION) || (wanted != VERBS_AUTO && ((table[i] ^ wanted) & PARTITION)))
            continue;
        if (table[i] & FULL_MEMBER)
            return i;
        limited = limited < 0 ? i : limited;
    }
    return limited;
}

uint8_t net_verbs_traffic_class(const struct ibv_gid_entry *gid, int wanted)
{
    enum { LOSSLESS = 106 }; /* DSCP 26 with ECN, UCX's default, for which fabrics are therefore set up */
    if (wanted != VERBS_AUTO)
        return (uint8_t)wanted;
    return gid->gid_type == IBV_GID_TYPE_ROCE_V2 ? LOSSLESS : 0;
}
