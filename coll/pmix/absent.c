#include "lmngr/core/error.h"
#include <lmngr/pmix.h>

lmngr_status lmcoll_team_create_pmix(const lmcoll_team_params *params, lmcoll_team **team)
{
    (void)params;
    (void)team;
    return LMI_FAIL(LMNGR_ERR_UNSUPPORTED,
                    "lmngr was built without PMIx; install libpmix-dev, and build with -DLMNGR_WITH_PMIX=ON");
}
