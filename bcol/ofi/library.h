/* libfabric, loaded at its first use. Loading it takes tenths of a second, which no other program should pay. */
#ifndef BCOL_OFI_LIBRARY_H
#define BCOL_OFI_LIBRARY_H

#include <lmngr/bcol.h>
#include <rdma/fabric.h>
#include <rdma/fi_errno.h>

/* The rest of its interface is inline. */
struct ofi_library {
    __typeof__(fi_getinfo) *getinfo;
    __typeof__(fi_dupinfo) *dupinfo;
    __typeof__(fi_freeinfo) *freeinfo;
    __typeof__(fi_fabric) *fabric;
    __typeof__(fi_strerror) *strerror;
};

/* Valid once bcol_ofi_library_load() has succeeded. */
extern struct ofi_library bcol_ofi_library;

lmngr_status bcol_ofi_library_load(void);

#endif
