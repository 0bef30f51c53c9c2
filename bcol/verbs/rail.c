/* Finds the devices, and opens what each rail has once for all peers. */
#include "bcol/verbs/verbs.h"
#include "lmngr/core/numa.h"
#include "lmngr/core/options.h"
#include "lmngr/nc/nc.h"
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_CANDIDATES = 128, MAX_READS = 16, HOP_LIMIT = 64 };

struct survey {
    struct ibv_device **devices;
    size_t count;
    struct verbs_candidate candidates[MAX_CANDIDATES];
    struct ibv_device *owners[MAX_CANDIDATES];
    lmngr_status trouble; /* why some device could not be examined */
};

lmngr_status bcol_verbs_refused(const struct verbs_rail *rail, const char *call)
{
    bool limit = errno == ENOMEM || errno == EPERM;
    return LMI_FAIL(LMNGR_ERR_SYSTEM, "%s on %s failed: %m%s", call, rail->name,
                    limit ? "; the lock limit (ulimit -l) may be too low" : "");
}

/* One call for the whole device: asking entry by entry takes a system call for each of hundreds of holes. */
static bool read_gids(struct ibv_context *context, size_t table_len, struct verbs_candidate *candidate)
{
    candidate->gids = calloc(table_len + 1, sizeof *candidate->gids);
    ssize_t count = candidate->gids ? ibv_query_gid_table(context, candidate->gids, table_len + 1, 0) : -ENOMEM;
    for (ssize_t i = 0; i < count; i++)
        if (candidate->gids[i].port_num == candidate->port)
            candidate->gids[candidate->gid_count++] = candidate->gids[i];
    if (count < 0)
        errno = (int)-count;
    return count >= 0;
}

static bool survey_ports(struct survey *survey, struct ibv_context *context)
{
    struct ibv_device_attr attr;
    if ((errno = ibv_query_device(context, &attr)) != 0)
        return false;
    size_t first = survey->count, table_len = 0;
    for (unsigned port = 1; attr.max_srq > 0 && port <= attr.phys_port_cnt && survey->count < MAX_CANDIDATES; port++) {
        struct verbs_candidate *candidate = &survey->candidates[survey->count];
        candidate->port = (uint8_t)port;
        if ((errno = ibv_query_port(context, candidate->port, &candidate->attr)) != 0)
            return false;
        snprintf(candidate->device, sizeof candidate->device, "%s", ibv_get_device_name(context->device));
        table_len += (size_t)candidate->attr.gid_tbl_len;
        survey->owners[survey->count++] = context->device;
    }
    for (size_t i = first; i < survey->count; i++)
        if (!read_gids(context, table_len, &survey->candidates[i]))
            return false;
    return true;
}

static void survey_devices(struct survey *survey)
{
    survey->devices = ibv_get_device_list(NULL);
    for (struct ibv_device **device = survey->devices; device && *device; device++) {
        if ((*device)->transport_type != IBV_TRANSPORT_IB)
            continue;
        struct ibv_context *context = ibv_open_device(*device);
        if (!context || !survey_ports(survey, context))
            survey->trouble = LMI_FAIL(LMNGR_ERR_SYSTEM, "cannot open or query %s: %m", ibv_get_device_name(*device));
        if (context)
            ibv_close_device(context);
    }
}

static lmngr_status rail_open(struct verbs_rail *rail, struct ibv_device *device, struct verbs_choice choice)
{
    const struct verbs_candidate *candidate = choice.candidate;
    snprintf(rail->name, sizeof rail->name, "%s:%u", candidate->device, candidate->port);
    rail->port = candidate->port;
    rail->attr = candidate->attr;
    rail->gid = *choice.gid;
    rail->inline_len = 192;
    for (size_t i = 0; i < VERBS_RAIL_OPS; i++) {
        rail->ops[i].next = rail->idle_ops;
        rail->idle_ops = &rail->ops[i];
    }

    struct ibv_device_attr attr;
    struct ibv_srq_init_attr receives = {.attr = {.max_wr = VERBS_MAX_RECEIVES, .max_sge = 1}};
    if (!(rail->context = ibv_open_device(device)))
        return bcol_verbs_refused(rail, "ibv_open_device");
    if ((errno = ibv_query_device(rail->context, &attr)) != 0)
        return bcol_verbs_refused(rail, "ibv_query_device");
    rail->reads = (uint8_t)lmi_min(MAX_READS, lmi_min((size_t)attr.max_qp_rd_atom, (size_t)attr.max_qp_init_rd_atom));
    if (!(rail->pd = ibv_alloc_pd(rail->context)))
        return bcol_verbs_refused(rail, "ibv_alloc_pd");
    if (!(rail->cq = ibv_create_cq(rail->context, VERBS_RAIL_OPS + VERBS_MAX_RECEIVES, NULL, NULL, 0)))
        return bcol_verbs_refused(rail, "ibv_create_cq");
    if (!(rail->srq = ibv_create_srq(rail->pd, &receives)))
        return bcol_verbs_refused(rail, "ibv_create_srq");
    return LMNGR_OK;
}

