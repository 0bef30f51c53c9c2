/* For a module that is given somebody's pool: it uses the contexts that the pool has, so nothing is pinned twice. */
#ifndef LMI_DEVICES_H
#define LMI_DEVICES_H

#include "lmngr/core/error.h"
#include <lmngr/verbs.h>

struct ibv_device;

/* Holds the pool's context on the device, or else opens the device, with `params`, for a new one. Build on
 * lmngr_nc_pd(*nc) and its `context`. *in_pool says which. Both calls need LMNGR_WITH_VERBS. */
LMI_SHARED lmngr_status lmi_device_open(lmngr_pool *pool, struct ibv_device *device, const lmngr_verbs_params *params,
                                        lmngr_nc **nc, bool *in_pool);

/* Destroy what you made on it first. A device that was opened above closes once no pool or cache has it. */
LMI_SHARED void lmi_device_close(lmngr_nc *nc);

/* As lmngr_append_nc() and lmngr_remove_nc(), but counted: the pool keeps the context while anyone wants it. */
LMI_SHARED lmngr_status lmi_pool_use_nc(lmngr_pool *pool, lmngr_nc *nc);
LMI_SHARED void lmi_pool_leave_nc(lmngr_pool *pool, lmngr_nc *nc);

#endif
