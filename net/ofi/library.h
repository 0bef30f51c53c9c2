/* libfabric, loaded at its first use. Loading it takes tenths of a second, which no other program should pay. */
#ifndef NET_OFI_LIBRARY_H
#define NET_OFI_LIBRARY_H

#include "net/driver/driver.h"
#include <rdma/fabric.h>
#include <rdma/fi_errno.h>

/* The rest of its interface is inline. */
struct ofi_library {
    __typeof__(fi_version) *version;
    __typeof__(fi_getinfo) *getinfo;
    __typeof__(fi_dupinfo) *dupinfo;
    __typeof__(fi_freeinfo) *freeinfo;
    __typeof__(fi_fabric) *fabric;
    __typeof__(fi_strerror) *strerror;
};

/* Valid once net_ofi_library_load() has succeeded. */
extern struct ofi_library net_ofi_library;

lmngr_status net_ofi_library_load(void);

#endif
