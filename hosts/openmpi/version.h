/* Whether the component is to run in the Open MPI that has loaded it. */
#ifndef HOSTS_OPENMPI_VERSION_H
#define HOSTS_OPENMPI_VERSION_H

#include <ompi_config.h>

#include "hosts/mpi/base/option.h"
#include "lmngr/core/base.h"
#include <ompi/mca/coll/coll.h>
#include <stdio.h>

#if OMPI_MAJOR_VERSION >= 5
#define COMPONENT_INTERFACE MCA_COLL_BASE_VERSION_2_4_0
#else
#define COMPONENT_INTERFACE MCA_COLL_BASE_VERSION_2_0_0
#endif

struct component_host {
    long major, minor;
};

static inline bool component_is_switched_off(void)
{
    return option_is("LMNGR_MPI", "none");
}

/* Open MPI's inner structures change with its first two numbers. A vendor's Open MPI may give its release in other
 * words, and is taken to fit. */
static inline bool component_fits_host(struct component_host *host)
{
    static const char prefix[] = "Open MPI v";
    char text[MPI_MAX_LIBRARY_VERSION_STRING] = "", *end;
    int len;
    PMPI_Get_library_version(text, &len);
    if (strncmp(text, prefix, strlen(prefix)) != 0)
        return true;
    host->major = strtol(text + strlen(prefix), &end, 10);
    host->minor = strtol(end + (*end == '.'), NULL, 10);
    return host->major == OMPI_MAJOR_VERSION && host->minor == OMPI_MINOR_VERSION;
}

#endif
