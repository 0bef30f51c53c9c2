/* Chooses a provider and an interface, and opens libfabric's objects on them. */
#ifndef NET_OFI_PROVIDER_H
#define NET_OFI_PROVIDER_H

#include "net/ofi/library.h"
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>

enum { OFI_LONG_PACKET = 256 << 10 };

struct ofi_provider {
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_cq *cq;
    struct fid_ep *ep;
};

/* Takes the best of libfabric's list, by the two options. A node's ranks take turns among equal adapters near them.
 * NULL if none will do. */
const struct fi_info *net_ofi_choose(const struct fi_info *all, const char *providers, const char *interfaces,
                                     int local_rank);

/* `provider` starts zeroed, and is to be stopped and closed even after a failure. */
lmngr_status net_ofi_provider_open(struct ofi_provider *provider, int local_rank, size_t completions);

/* Ends all transfers. False if the provider refuses, and may still touch their memory. */
bool net_ofi_provider_stop(struct ofi_provider *provider);
void net_ofi_provider_close(struct ofi_provider *provider);

/* Names a call that gave the negative `code`. */
lmngr_status net_ofi_provider_error(const struct ofi_provider *provider, const char *call, long code);

void net_ofi_provider_describe(const struct ofi_provider *provider, FILE *out);

#endif
