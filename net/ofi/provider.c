#include "net/ofi/provider.h"

#include "lmngr/core/numa.h"
#include "lmngr/core/options.h"
#include <netdb.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LIST_BYTES = 160, MOST_ADAPTERS = 32 };

/* How likely other nodes are to reach an address. */
enum reach { REACH_LOOPBACK, REACH_CONTAINERS, REACH_LINK, REACH_IPV6, REACH_ALL };

static bool starts_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

static bool is_blank(const char *list)
{
    return net_find_name(list, NULL, 0) == 0;
}

static enum reach reach_of(const char *interface, const struct sockaddr *address)
{
    if (strcmp(interface, "lo") == 0)
        return REACH_LOOPBACK;
    if (starts_with(interface, "docker") || starts_with(interface, "virbr") || starts_with(interface, "br-") ||
        starts_with(interface, "cni") || starts_with(interface, "podman"))
        return REACH_CONTAINERS;
    if (!address || address->sa_family != AF_INET6)
        return REACH_ALL;
    return IN6_IS_ADDR_LINKLOCAL(&((const struct sockaddr_in6 *)(const void *)address)->sin6_addr) ? REACH_LINK
                                                                                                   : REACH_IPV6;
}

static bool is_ip(const struct sockaddr *address)
{
    return address && (address->sa_family == AF_INET || address->sa_family == AF_INET6);
}

static const struct sockaddr *ip_address_of(const struct fi_info *info)
{
    bool is_socket =
        info->addr_format == FI_SOCKADDR || info->addr_format == FI_SOCKADDR_IN || info->addr_format == FI_SOCKADDR_IN6;
    return is_socket && is_ip(info->src_addr) ? info->src_addr : NULL;
}

/* A layered provider, such as "tcp;ofi_rxm", goes by its first part. */
static int provider_place(const char *list, const struct fi_info *info)
{
    const char *name = info->fabric_attr->prov_name;
    return net_find_name(list, name, strcspn(name, ";"));
}

static bool is_wanted_provider(const char *wanted, const struct fi_info *info)
{
    return is_blank(wanted) ? provider_place("shm sm2", info) < 0 : provider_place(wanted, info) >= 0;
}

enum speed { SPEED_LAST_RESORT, SPEED_LAYERED_TCP, SPEED_TCP, SPEED_ADAPTER, SPEEDS };

/* In libfabric 1.16 and 1.17, "net" is what later releases call "tcp". It is faster than the layered one and far
 * smaller, but ignores FI_TCP_IFACE. */
static enum speed speed_of(const struct fi_info *info)
{
    const char *name = info->fabric_attr->prov_name;
    if (provider_place("udp sockets", info) >= 0 || strstr(name, "ofi_rxd"))
        return SPEED_LAST_RESORT;
    if (provider_place("tcp net", info) < 0)
        return SPEED_ADAPTER;
    if (provider_place("net", info) >= 0 && getenv("FI_TCP_IFACE"))
        return SPEED_LAST_RESORT;
    return strstr(name, "ofi_rxm") ? SPEED_LAYERED_TCP : SPEED_TCP;
}

/* Higher is better, and 0 is of no use. */
static int merit(const struct fi_info *info, const char *providers, const char *interfaces)
{
    enum { PLACES = 1024 };
    const char *interface = info->domain_attr->name;
    int place = is_blank(interfaces) ? 0 : net_find_name(interfaces, interface, strlen(interface));
    if (!is_wanted_provider(providers, info) || place < 0 || place >= PLACES)
        return 0;
    return ((PLACES - place) * SPEEDS + (int)speed_of(info)) * (REACH_ALL + 1) +
           (int)reach_of(interface, ip_address_of(info));
}

static void add_name(char *list, const char *name, size_t len)
{
    size_t used = strlen(list);
    if (net_find_name(list, name, len) < 0)
        snprintf(list + used, LIST_BYTES - used, "%s%.*s", used ? ", " : "", (int)len, name);
}

