#include "coll/pmix/client.h"
#include "lmngr/core/error.h"
#include <lmngr/pmix.h>
#include <stdatomic.h>

static lmngr_status create(lmcoll_team_params params, lmcoll_team **team)
{
    lmcoll_bootstrap bootstrap;
    lmngr_status status = coll_pmix_connect(&params.rank, &params.size, &bootstrap);
    if (status != LMNGR_OK)
        return status;
    params.struct_size = sizeof params;
    params.bootstrap = &bootstrap;
    status = lmcoll_team_create(&params, team);
    return status != LMNGR_OK && coll_pmix_failure() ? LMI_FAIL(status, "%s", coll_pmix_failure()) : status;
}

lmngr_status lmcoll_team_create_pmix(const lmcoll_team_params *params, lmcoll_team **team)
{
    static atomic_flag is_busy = ATOMIC_FLAG_INIT;
    lmcoll_team_params own;
    lmngr_status status = lmi_read_struct(&own, sizeof own, params, "lmcoll_team_params");
    if (status != LMNGR_OK)
        return status;
    if (!team)
        return LMI_FAIL(LMNGR_ERR_ARG, "lmcoll_team_create_pmix needs a place for the team");
    if (own.rank || own.size || own.bootstrap)
        return LMI_FAIL(LMNGR_ERR_ARG, "PMIx gives the rank, the size and the bootstrap; leave them zero in params");
    /* Taking turns would not do: ranks could take them in different orders. */
    if (atomic_flag_test_and_set(&is_busy))
        return LMI_FAIL(LMNGR_ERR_STATE, "another thread is making a team through PMIx; make one at a time");
    status = create(own, team);
    atomic_flag_clear(&is_busy);
    return status;
}
