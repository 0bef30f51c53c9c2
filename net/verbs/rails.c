/* Finds the devices, and opens what each rail has once for all peers. */
#include "net/verbs/rails.h"

#include "lmngr/core/numa.h"
#include "lmngr/core/options.h"
#include <arpa/inet.h>
#include <ctype.h>
#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum {
    MAX_CANDIDATES = 128,
    MAX_READS = 16,
    MAX_INLINE = 256, /* more would enlarge every queue pair */
    MAX_PKEYS = 256,
    MOST_POSTED = 4096
};

struct settings {
    size_t max_qps, relaxed_ordering;
    int traffic_class, service_level, pkey; /* or VERBS_AUTO */
};

struct survey {
    struct ibv_device **devices;
    size_t count;
    struct verbs_candidate candidates[MAX_CANDIDATES];
    struct ibv_device *owners[MAX_CANDIDATES];
    struct ibv_device_attr limits[MAX_CANDIDATES];
    lmngr_status trouble; /* why some device could not be examined */
};

lmngr_status net_verbs_refused(const struct verbs_rail *rail, const char *call)
{
    bool limit = errno == ENOMEM || errno == EPERM;
    return LMI_FAIL(LMNGR_ERR_SYSTEM, "%s on %s failed: %m%s", call, rail->name,
                    limit ? "; the lock limit (ulimit -l) may be too low" : "");
}

/* ---- Options ---- */

/* Reads "auto", or a number in decimal or after 0x. `base` is 16 for what people write in hexadecimal regardless. */
static lmngr_status read_code(enum lmi_option option, int base, unsigned long most, const char *example, int *code)
{
    const char *text = lmi_option_text(option);
    char *end;
    unsigned long value = strtoul(text, &end, strncasecmp(text, "0x", 2) == 0 ? 16 : base);
    if (strcasecmp(text, "auto") == 0)
        *code = VERBS_AUTO;
    else if (isxdigit((unsigned char)*text) && !*end && value <= most)
        *code = (int)value;
    else
        return LMI_FAIL(LMNGR_ERR_ARG, "%s is \"%s\"; give auto or %s", lmi_option_row(option)->name, text, example);
    return LMNGR_OK;
}

static lmngr_status read_settings(struct settings *settings)
{
    NET_TRY(lmi_option(LMI_OPT_VERBS_MAX_QPS, &settings->max_qps));
    NET_TRY(lmi_option(LMI_OPT_VERBS_RELAXED_ORDERING, &settings->relaxed_ordering));
    NET_TRY(read_code(LMI_OPT_VERBS_TRAFFIC_CLASS, 10, UINT8_MAX, "a number from 0 to 255: 4 times the DSCP, plus 2",
                      &settings->traffic_class));
    NET_TRY(read_code(LMI_OPT_VERBS_SERVICE_LEVEL, 10, 15, "a number from 0 to 15", &settings->service_level));
    return read_code(LMI_OPT_VERBS_PKEY, 16, UINT16_MAX, "a key such as 0x8001", &settings->pkey);
}

/* ---- Finding ---- */

/* One call for the whole device: asking entry by entry takes a system call for each of hundreds of holes. */
static bool read_gids(struct ibv_context *context, size_t table_len, struct verbs_candidate *candidate)
{
    candidate->gids = calloc(table_len + 1, sizeof *candidate->gids);
    ssize_t count = candidate->gids ? lmi_verbs._ibv_query_gid_table(context, candidate->gids, table_len + 1, 0,
                                                                     sizeof *candidate->gids)
                                    : -ENOMEM;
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
    if (attr->max_srq == 0 || attr->max_srq_wr < VERBS_BLOCK_STEP)
        return "it has no shared receive queue";
    return attr->max_qp_rd_atom > 0 && attr->max_qp_init_rd_atom > 0 ? NULL : "it cannot do RDMA reads";
}

