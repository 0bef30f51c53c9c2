/* A second component, which only says why the first does not run. Open MPI silently drops a component that was built
 * for another of its releases, since symbols are missing. This one needs none of those, so every release loads it. */
#include "hosts/openmpi/version.h"

static __attribute__((constructor)) void warn_of_another_release(void)
{
    struct component_host host;
    if (!component_is_switched_off() && !component_fits_host(&host) && option_rank_is_first())
        fprintf(stderr,
                "lmngr: the component was built for Open MPI %d.%d and this is %ld.%ld, so the program runs untouched; "
                "use lmngr-run without --component, or rebuild lmngr against this Open MPI\n",
                OMPI_MAJOR_VERSION, OMPI_MINOR_VERSION, host.major, host.minor);
}

static int decline(void)
{
    return OMPI_ERR_NOT_AVAILABLE;
}

LMI_SHARED const mca_coll_base_component_t mca_coll_lmngr_version_component = {
    .collm_version = {COMPONENT_INTERFACE, .mca_component_name = "lmngr_version",
                      .mca_register_component_params = decline}};