static lmngr_status explain_no_choice(const struct fi_info *all, const char *providers, const char *interfaces)
{
    char found_providers[LIST_BYTES] = "", found_interfaces[LIST_BYTES] = "";
    for (const struct fi_info *info = all; info; info = info->next) {
        add_name(found_providers, info->fabric_attr->prov_name, strcspn(info->fabric_attr->prov_name, ";"));
        if (is_wanted_provider(providers, info))
            add_name(found_interfaces, info->domain_attr->name, strlen(info->domain_attr->name));
    }
    if (*found_interfaces)
        return LMI_FAIL(LMNGR_ERR_ARG, "LMNGR_OFI_INTERFACE is \"%.80s\", but libfabric has here only: %s", interfaces,
                        found_interfaces);
    if (!is_blank(providers))
        return LMI_FAIL(LMNGR_ERR_ARG, "LMNGR_OFI_PROVIDER is \"%.80s\", but libfabric has here only: %s", providers,
                        *found_providers ? found_providers : "none");
    return LMI_FAIL(LMNGR_ERR_UNSUPPORTED, "libfabric finds no network; bring an interface up, and check FI_PROVIDER");
}

static struct fi_info *list_providers(void)
{
    struct fi_info *hints = net_ofi_library.dupinfo(NULL), *all = NULL;
    if (!hints)
        return NULL;
    hints->caps = FI_MSG;
    hints->mode = FI_CONTEXT | FI_CONTEXT2;
    hints->ep_attr->type = FI_EP_RDM;
    hints->ep_attr->max_msg_size = OFI_LONG_PACKET;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
    /* The newest interface that both have: EFA leaves its devices' RDMA off for those before 1.18. */
    uint32_t version = (uint32_t)lmi_min(FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION), net_ofi_library.version());
    if (net_ofi_library.getinfo(version, NULL, NULL, 0, hints, &all) != 0)
        all = NULL;
    net_ofi_library.freeinfo(hints);
    return all;
}

static int numa_node_of(const struct fi_info *info)
{
    int node = LMI_NO_NODE;
    if (info->nic && info->nic->device_attr && info->nic->device_attr->name)
        lmi_numa_of_device(info->nic->device_attr->name, &node);
    return node;
}

/* Adds another adapter of the best one's provider, unless it is there in another form. */
static void add_equal(const struct fi_info **equals, size_t *count, const struct fi_info *info)
{
    for (size_t i = 0; i < *count; i++)
        if (strcmp(equals[i]->domain_attr->name, info->domain_attr->name) == 0)
            return;
    if (*count < MOST_ADAPTERS && speed_of(info) == SPEED_ADAPTER &&
        strcmp(equals[0]->fabric_attr->prov_name, info->fabric_attr->prov_name) == 0)
        equals[(*count)++] = info;
}

const struct fi_info *net_ofi_choose(const struct fi_info *all, const char *providers, const char *interfaces,
                                     int local_rank)
{
    const struct fi_info *equals[MOST_ADAPTERS];
    size_t count = 0;
    int best = 0, numa_nodes[MOST_ADAPTERS];
    for (const struct fi_info *info = all; info; info = info->next) {
        int its = merit(info, providers, interfaces);
        if (its > best) {
            best = its;
            equals[0] = info;
            count = 1;
        } else if (its == best && count > 0) {
            add_equal(equals, &count, info);
        }
    }
    for (size_t i = 0; i < count; i++)
        numa_nodes[i] = numa_node_of(equals[i]);
    return count ? equals[net_nearest(numa_nodes, (unsigned)count, lmi_numa_bound(), local_rank)] : NULL;
}

/* Unless it is asked for, libfabric serves only the adapters that nothing else can drive. */
static lmngr_status choose(int local_rank, struct fi_info **chosen)
{
    const char *providers = lmi_option_text(LMI_OPT_OFI_PROVIDER), *interfaces = lmi_option_text(LMI_OPT_OFI_INTERFACE);
    bool is_asked_for = !is_blank(providers) || !is_blank(interfaces) ||
                        strcmp(lmi_option_text(LMI_OPT_TRANSPORTS), lmi_option_row(LMI_OPT_TRANSPORTS)->fallback) != 0;
    struct fi_info *all = NULL;
    if (is_asked_for || net_has_device("infiniband") || net_has_device("cxi")) {
        NET_TRY(net_ofi_library_load());
        all = list_providers();
    }
    const struct fi_info *best =
        net_ofi_choose(all, is_asked_for ? providers : "efa cxi opx psm2", interfaces, local_rank);
    lmngr_status status = LMNGR_OK;
    if (!best)
        status = is_asked_for ? explain_no_choice(all, providers, interfaces)
                              : LMI_FAIL(LMNGR_ERR_UNSUPPORTED, "no EFA, Slingshot or Omni-Path adapter was found");
    else if (!(*chosen = net_ofi_library.dupinfo(best)))
        status = LMI_FAIL(LMNGR_ERR_NOMEM, "no memory to describe a provider; free some");
    if (all)
        net_ofi_library.freeinfo(all);
    return status;
}

