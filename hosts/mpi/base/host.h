/* The host MPI. */
#ifndef HOSTS_MPI_BASE_HOST_H
#define HOSTS_MPI_BASE_HOST_H

#include "lmngr/core/error.h"
#include <mpi.h>
#include <stdatomic.h>

/* Open MPI 5 has sessions and persistent collectives, though not all of MPI 4. */
#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
#define DROPIN_HOST_HAS_SESSIONS 1
#else
#define DROPIN_HOST_HAS_SESSIONS 0
#endif

/* The host's own PMPI_name, for a function that the preload may hide: any that communicates, completes a request or
 * frees a handle. */
#define DROPIN_HOST(name) DROPIN_HOST_EXPANDED(name)

#ifdef DROPIN_COMPONENT
#define DROPIN_HOST_EXPANDED(name) PMPI_##name
#else
#define DROPIN_HOST_EXPANDED(name) ((__typeof__(&PMPI_##name))DROPIN_HOST_SYMBOL("PMPI_" #name))
#define DROPIN_HOST_SYMBOL(symbol)                                                                                     \
    __extension__({                                                                                                    \
        static void *_Atomic known;                                                                                    \
        void *address = atomic_load_explicit(&known, memory_order_relaxed);                                            \
        address ? address : dropin_host_find(symbol, &known);                                                          \
    })

/* The preload provides it. */
void *dropin_host_find(const char *symbol, void *_Atomic *known);
#endif

/* Handles are pointers in Open MPI and integers in MPICH. The result has `bits` bits. */
static inline size_t dropin_handle_hash(uintptr_t handle, unsigned bits)
{
    return handle * UINT64_C(0x9e3779b97f4a7c15) >> (64 - bits);
}

#endif
