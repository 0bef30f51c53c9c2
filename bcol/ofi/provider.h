/* Chooses a provider and an interface, and opens libfabric's objects on them. */
#ifndef BCOL_OFI_PROVIDER_H
#define BCOL_OFI_PROVIDER_H

#include "bcol/ofi/library.h"
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <sys/socket.h>

struct ofi_provider {
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_cq *cq;
    struct fid_ep *ep;
};

/* `provider` starts zeroed, and is to be closed even after a failure. */
lmngr_status bcol_ofi_provider_open(struct ofi_provider *provider, size_t longest_message, size_t completions);

/* Ends all transfers. Registrations are released between this and bcol_ofi_provider_close(). */
void bcol_ofi_provider_stop(struct ofi_provider *provider);
void bcol_ofi_provider_close(struct ofi_provider *provider);

/* Names a call that gave the negative `code`. */
lmngr_status bcol_ofi_provider_error(const struct ofi_provider *provider, const char *call, long code);

/* An IP address of this node: the provider's own if it has one. Returns false if there is none. */
bool bcol_ofi_provider_ip_address(const struct ofi_provider *provider, struct sockaddr_storage *address);

#endif
