/* The collectives, blocking and not. This file is compiled a second time, with DROPIN_LARGE, for the _c forms. */
#include "hosts/mpi/call/entry.h"
#include "hosts/pmpi/export.h"
#include "hosts/pmpi/progress.h"
#include "hosts/pmpi/request.h"

#if !DROPIN_LARGE || MPI_VERSION >= 4

#if DROPIN_LARGE
typedef MPI_Count dropin_count;
typedef MPI_Aint dropin_displ;
#define FORM(name) name##_c
#define ENTRY(name) PMPI_##name##_c
#define BARRIER(...)
#else
typedef int dropin_count, dropin_displ;
#define FORM(name) name
#define ENTRY(name) PMPI_##name
#endif

#define COLLECTIVE(Name, name, id, parameters, arguments, ...)                                                         \
    LMI_SHARED int ENTRY(Name)(DROPIN_LIST parameters MPI_Comm comm)                                                   \
    {                                                                                                                  \
        return DROPIN_BLOCKING(DROPIN_BLOCK_IN_HOST(DROPIN_HOST(FORM(Name))(DROPIN_LIST arguments comm)),              \
                               .collective = (id), .large = DROPIN_LARGE, .comm = comm, __VA_ARGS__);                  \
    }                                                                                                                  \
    DROPIN_EXPORT(FORM(Name));                                                                                         \
    LMI_SHARED int ENTRY(I##name)(DROPIN_LIST parameters MPI_Comm comm, MPI_Request * request)                         \
    {                                                                                                                  \
        return DROPIN_OR_HOST(dropin_post(&call, __builtin_return_address(0), request),                                \
                              DROPIN_HOST(FORM(I##name))(DROPIN_LIST arguments comm, request), .collective = (id),     \
                              .form = DROPIN_FORM_POSTED, .large = DROPIN_LARGE, .comm = comm, __VA_ARGS__);           \
    }                                                                                                                  \
    DROPIN_EXPORT(FORM(I##name));
#include "hosts/mpi/call/collectives.def"

#endif
