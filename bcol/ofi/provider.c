#include "bcol/ofi/provider.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { LIST_BYTES = 160 };

/* How likely other nodes are to reach an address. */
enum reach { REACH_NONE, REACH_LOOPBACK, REACH_CONTAINERS, REACH_LINK, REACH_IPV6, REACH_ALL };

static const char separators[] = ",; \t\r\n\"'";

static bool starts_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

/* The place of a name in a list, or -1. */
static int find_name(const char *list, const char *name, size_t name_len)
{
    for (int place = 0; *(list += strspn(list, separators)); place++) {
        size_t len = strcspn(list, separators);
        if (len == name_len && strncasecmp(list, name, len) == 0)
            return place;
        list += len;
    }
    return -1;
}

static bool is_blank(const char *list)
{
    return list[strspn(list, separators)] == '\0';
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
    return find_name(list, name, strcspn(name, ";"));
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

/* Higher is better, and 0 is of no use. Of equal ones the first wins, since libfabric lists the fastest first. */
static int merit(const struct fi_info *info, const char *providers, const char *interfaces)
{
    enum { PLACES = 1024 };
    const char *interface = info->domain_attr->name;
    int place = is_blank(interfaces) ? 0 : find_name(interfaces, interface, strlen(interface));
    if (!is_wanted_provider(providers, info) || place < 0 || place >= PLACES)
        return 0;
    return ((PLACES - place) * SPEEDS + (int)speed_of(info)) * (REACH_ALL + 1) +
           (int)reach_of(interface, ip_address_of(info));
}

static void add_name(char *list, const char *name, size_t len)
{
    size_t used = strlen(list);
    if (find_name(list, name, len) < 0)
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
        return lmcoll_module_error(LMNGR_ERR_ARG, "LMNGR_OFI_INTERFACE is \"%.80s\", but libfabric has here only: %s",
                                   interfaces, found_interfaces);
    if (!is_blank(providers))
        return lmcoll_module_error(LMNGR_ERR_ARG, "LMNGR_OFI_PROVIDER is \"%.80s\", but libfabric has here only: %s",
                                   providers, *found_providers ? found_providers : "none");
    return lmcoll_module_error(LMNGR_ERR_UNSUPPORTED,
                               "libfabric finds no network; bring an interface up, and check FI_PROVIDER");
}

static struct fi_info *list_providers(size_t longest_message)
{
    struct fi_info *hints = bcol_ofi_library.dupinfo(NULL), *all = NULL;
    if (!hints)
        return NULL;
    hints->caps = FI_TAGGED;
    hints->mode = FI_CONTEXT | FI_CONTEXT2;
    hints->ep_attr->type = FI_EP_RDM;
    hints->ep_attr->max_msg_size = longest_message;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
    if (bcol_ofi_library.getinfo(FI_VERSION(1, 9), NULL, NULL, 0, hints, &all) != 0)
        all = NULL;
    bcol_ofi_library.freeinfo(hints);
    return all;
}

static lmngr_status choose(size_t longest_message, struct fi_info **chosen)
{
    struct fi_info *all = list_providers(longest_message), *best = NULL;
    const char *providers = lmcoll_module_option("LMNGR_OFI_PROVIDER");
    const char *interfaces = lmcoll_module_option("LMNGR_OFI_INTERFACE");
    int best_merit = 0;
    for (struct fi_info *info = all; info; info = info->next) {
        int its_merit = merit(info, providers, interfaces);
        if (its_merit > best_merit) {
            best = info;
            best_merit = its_merit;
        }
    }
    lmngr_status status = best ? LMNGR_OK : explain_no_choice(all, providers, interfaces);
    if (best && !(*chosen = bcol_ofi_library.dupinfo(best)))
        status = lmcoll_module_error(LMNGR_ERR_NOMEM, "no memory to describe a provider; free some");
    bcol_ofi_library.freeinfo(all);
    return status;
}

lmngr_status bcol_ofi_provider_error(const struct ofi_provider *provider, const char *call, long code)
{
    return lmcoll_module_error(LMNGR_ERR_SYSTEM, "%s of provider %s on %s failed: %s; FI_LOG_LEVEL=warn shows more",
                               call, provider->info->fabric_attr->prov_name, provider->info->domain_attr->name,
                               bcol_ofi_library.strerror((int)-code));
}

static lmngr_status open_objects(struct ofi_provider *provider, size_t completions)
{
    struct fi_av_attr av = {.type = FI_AV_UNSPEC};
    struct fi_cq_attr cq = {.size = completions, .format = FI_CQ_FORMAT_MSG, .wait_obj = FI_WAIT_NONE};
    int code;
    if ((code = bcol_ofi_library.fabric(provider->info->fabric_attr, &provider->fabric, NULL)))
        return bcol_ofi_provider_error(provider, "fi_fabric", code);
    if ((code = fi_domain(provider->fabric, provider->info, &provider->domain, NULL)))
        return bcol_ofi_provider_error(provider, "fi_domain", code);
    if ((code = fi_av_open(provider->domain, &av, &provider->av, NULL)))
        return bcol_ofi_provider_error(provider, "fi_av_open", code);
    if ((code = fi_cq_open(provider->domain, &cq, &provider->cq, NULL)))
        return bcol_ofi_provider_error(provider, "fi_cq_open", code);
    if ((code = fi_endpoint(provider->domain, provider->info, &provider->ep, NULL)))
        return bcol_ofi_provider_error(provider, "fi_endpoint", code);
    if ((code = fi_ep_bind(provider->ep, &provider->av->fid, 0)) ||
        (code = fi_ep_bind(provider->ep, &provider->cq->fid, FI_TRANSMIT | FI_RECV)))
        return bcol_ofi_provider_error(provider, "fi_ep_bind", code);
    if ((code = fi_enable(provider->ep)))
        return bcol_ofi_provider_error(provider, "fi_enable", code);
    return LMNGR_OK;
}

lmngr_status bcol_ofi_provider_open(struct ofi_provider *provider, size_t longest_message, size_t completions)
{
    lmngr_status status = bcol_ofi_library_load();
    if (status == LMNGR_OK)
        status = choose(longest_message, &provider->info);
    return status == LMNGR_OK ? open_objects(provider, completions) : status;
}

void bcol_ofi_provider_stop(struct ofi_provider *provider)
{
    if (provider->ep)
        fi_close(&provider->ep->fid);
    provider->ep = NULL;
}

void bcol_ofi_provider_close(struct ofi_provider *provider)
{
    bcol_ofi_provider_stop(provider);
    if (provider->cq)
        fi_close(&provider->cq->fid);
    if (provider->av)
        fi_close(&provider->av->fid);
    if (provider->domain)
        fi_close(&provider->domain->fid);
    if (provider->fabric)
        fi_close(&provider->fabric->fid);
    if (provider->info)
        bcol_ofi_library.freeinfo(provider->info);
}

static void copy_ip_address(struct sockaddr_storage *to, const struct sockaddr *from)
{
    memcpy(to, from, from->sa_family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6));
}

bool bcol_ofi_provider_ip_address(const struct ofi_provider *provider, struct sockaddr_storage *address)
{
    const struct sockaddr *own = ip_address_of(provider->info);
    if (own) {
        copy_ip_address(address, own);
        return true;
    }
    struct ifaddrs *all;
    if (getifaddrs(&all) != 0)
        return false;
    enum reach best = REACH_NONE;
    for (const struct ifaddrs *each = all; each; each = each->ifa_next) {
        if (is_ip(each->ifa_addr) && (each->ifa_flags & IFF_RUNNING) &&
            reach_of(each->ifa_name, each->ifa_addr) > best) {
            best = reach_of(each->ifa_name, each->ifa_addr);
            copy_ip_address(address, each->ifa_addr);
        }
    }
    freeifaddrs(all);
    return best != REACH_NONE;
}
