#include "lmngr/pool/devices.h"

#include "lmngr/pool/pool.h"
#include <infiniband/verbs.h>
#include <string.h>

static lmngr_nc *hold_context_on(lmngr_pool *pool, const char *name)
{
    struct lmi_binding *bindings[LMNGR_MAX_CONTEXTS];
    lmngr_nc *found = NULL;
    pthread_mutex_lock(&pool->admin);
    for (size_t i = lmi_pool_bindings(pool, bindings); i-- > 0;)
        if (lmngr_nc_pd(bindings[i]->nc) && strcmp(bindings[i]->nc->name, name) == 0)
            found = bindings[i]->nc;
    if (found)
        lmi_nc_hold(found);
    pthread_mutex_unlock(&pool->admin);
    return found;
}

lmngr_status lmi_device_open(lmngr_pool *pool, struct ibv_device *device, const lmngr_verbs_params *params,
                             lmngr_nc **nc, bool *in_pool)
{
    lmngr_status status = lmi_pool_check(pool, __func__);
    if (status != LMNGR_OK)
        return status;
    lmngr_nc *found = hold_context_on(pool, ibv_get_device_name(device));
    *in_pool = found;
    if (!found) {
        if ((status = lmi_nc_open_device(device, params, &found)) != LMNGR_OK)
            return status;
        lmi_nc_hold(found);
        lmi_nc_abandon(found);
    }
    *nc = found;
    return LMNGR_OK;
}

void lmi_device_close(lmngr_nc *nc)
{
    lmi_nc_let_go(nc);
}
