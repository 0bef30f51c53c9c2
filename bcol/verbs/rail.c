/* Finds the devices, and opens what each rail has once for all peers. */
#include "bcol/verbs/verbs.h"
#include "lmngr/core/options.h"
#include "lmngr/pool/devices.h"
#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>

enum {
    MAX_CANDIDATES = 128,
    MAX_READS = 16,
    MAX_INLINE = 256, /* more would enlarge every queue pair */
    MAX_PKEYS = 256,
    FEWEST_OPS = 256,
    MOST_OPS = 4096,
    HOP_LIMIT = 255
};

struct survey {
    struct ibv_device **devices;
    size_t count;
    struct verbs_candidate candidates[MAX_CANDIDATES];
    struct ibv_device *owners[MAX_CANDIDATES];
    struct ibv_device_attr limits[MAX_CANDIDATES];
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

static const char *why_unfit(const struct ibv_device *device, const struct ibv_device_attr *attr)
{
    if (device->transport_type != IBV_TRANSPORT_IB)
        return "it speaks neither InfiniBand nor RoCE";
    if (attr->max_srq == 0 || attr->max_srq_wr < VERBS_FIRST_RECEIVES)
        return "it has no shared receive queue";
    return attr->max_qp_rd_atom > 0 && attr->max_qp_init_rd_atom > 0 ? NULL : "it cannot do RDMA reads";
}

static bool survey_ports(struct survey *survey, struct ibv_context *context)
{
    struct ibv_device_attr attr;
    if ((errno = ibv_query_device(context, &attr)) != 0)
        return false;
    size_t first = survey->count, table_len = 0;
    for (unsigned port = 1; port <= attr.phys_port_cnt && survey->count < MAX_CANDIDATES; port++) {
        struct verbs_candidate *candidate = &survey->candidates[survey->count];
        candidate->port = (uint8_t)port;
        if ((errno = ibv_query_port(context, candidate->port, &candidate->attr)) != 0)
            return false;
        snprintf(candidate->device, sizeof candidate->device, "%s", ibv_get_device_name(context->device));
        table_len += (size_t)candidate->attr.gid_tbl_len;
        candidate->unfit = why_unfit(context->device, &attr);
        survey->limits[survey->count] = attr;
        survey->owners[survey->count++] = context->device;
    }
    for (size_t i = first; i < survey->count; i++)
        if (!survey->candidates[i].unfit && !read_gids(context, table_len, &survey->candidates[i]))
            return false;
    return true;
}

static void survey_devices(struct survey *survey)
{
    survey->devices = ibv_get_device_list(NULL);
    for (struct ibv_device **device = survey->devices; device && *device; device++) {
        struct ibv_context *context = ibv_open_device(*device);
        if (!context || !survey_ports(survey, context))
            survey->trouble = LMI_FAIL(LMNGR_ERR_SYSTEM, "cannot open or query %s: %m", ibv_get_device_name(*device));
        if (context)
            ibv_close_device(context);
    }
}

/* ---- Opening ---- */

/* Queues made on the protection domain of a context that the pool has need no second registration of it. */
static lmngr_status open_domain(const struct verbs_endpoint *ep, struct verbs_rail *rail, struct ibv_device *device)
{
    /* That is safe because only completions, never the bytes themselves, say that data has arrived. */
    lmngr_verbs_params params = {.struct_size = sizeof params,
                                 .flags = ep->settings.relaxed_ordering ? LMNGR_VERBS_RELAXED_ORDERING : 0};
    lmngr_status status = lmi_device_open(ep->pool, device, &params, &rail->nc, &rail->is_borrowed);
    if (status != LMNGR_OK)
        return status == LMNGR_ERR_ARG ? LMNGR_ERR_SYSTEM : status;
    rail->pd = lmngr_nc_pd(rail->nc);
    rail->context = rail->pd->context;
    /* The events of the application's context are not ours to take. Those of the device reach every context. */
    if (!(rail->events = rail->is_borrowed ? ibv_open_device(device) : rail->context))
        return bcol_verbs_refused(rail, "ibv_open_device");
    fcntl(rail->events->async_fd, F_SETFL, O_NONBLOCK);
    return LMNGR_OK;
}

static void close_domain(struct verbs_rail *rail)
{
    if (rail->events && rail->events != rail->context)
        ibv_close_device(rail->events);
    if (rail->nc)
        lmi_device_close(rail->nc);
}

static lmngr_status find_pkey(struct verbs_rail *rail, int wanted)
{
    uint16_t table[MAX_PKEYS];
    int len = 0;
    for (__be16 key; len < (int)lmi_min(rail->attr.pkey_tbl_len, MAX_PKEYS) &&
                     ibv_query_pkey(rail->context, rail->port, len, &key) == 0;)
        table[len++] = be16toh(key);
    int index = bcol_verbs_choose_pkey(table, len, wanted);
    if (index < 0 && wanted != VERBS_AUTO)
        return LMI_FAIL(LMNGR_ERR_ARG,
                        "LMNGR_VERBS_PKEY: %s is not in partition %#x; /sys/class/infiniband/%s/ports/%u/pkeys lists "
                        "its keys",
                        rail->name, (unsigned)wanted, rail->device, rail->port);
    if (index < 0 && len > 0)
        return LMI_FAIL(LMNGR_ERR_UNSUPPORTED, "%s is in no partition; see the subnet manager", rail->name);
    rail->pkey_index = index < 0 ? 0 : (uint16_t)index;
    rail->pkey = index < 0 ? 0 : table[index];
    return LMNGR_OK;
}

struct ibv_qp *bcol_verbs_create_qp(const struct verbs_rail *rail, uint32_t inline_len, struct verbs_peer *peer)
{
    struct ibv_qp_init_attr attr = {
        .qp_context = peer,
        .send_cq = rail->cq,
        .recv_cq = rail->cq,
        .srq = rail->srq,
        .cap = {.max_send_wr = VERBS_QUEUE_DEPTH + VERBS_NUDGES, .max_send_sge = 2, .max_inline_data = inline_len},
        .qp_type = IBV_QPT_RC,
        .sq_sig_all = 1};
    return ibv_create_qp(rail->pd, &attr);
}

static bool takes_inline(const struct verbs_rail *rail, uint32_t len)
{
    struct ibv_qp *qp = bcol_verbs_create_qp(rail, len, NULL);
    if (qp)
        ibv_destroy_qp(qp);
    return qp != NULL;
}

/* No query tells how much a device takes inline. */
static lmngr_status find_inline_len(struct verbs_rail *rail)
{
    uint32_t taken = 0, refused = MAX_INLINE + 1;
    for (uint32_t len = MAX_INLINE; len > taken; len = (taken + refused) / 2)
        *(takes_inline(rail, len) ? &taken : &refused) = len;
    rail->inline_len = taken;
    if (taken >= sizeof(struct verbs_note))
        return LMNGR_OK;
    if (!takes_inline(rail, 0))
        return bcol_verbs_refused(rail, "ibv_create_qp");
    return LMI_FAIL(LMNGR_ERR_UNSUPPORTED, "%s cannot be used: it takes %u bytes inline, and %zu are needed",
                    rail->name, taken, sizeof(struct verbs_note));
}

static lmngr_status open_queues(struct verbs_rail *rail, const struct ibv_device_attr *limits, size_t peers)
{
    size_t half_cq = (size_t)limits->max_cqe / 2;
    rail->reads =
        (uint8_t)lmi_min(MAX_READS, lmi_min((size_t)limits->max_qp_rd_atom, (size_t)limits->max_qp_init_rd_atom));
    rail->max_receives = lmi_min(verbs_receives(peers), lmi_min((size_t)limits->max_srq_wr, half_cq));
    /* Soft-RoCE, which has no vendor, takes 7 to mean for ever. */
    rail->most_retries = limits->vendor_id == 0 || limits->vendor_id == 0xffffff ? 6 : 7;
    rail->max_letters = lmi_min((size_t)limits->max_qp_wr, half_cq);
    size_t op_count = lmi_max(FEWEST_OPS, lmi_min(4 * peers, lmi_min(MOST_OPS, half_cq)));
    if (!(rail->ops = calloc(op_count, sizeof *rail->ops)))
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for %zu work requests", op_count);
    for (; rail->op_count < op_count; rail->op_count++) {
        rail->ops[rail->op_count].next = rail->idle_ops;
        rail->idle_ops = &rail->ops[rail->op_count];
    }
    struct ibv_srq_init_attr receives = {.attr = {.max_wr = (uint32_t)rail->max_receives, .max_sge = 1}};
    if (!(rail->cq = ibv_create_cq(rail->context, (int)(op_count + rail->max_receives), NULL, NULL, 0)))
        return bcol_verbs_refused(rail, "ibv_create_cq");
    if (!(rail->srq = ibv_create_srq(rail->pd, &receives)))
        return bcol_verbs_refused(rail, "ibv_create_srq");
    return find_inline_len(rail);
}

static void describe_port(struct verbs_rail *rail, struct verbs_choice choice, const struct verbs_settings *settings)
{
    const struct verbs_candidate *candidate = choice.candidate;
    snprintf(rail->device, sizeof rail->device, "%s", candidate->device);
    snprintf(rail->name, sizeof rail->name, "%s:%u", candidate->device, candidate->port);
    rail->port = candidate->port;
    rail->attr = candidate->attr;
    rail->gid = *choice.gid;
    rail->traffic_class = bcol_verbs_traffic_class(choice.gid, settings->traffic_class);
    rail->service_level = settings->service_level == VERBS_AUTO ? 0 : (uint8_t)settings->service_level;
}

/* Takes the chosen rails for as long as the pool can be registered with them, and the first in any case. */
static lmngr_status take_rails(struct verbs_endpoint *ep, const struct survey *survey,
                               const struct verbs_choice *choices)
{
    lmngr_status status = LMNGR_OK;
    for (unsigned registrations = 0; ep->rail_count < ep->rails_chosen && status == LMNGR_OK; ep->rail_count++) {
        struct verbs_rail *rail = &ep->rails[ep->rail_count];
        struct verbs_choice choice = choices[ep->rail_count];
        describe_port(rail, choice, &ep->settings);
        status = open_domain(ep, rail, survey->owners[choice.candidate - survey->candidates]);
        if (!rail->is_borrowed && !bcol_verbs_can_pin_pool(ep, ++registrations) && ep->rail_count > 0) {
            close_domain(rail);
            return LMNGR_OK;
        }
    }
    return status;
}

static void take_share(struct verbs_endpoint *ep, const struct verbs_rail *rail, const struct ibv_device_attr *limits)
{
    int node_ranks = verbs_node_of(ep, ep->rank)->ranks, local_rank = ep->places[ep->rank].local_rank;
    unsigned ports = 0;
    for (unsigned i = 0; i < ep->rail_count; i++)
        ports += strcmp(ep->rails[i].device, rail->device) == 0;
    size_t node_qps = verbs_node_qps((size_t)limits->max_qp, ep->settings.max_qps);
    size_t registrations = verbs_share((size_t)limits->max_mr / 4, node_ranks, local_rank);
    ep->max_peers = lmi_min(ep->max_peers, verbs_max_peers(node_qps, ports, node_ranks, local_rank));
    ep->max_registrations = lmi_min(ep->max_registrations, lmi_max(registrations, 2));
}

static lmngr_status open_chosen(struct verbs_endpoint *ep, const struct survey *survey)
{
    struct verbs_choice choices[VERBS_MAX_RAILS];
    char trouble[LMI_ERROR_BYTES];
    snprintf(trouble, sizeof trouble, "%s", lmngr_last_error());
    lmngr_status status = bcol_verbs_choose(survey->candidates, survey->count, lmi_option_text(LMI_OPT_VERBS_DEVICES),
                                            lmi_option_text(LMI_OPT_VERBS_GID_INDEX), choices, &ep->rails_chosen);
    if (status != LMNGR_OK)
        return survey->trouble ? LMI_FAIL(survey->trouble, "%s", trouble) : status;
    if (!(ep->rails = calloc(ep->rails_chosen, sizeof *ep->rails)))
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for %u rails", ep->rails_chosen);
    if ((status = take_rails(ep, survey, choices)) != LMNGR_OK)
        return status;
    ep->max_peers = (size_t)ep->size - 1;
    ep->max_registrations = SIZE_MAX;
    for (unsigned i = 0; i < ep->rail_count; i++)
        take_share(ep, &ep->rails[i], &survey->limits[choices[i].candidate - survey->candidates]);
    if (ep->max_peers == 0 && ep->host && !verbs_is_leader(ep, ep->rank))
        return LMI_FAIL(LMNGR_ERR_LIMIT, "this rank's share of the adapter's queue pairs is too small for one peer");
    for (unsigned i = 0; i < ep->rail_count && status == LMNGR_OK; i++) {
        ptrdiff_t index = choices[i].candidate - survey->candidates;
        status = find_pkey(&ep->rails[i], ep->settings.pkey);
        if (status == LMNGR_OK)
            status = open_queues(&ep->rails[i], &survey->limits[index], ep->max_peers);
    }
    ep->polled_rails = ep->rail_count;
    return status;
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
        close_domain(&ep->rails[i]);
        free(ep->rails[i].ops);
    }
    free(ep->rails);
    ep->rails = NULL;
    ep->rail_count = ep->polled_rails = 0;
}

/* ---- Addresses ---- */

struct verbs_route bcol_verbs_route(const struct verbs_rail *rail, const struct ibv_qp *qp)
{
    struct verbs_route route = {
        .qp_number = qp->qp_num, .lid = rail->attr.lid, .mtu = (uint8_t)rail->attr.active_mtu, .reads = rail->reads};
    memcpy(route.gid, rail->gid.gid.raw, sizeof route.gid);
    return route;
}

struct ibv_ah_attr bcol_verbs_path(const struct verbs_rail *rail, const struct verbs_route *to)
{
    struct ibv_ah_attr path = {.dlid = to->lid, .sl = rail->service_level, .port_num = rail->port};
    memcpy(path.grh.dgid.raw, to->gid, sizeof to->gid);
    path.grh.sgid_index = (uint8_t)rail->gid.gid_index;
    path.grh.traffic_class = rail->traffic_class;
    path.grh.hop_limit = HOP_LIMIT;
    path.is_global = rail->attr.link_layer == IBV_LINK_LAYER_ETHERNET || (rail->attr.flags & IBV_QPF_GRH_REQUIRED) ||
                     path.grh.dgid.global.subnet_prefix != rail->gid.gid.global.subnet_prefix;
    return path;
}