lmngr_status net_ofi_provider_error(const struct ofi_provider *provider, const char *call, long code)
{
    return LMI_FAIL(LMNGR_ERR_SYSTEM, "%s of provider %s on %s failed: %s; FI_LOG_LEVEL=warn shows more", call,
                    provider->info->fabric_attr->prov_name, provider->info->domain_attr->name,
                    net_ofi_library.strerror((int)-code));
}

static lmngr_status open_objects(struct ofi_provider *provider, size_t completions)
{
    /* opx before 1.21 refuses FI_AV_UNSPEC. */
    enum fi_av_type type = provider->info->domain_attr->av_type;
    struct fi_av_attr av = {.type = type == FI_AV_UNSPEC ? FI_AV_TABLE : type};
    struct fi_cq_attr cq = {.size = completions, .format = FI_CQ_FORMAT_MSG, .wait_obj = FI_WAIT_NONE};
    int code;
    if ((code = net_ofi_library.fabric(provider->info->fabric_attr, &provider->fabric, NULL)))
        return net_ofi_provider_error(provider, "fi_fabric", code);
    if ((code = fi_domain(provider->fabric, provider->info, &provider->domain, NULL)))
        return net_ofi_provider_error(provider, "fi_domain", code);
    if ((code = fi_av_open(provider->domain, &av, &provider->av, NULL)))
        return net_ofi_provider_error(provider, "fi_av_open", code);
    if ((code = fi_cq_open(provider->domain, &cq, &provider->cq, NULL)))
        return net_ofi_provider_error(provider, "fi_cq_open", code);
    if ((code = fi_endpoint(provider->domain, provider->info, &provider->ep, NULL)))
        return net_ofi_provider_error(provider, "fi_endpoint", code);
    if ((code = fi_ep_bind(provider->ep, &provider->av->fid, 0)) ||
        (code = fi_ep_bind(provider->ep, &provider->cq->fid, FI_TRANSMIT | FI_RECV)))
        return net_ofi_provider_error(provider, "fi_ep_bind", code);
    if ((code = fi_enable(provider->ep)))
        return net_ofi_provider_error(provider, "fi_enable", code);
    return LMNGR_OK;
}

lmngr_status net_ofi_provider_open(struct ofi_provider *provider, int local_rank, size_t completions)
{
    NET_TRY(choose(local_rank, &provider->info));
    return open_objects(provider, completions);
}

bool net_ofi_provider_stop(struct ofi_provider *provider)
{
    if (provider->ep && fi_close(&provider->ep->fid) == 0)
        provider->ep = NULL;
    return !provider->ep;
}

void net_ofi_provider_close(struct ofi_provider *provider)
{
    if (provider->cq)
        fi_close(&provider->cq->fid);
    if (provider->av)
        fi_close(&provider->av->fid);
    if (provider->domain)
        fi_close(&provider->domain->fid);
    if (provider->fabric)
        fi_close(&provider->fabric->fid);
    if (provider->info)
        net_ofi_library.freeinfo(provider->info);
}

void net_ofi_provider_describe(const struct ofi_provider *provider, FILE *out)
{
    const struct sockaddr *address = ip_address_of(provider->info);
    char ip[NI_MAXHOST];
    fprintf(out, "ofi: provider %s, interface %s", provider->info->fabric_attr->prov_name,
            provider->info->domain_attr->name);
    if (address &&
        getnameinfo(address, (socklen_t)provider->info->src_addrlen, ip, sizeof ip, NULL, 0, NI_NUMERICHOST) == 0)
        fprintf(out, " (%s)", ip);
    fputc('\n', out);
}
