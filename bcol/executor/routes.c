#include "bcol/executor/routes.h"

#include "bcol/executor/framing.h"
#include "bcol/modules.h"

lmngr_status bcol_route_open(struct bcol_routes *routes, int rank)
{
    bool is_near = !routes->node_of || routes->node_of[rank] == routes->node_of[routes->me];
    lmcoll_port *port = is_near ? routes->within_node : routes->network;
    const lmcoll_module *module = port->endpoint->module;
    lmcoll_link *link = NULL;
    bcol_expect_reason(module);
    BCOL_TRY(bcol_judge(module, "link_open", module->link_open(port, rank, &link)));
    if (!link || !link->module) {
        if (link)
            module->link_close(link);
        return BCOL_FAULTY(module, "link_open gave no link that names it");
    }
    if (link->module->flags & LMCOLL_MODULE_ENVELOPES) {
        routes->to[rank].link = link;
        return LMNGR_OK;
    }
    return bcol_frame_link(link, &routes->to[rank].link);
}

void bcol_routes_close(struct bcol_routes *routes)
{
    for (int rank = 0; routes->to && rank < routes->size; rank++)
        if (routes->to[rank].link)
            routes->to[rank].link->module->link_close(routes->to[rank].link);
}

lmngr_status bcol_check_lent(const lmcoll_message *message, size_t sent_len, const char *bytes, size_t len)
{
    if (LMI_LIKELY(bytes && len > 0 && message->done < sent_len && len <= sent_len - message->done))
        return LMNGR_OK;
    return LMI_FAIL(LMNGR_ERR_PEER, "the module %s lent %zu bytes at %zu of a message of %zu; it or its peer is faulty",
                    message->link->module->name, len, message->done, sent_len);
}
