/* libibverbs, loaded at its first use, so that a program without RDMA does not need it. */
#ifndef LMI_VERBS_LIBRARY_H
#define LMI_VERBS_LIBRARY_H

#include "lmngr/core/error.h"
#include <infiniband/verbs.h>
#include <lmngr/verbs.h>

/* The rest of what lmngr calls is inline. */
/* clang-format off */
#define LMI_VERBS_CALLS(X)                                                                                             \
    X(ibv_get_device_list) X(ibv_free_device_list) X(ibv_get_device_name) X(ibv_open_device) X(ibv_close_device)       \
    X(ibv_query_device) X(ibv_query_port) X(ibv_query_pkey) X(_ibv_query_gid_table) X(ibv_get_async_event)             \
    X(ibv_ack_async_event) X(ibv_alloc_pd) X(ibv_dealloc_pd) X(ibv_reg_mr_iova2) X(ibv_reg_dmabuf_mr) X(ibv_dereg_mr)  \
    X(ibv_create_comp_channel) X(ibv_destroy_comp_channel) X(ibv_create_cq) X(ibv_destroy_cq) X(ibv_get_cq_event)      \
    X(ibv_ack_cq_events) X(ibv_create_srq) X(ibv_destroy_srq) X(ibv_create_qp) X(ibv_modify_qp) X(ibv_destroy_qp)      \
    X(ibv_wc_status_str)
/* clang-format on */

struct lmi_verbs_library {
#define LMI_VERBS_MEMBER(name) __typeof__(name) *(name);
    LMI_VERBS_CALLS(LMI_VERBS_MEMBER)
#undef LMI_VERBS_MEMBER
};

/* Valid once lmi_verbs_load() has succeeded. */
LMI_SHARED extern struct lmi_verbs_library lmi_verbs;

LMI_SHARED lmngr_status lmi_verbs_load(void);

/* The header's own form of this call names the library's symbol, so it cannot be used. */
static inline int lmi_verbs_query_port(struct ibv_context *device, uint8_t port, struct ibv_port_attr *attr)
{
    *attr = (struct ibv_port_attr){0};
    return (lmi_verbs.ibv_query_port)(device, port, (struct _compat_ibv_port_attr *)attr);
}

/* A context with a protection domain of its own. LMNGR_ERR_NOT_FOUND means that the device is not for us: it is down,
 * or a container hides it. */
LMI_SHARED lmngr_status lmi_nc_open_device(struct ibv_device *device, const lmngr_verbs_params *params, lmngr_nc **nc);

#endif
