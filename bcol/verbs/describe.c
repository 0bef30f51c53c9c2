/* The module's lines in a team's notes. */
#include "bcol/verbs/verbs.h"
#include <arpa/inet.h>
#include <stdio.h>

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

static void describe_trial(const struct verbs_figures *figures, FILE *out)
{
    fprintf(out, "verbs: round trips in the trial: %d bytes %.1f us (host %.1f), %d KiB %.1f us (host %.1f)\n",
            VERBS_TRIAL_SHORT, (double)figures->short_ns[VERBS_BY_VERBS] / 1e3,
            (double)figures->short_ns[VERBS_BY_HOST] / 1e3, VERBS_TRIAL_LONG >> 10,
            (double)figures->long_ns[VERBS_BY_VERBS] / 1e3, (double)figures->long_ns[VERBS_BY_HOST] / 1e3);
}

static void describe_losses(const struct verbs_endpoint *ep, FILE *out)
{
    if (ep->rail_count < ep->rails_chosen)
        fprintf(out, "verbs: only %u of %u rails fit the pool; raise ulimit -l or LMNGR_MAX_PINNED\n", ep->rail_count,
                ep->rails_chosen);
    if (ep->no_monitor)
        fprintf(out, "verbs: long messages are staged, as no monitor lets registrations be cached; see lmngr-info\n");
    else if (ep->direct_limit != SIZE_MAX)
        fprintf(out, "verbs: messages over %zu KiB are staged; raise ulimit -l or LMNGR_MAX_PINNED\n",
                lmi_max(ep->direct_limit, VERBS_EAGER_LIMIT) >> 10);
    if (ep->refusals)
        fprintf(out, "verbs: %zu buffers were staged, the first because %s\n", ep->refusals, ep->refusal);
    if (ep->host && ep->turned_away)
        fprintf(out, "verbs: the host's network serves %zu peers; this rank has %zu connections and may have %zu\n",
                ep->turned_away, ep->admitted, ep->max_peers);
    if (ep->fault[0])
        fprintf(out, "verbs: %s\n", ep->fault);
}

void bcol_verbs_describe(lmcoll_endpoint *endpoint, char *text, size_t room)
{
    struct verbs_endpoint *ep = (struct verbs_endpoint *)endpoint;
    if (room == 0)
        return;
    text[0] = '\0';
    FILE *out = fmemopen(text, room, "w");
    if (!out)
        return;
    if (ep->figures.short_ns[VERBS_BY_HOST])
        describe_trial(&ep->figures, out);
    enum verbs_activity activity = ep->activity;
    if (activity == VERBS_UNUSED) {
        fprintf(out, "no verbs: %s\n", ep->why_unused);
    } else if (activity == VERBS_ACTIVE) {
        verbs_lock(&ep->lock);
        for (unsigned i = 0; i < ep->rail_count; i++)
            describe_rail(&ep->rails[i], out);
        describe_losses(ep, out);
        verbs_unlock(&ep->lock);
    }
    fclose(out);
    text[room - 1] = '\0';
}
