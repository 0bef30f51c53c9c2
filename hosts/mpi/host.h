/* The host MPI: standing in for its functions, and reaching those that we hide. */
#ifndef HOSTS_MPI_HOST_H
#define HOSTS_MPI_HOST_H

#include "lmngr/core/error.h"
#include <mpi.h>
#include <stdatomic.h>

/* Open MPI 5 has sessions and persistent collectives, though not all of MPI 4. */
#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
#define DROPIN_HOST_HAS_SESSIONS 1
#else
#define DROPIN_HOST_HAS_SESSIONS 0
#endif

/* Follows the body of PMPI_name. Fortran bindings and profilers call that name, and programs call MPI_name. */
#define DROPIN_EXPORT(name) DROPIN_EXPORT_EXPANDED(name)
#define DROPIN_EXPORT_EXPANDED(name) LMI_SHARED __typeof__(PMPI_##name) MPI_##name __attribute__((alias("PMPI_" #name)))

/* The host's own PMPI_name. Functions that are not in symbols.def can be called directly. */
#define DROPIN_HOST(name) DROPIN_HOST_EXPANDED(name)
#define DROPIN_HOST_EXPANDED(name) ((__typeof__(&PMPI_##name))DROPIN_HOST_SYMBOL("PMPI_" #name))
#define DROPIN_HOST_SYMBOL(symbol)                                                                                     \
    __extension__({                                                                                                    \
        static void *_Atomic known;                                                                                    \
        void *address = atomic_load_explicit(&known, memory_order_relaxed);                                            \
        address ? address : dropin_host_find(symbol, &known);                                                          \
    })

void *dropin_host_find(const char *symbol, void *_Atomic *known);

/* Whether the host takes GPU buffers and a GPU runtime is loaded. */
bool dropin_host_may_see_gpu_memory(void);

/* Handles are pointers in Open MPI and integers in MPICH. The result has `bits` bits. */
static inline size_t dropin_handle_hash(uintptr_t handle, unsigned bits)
{
    return handle * UINT64_C(0x9e3779b97f4a7c15) >> (64 - bits);
}

#endif