static bool survey_ports(struct survey *survey, struct ibv_context *context)
{
    struct ibv_device_attr attr;
    if ((errno = lmi_verbs.ibv_query_device(context, &attr)) != 0)
        return false;
    size_t first = survey->count, table_len = 0;
    for (unsigned port = 1; port <= attr.phys_port_cnt && survey->count < MAX_CANDIDATES; port++) {
        struct verbs_candidate *candidate = &survey->candidates[survey->count];
        candidate->port = (uint8_t)port;
        if ((errno = lmi_verbs_query_port(context, candidate->port, &candidate->attr)) != 0)
            return false;
        snprintf(candidate->device, sizeof candidate->device, "%s", lmi_verbs.ibv_get_device_name(context->device));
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
    survey->devices = lmi_verbs.ibv_get_device_list(NULL);
    for (struct ibv_device **device = survey->devices; device && *device; device++) {
        struct ibv_context *context = lmi_verbs.ibv_open_device(*device);
        if (!context || !survey_ports(survey, context))
            survey->trouble =
                LMI_FAIL(LMNGR_ERR_SYSTEM, "cannot open or query %s: %m", lmi_verbs.ibv_get_device_name(*device));
        if (context)
            lmi_verbs.ibv_close_device(context);
    }
}

/* ---- Opening ---- */

static lmngr_status find_pkey(struct verbs_rail *rail, int wanted)
{
    uint16_t table[MAX_PKEYS];
    int len = 0;
    for (__be16 key; len < (int)lmi_min(rail->attr.pkey_tbl_len, MAX_PKEYS) &&
                     lmi_verbs.ibv_query_pkey(rail->pd->context, rail->port, len, &key) == 0;)
        table[len++] = be16toh(key);
    int index = net_verbs_choose_pkey(table, len, wanted);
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

struct ibv_qp *net_verbs_create_qp(const struct verbs_rail *rail, uint32_t *inline_len)
{
    struct ibv_qp_init_attr attr = {
        .send_cq = rail->sent,
        .recv_cq = rail->arrived,
        .srq = rail->srq,
        .cap = {.max_send_wr = VERBS_QUEUE_DEPTH, .max_send_sge = 1, .max_inline_data = *inline_len},
        .qp_type = IBV_QPT_RC,
        .sq_sig_all = 1};
    struct ibv_qp *qp = lmi_verbs.ibv_create_qp(rail->pd, &attr);
    *inline_len = (uint32_t)lmi_min(*inline_len, attr.cap.max_inline_data);
    return qp;
}

/* No query tells how much a device takes inline. Most refuse too much, and Omni-Path's grants less instead. */
static lmngr_status find_inline_len(struct verbs_rail *rail)
{
    for (uint32_t asked = MAX_INLINE;; asked -= MAX_INLINE / 8) {
        rail->inline_len = asked;
        struct ibv_qp *qp = net_verbs_create_qp(rail, &rail->inline_len);
        if (qp) {
            lmi_verbs.ibv_destroy_qp(qp);
            return LMNGR_OK;
        }
        if (asked == 0)
            return net_verbs_refused(rail, "ibv_create_qp");
    }
}

static lmngr_status open_queues(struct verbs_rail *rail, const struct ibv_device_attr *limits, size_t peers)
{
    struct ibv_context *context = rail->pd->context;
    rail->reads =
        (uint8_t)lmi_min(MAX_READS, lmi_min((size_t)limits->max_qp_rd_atom, (size_t)limits->max_qp_init_rd_atom));
    rail->most_receives = lmi_min(verbs_blocks(peers), lmi_min((size_t)limits->max_srq_wr, (size_t)limits->max_cqe));
    rail->most_posted = lmi_min(VERBS_QUEUE_DEPTH * (peers + 1), lmi_min(MOST_POSTED, (size_t)limits->max_cqe));
    if (!(rail->channel = lmi_verbs.ibv_create_comp_channel(context)))
        return net_verbs_refused(rail, "ibv_create_comp_channel");
    fcntl(rail->channel->fd, F_SETFL, O_NONBLOCK);
    fcntl(context->async_fd, F_SETFL, O_NONBLOCK);
    if (!(rail->sent = lmi_verbs.ibv_create_cq(context, (int)rail->most_posted, NULL, rail->channel, 0)) ||
        !(rail->arrived = lmi_verbs.ibv_create_cq(context, (int)rail->most_receives, NULL, rail->channel, 0)))
        return net_verbs_refused(rail, "ibv_create_cq");
    struct ibv_srq_init_attr receives = {.attr = {.max_wr = (uint32_t)rail->most_receives, .max_sge = 1}};
    if (!(rail->srq = lmi_verbs.ibv_create_srq(rail->pd, &receives)))
        return net_verbs_refused(rail, "ibv_create_srq");
    return find_inline_len(rail);
}

static lmngr_status open_port(struct verbs_rail *rail, struct verbs_choice choice, struct ibv_device *device,
                              const struct settings *settings)
{
    const struct verbs_candidate *candidate = choice.candidate;
    snprintf(rail->device, sizeof rail->device, "%s", candidate->device);
    snprintf(rail->name, sizeof rail->name, "%s:%u", candidate->device, candidate->port);
    rail->port = candidate->port;
    rail->attr = candidate->attr;
    rail->gid = *choice.gid;
    rail->traffic_class = net_verbs_traffic_class(choice.gid, settings->traffic_class);
    rail->service_level = settings->service_level == VERBS_AUTO ? 0 : (uint8_t)settings->service_level;
    /* That is safe because only completions, never the bytes themselves, say that data has arrived. */
    const lmngr_verbs_params params = {.struct_size = sizeof params,
                                       .flags = settings->relaxed_ordering ? LMNGR_VERBS_RELAXED_ORDERING : 0};
    NET_TRY(lmi_nc_open_device(device, &params, &rail->nc));
    rail->pd = lmngr_nc_pd(rail->nc);
    return find_pkey(rail, settings->pkey);
}

static void take_share(const struct net_network *network, const struct verbs_rail *rail,
                       const struct ibv_device_attr *limits, const struct settings *settings)
{
    struct verbs *verbs = network->state;
    unsigned ports = 1;
    for (const struct verbs_rail *other = verbs->rails; other < verbs->rails + network->rails; other++)
        ports += other != rail && strcmp(other->device, rail->device) == 0;
    size_t node_qps = verbs_node_qps((size_t)limits->max_qp, settings->max_qps);
    size_t registrations = verbs_share((size_t)limits->max_mr / 4, network->node_ranks, network->local_rank);
    verbs->most_peers =
        lmi_min(verbs->most_peers, verbs_max_peers(node_qps, ports, network->node_ranks, network->local_rank));
    verbs->most_registrations = lmi_min(verbs->most_registrations, lmi_max(registrations, 2));
}

static lmngr_status open_chosen(struct net_network *network, const struct survey *survey,
                                const struct settings *settings)
{
    struct verbs *verbs = network->state;
    struct verbs_choice choices[NET_MOST_RAILS];
    char trouble[LMI_ERROR_BYTES];
    snprintf(trouble, sizeof trouble, "%s", lmngr_last_error());
    lmngr_status status = net_verbs_choose(survey->candidates, survey->count, lmi_option_text(LMI_OPT_VERBS_DEVICES),
                                           lmi_option_text(LMI_OPT_VERBS_GID_INDEX), choices, &verbs->rails_chosen);
    if (status != LMNGR_OK)
        return survey->trouble ? LMI_FAIL(survey->trouble, "%s", trouble) : status;
    if ((network->rails = net_verbs_affordable_rails(verbs->rails_chosen)) == 0)
        return LMI_FAIL(LMNGR_ERR_LIMIT, "too little memory can be pinned; raise ulimit -l or LMNGR_MAX_PINNED");
    ptrdiff_t places[NET_MOST_RAILS];
    for (unsigned i = 0; i < network->rails; i++) {
        places[i] = choices[i].candidate - survey->candidates;
        verbs->rails[i].network = network;
        NET_TRY(open_port(&verbs->rails[i], choices[i], survey->owners[places[i]], settings));
        lmi_numa_of_device(verbs->rails[i].device, &network->numa_nodes[i]);
    }
    verbs->most_peers = (size_t)network->peers;
    verbs->most_registrations = SIZE_MAX;
    for (unsigned i = 0; i < network->rails; i++)
        take_share(network, &verbs->rails[i], &survey->limits[places[i]], settings);
    if (verbs->most_peers == 0 && network->has_fallback)
        return LMI_FAIL(LMNGR_ERR_LIMIT, "this rank's share of the adapter's queue pairs is too small for one peer");
    for (unsigned i = 0; i < network->rails; i++)
        NET_TRY(open_queues(&verbs->rails[i], &survey->limits[places[i]], verbs->most_peers));
    return net_verbs_open_memory(network);
}

static lmngr_status survey_and_open(struct net_network *network, struct survey *survey)
{
    struct settings settings;
    NET_TRY(read_settings(&settings));
    /* Without a device the library is not loaded, and the choice says that there is none. */
    if (net_has_device("infiniband")) {
        NET_TRY(lmi_verbs_load());
        survey_devices(survey);
    }
    return open_chosen(network, survey, &settings);
}

lmngr_status net_verbs_open_rails(struct net_network *network)
{
    struct survey *survey = calloc(1, sizeof *survey);
    if (!survey)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory to list RDMA devices");
    lmngr_status status = survey_and_open(network, survey);
    for (size_t i = 0; i < survey->count; i++)
        free(survey->candidates[i].gids);
    if (survey->devices)
        lmi_verbs.ibv_free_device_list(survey->devices);
    free(survey);
    return status;
}

void net_verbs_close_rails(struct net_network *network)
{
    struct verbs *verbs = network->state;
    for (struct verbs_rail *rail = verbs->rails; rail < verbs->rails + network->rails; rail++) {
        if (rail->srq)
            lmi_verbs.ibv_destroy_srq(rail->srq);
        if (rail->sent)
            lmi_verbs.ibv_destroy_cq(rail->sent);
        if (rail->arrived)
            lmi_verbs.ibv_destroy_cq(rail->arrived);
        if (rail->channel)
            lmi_verbs.ibv_destroy_comp_channel(rail->channel);
    }
    net_verbs_close_memory(verbs);
    for (struct verbs_rail *rail = verbs->rails; rail < verbs->rails + network->rails; rail++)
        if (rail->nc)
            lmngr_nc_destroy(rail->nc);
}

/* ---- The notes ---- */

static void describe_rail(const struct verbs_rail *rail, FILE *out)
{
    char gid[INET6_ADDRSTRLEN];
    const char *kind = rail->attr.link_layer != IBV_LINK_LAYER_ETHERNET ? "InfiniBand"
                       : rail->gid.gid_type == IBV_GID_TYPE_ROCE_V2     ? "RoCE v2"
                                                                        : "RoCE v1";
    inet_ntop(AF_INET6, rail->gid.gid.raw, gid, sizeof gid);
    fprintf(out, "verbs: rail %s, %s, GID %u (%s), MTU %d, class %u, level %u, key %#x, %u bytes inline\n", rail->name,
            kind, rail->gid.gid_index, gid, 128 << rail->attr.active_mtu, rail->traffic_class, rail->service_level,
            rail->pkey, rail->inline_len);
}

void net_verbs_describe(struct net_network *network, FILE *out)
{
    const struct verbs *verbs = network->state;
    for (unsigned i = 0; i < network->rails; i++)
        describe_rail(&verbs->rails[i], out);
    if (network->rails < verbs->rails_chosen)
        fprintf(out, "verbs: only %u of %u rails fit; raise ulimit -l or LMNGR_MAX_PINNED\n", network->rails,
                verbs->rails_chosen);
    if (!lmngr_monitor_available())
        fprintf(out, "verbs: long messages are staged, as no monitor lets registrations be cached; see lmngr-info\n");
    else if (verbs->longest_registered != SIZE_MAX)
        fprintf(out, "verbs: messages over %zu KiB are staged; raise ulimit -l or LMNGR_MAX_PINNED\n",
                verbs->longest_registered >> 10);
}