static lmngr_status open_chosen(struct verbs_endpoint *ep, struct survey *survey)
{
    struct verbs_choice choices[VERBS_MAX_RAILS];
    int numa_nodes[VERBS_MAX_RAILS];
    int here = LMI_NO_NODE;
    char trouble[LMI_ERROR_BYTES];
    snprintf(trouble, sizeof trouble, "%s", lmngr_last_error());
    lmngr_status status = bcol_verbs_choose(survey->candidates, survey->count, lmi_option_text(LMI_OPT_VERBS_DEVICES),
                                            lmi_option_text(LMI_OPT_VERBS_GID_INDEX), choices, &ep->rails_chosen);
    if (status != LMNGR_OK)
        return survey->trouble ? LMI_FAIL(survey->trouble, "%s", trouble) : status;
    unsigned count = (unsigned)lmi_min(ep->rails_chosen, bcol_verbs_affordable_rails(ep));
    if (!(ep->rails = calloc(count, sizeof *ep->rails)))
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for %u rails", count);
    ep->rail_count = count;
    for (unsigned i = 0; i < count && status == LMNGR_OK; i++) {
        numa_nodes[i] = LMI_NO_NODE;
        lmi_numa_of_device(choices[i].candidate->device, &numa_nodes[i]);
        status = rail_open(&ep->rails[i], survey->owners[choices[i].candidate - survey->candidates], choices[i]);
    }
    if (status != LMNGR_OK)
        return status;
    lmi_numa_caller(&here);
    bcol_verbs_nearest_first(numa_nodes, count, here, ep->order);
    return LMNGR_OK;
}

lmngr_status bcol_verbs_rails_open(struct verbs_endpoint *ep)
{
    struct survey *survey = calloc(1, sizeof *survey);
    if (!survey)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory to list RDMA devices");
    survey_devices(survey);
    lmngr_status status = open_chosen(ep, survey);
    for (size_t i = 0; i < survey->count; i++)
        free(survey->candidates[i].gids);
    if (survey->devices)
        ibv_free_device_list(survey->devices);
    free(survey);
    return status;
}

void bcol_verbs_rails_stop(struct verbs_endpoint *ep)
{
    for (unsigned i = 0; i < ep->rail_count; i++) {
        if (ep->rails[i].srq)
            ibv_destroy_srq(ep->rails[i].srq);
        if (ep->rails[i].cq)
            ibv_destroy_cq(ep->rails[i].cq);
    }
}

void bcol_verbs_rails_close(struct verbs_endpoint *ep)
{
    for (unsigned i = 0; i < ep->rail_count; i++) {
        struct verbs_rail *rail = &ep->rails[i];
        if (rail->nc) {
            /* The pool stays registered until the blocks that the application holds have come back. */
            lmi_nc_own_domain(rail->nc);
            lmi_nc_abandon(rail->nc);
            continue;
        }
        if (rail->pd)
            ibv_dealloc_pd(rail->pd);
        if (rail->context)
            ibv_close_device(rail->context);
    }
    free(ep->rails);
}

struct verbs_route bcol_verbs_route(const struct verbs_rail *rail, const struct ibv_qp *qp)
{
    struct verbs_route route = {
        .qp_number = qp->qp_num, .lid = rail->attr.lid, .mtu = (uint8_t)rail->attr.active_mtu, .reads = rail->reads};
    memcpy(route.gid, rail->gid.gid.raw, sizeof route.gid);
    return route;
}

struct ibv_ah_attr bcol_verbs_path(const struct verbs_rail *rail, const struct verbs_route *to)
{
    struct ibv_ah_attr path = {.dlid = to->lid, .port_num = rail->port};
    memcpy(path.grh.dgid.raw, to->gid, sizeof to->gid);
    path.grh.sgid_index = (uint8_t)rail->gid.gid_index;
    path.grh.hop_limit = HOP_LIMIT;
    path.is_global = rail->attr.link_layer == IBV_LINK_LAYER_ETHERNET || (rail->attr.flags & IBV_QPF_GRH_REQUIRED) ||
                     path.grh.dgid.global.subnet_prefix != rail->gid.gid.global.subnet_prefix;
    return path;
}
