/* The driver's buffers, and the registration of users' own, within a bound on pinned memory. */
#include "net/verbs/rails.h"

#include "lmngr/core/budget.h"
#include "lmngr/core/options.h"
#include <errno.h>
#include <unistd.h>

/* Devices pin their completion and receive queues, unseen by the budget. */
enum { QUEUE_ALLOWANCE = 512 << 10, FEWEST_PEERS = 2 };

/* The other half of the lock limit is left to the application and its MPI. */
static size_t room_to_pin(void)
{
    size_t lock_limit = lmi_lock_limit(), used = lmi_budget_used() + QUEUE_ALLOWANCE;
    size_t limit = lmi_min(lmi_budget_limit(), lock_limit == SIZE_MAX ? SIZE_MAX : lock_limit / 2);
    return limit == SIZE_MAX ? SIZE_MAX : limit - lmi_min(limit, used);
}

unsigned net_verbs_affordable_rails(unsigned rails)
{
    return (unsigned)lmi_min(rails, room_to_pin() / verbs_pinned_bytes(1, FEWEST_PEERS));
}

static lmngr_status create_pool(size_t most, lmngr_pool **pool)
{
    const lmngr_params params = {.struct_size = sizeof params,
                                 .block_size = VERBS_BLOCK,
                                 .list_size = VERBS_BLOCK_STEP,
                                 .max_list_size = most,
                                 .alignment = 4096,
                                 .access = LMNGR_ACCESS_READ | LMNGR_ACCESS_WRITE,
                                 .huge_pages = LMNGR_HUGE_OFF,
                                 .flags = LMNGR_POOL_PRIVATE};
    return lmngr_create(&params, pool);
}

int net_verbs_post_receive(const struct verbs_rail *rail, lmngr_block *block)
{
    const struct ibv_mr *mr = lmngr_block_handle(block, rail->nc);
    struct ibv_sge piece = {(uintptr_t)lmngr_block_addr(block), VERBS_BLOCK, mr->lkey};
    struct ibv_recv_wr request = {.wr_id = (uintptr_t)block, .sg_list = &piece, .num_sge = 1}, *bad;
    return ibv_post_srq_recv(rail->srq, &request, &bad);
}

lmngr_status net_verbs_add_receives(struct verbs_rail *rail)
{
    for (; rail->receives < lmi_min(verbs_blocks(rail->stream_count), rail->most_receives); rail->receives++) {
        lmngr_block *block;
        NET_TRY(lmngr_alloc(rail->receive_blocks, &block));
        if ((errno = net_verbs_post_receive(rail, block)) != 0)
            return net_verbs_refused(rail, "ibv_post_srq_recv");
    }
    return LMNGR_OK;
}

/* Under a lock limit, peers get up to half of the room, and messages the rest. The ranks of a node together keep at
 * most a quarter of its memory registered for messages. */
static void divide_room(const struct net_network *network, struct verbs *verbs)
{
    size_t room = room_to_pin(), memory = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
    while (room != SIZE_MAX && verbs_pinned_bytes(network->rails, verbs->most_peers) > room / 2 &&
           verbs->most_peers > FEWEST_PEERS)
        verbs->most_peers -= lmi_max(1, verbs->most_peers / 8);
    if (room != SIZE_MAX)
        room -= lmi_min(room, verbs_pinned_bytes(network->rails, verbs->most_peers));
    /* A send and a receive must fit at once. Without a monitor nothing stays registered, and copying is faster. */
    verbs->longest_registered = !lmngr_monitor_available() ? 0
                                : room == SIZE_MAX         ? SIZE_MAX
                                                           : room / 2 / network->rails;
    verbs->cache_bytes = network->is_for_team
                             ? lmi_min(room, verbs_share(memory / 4, network->node_ranks, network->local_rank))
                             : SIZE_MAX;
}

lmngr_status net_verbs_open_memory(struct net_network *network)
{
    struct verbs *verbs = network->state;
    divide_room(network, verbs);
    size_t most = room_to_pin() == SIZE_MAX ? VERBS_MOST_BLOCKS : verbs_blocks(verbs->most_peers);
    NET_TRY(create_pool(most, &verbs->send_blocks));
    for (struct verbs_rail *rail = verbs->rails; rail < verbs->rails + network->rails; rail++) {
        NET_TRY(lmngr_append_nc(verbs->send_blocks, rail->nc));
        NET_TRY(create_pool(most, &rail->receive_blocks));
        NET_TRY(lmngr_append_nc(rail->receive_blocks, rail->nc));
        NET_TRY(net_verbs_add_receives(rail));
    }
    return lmngr_alloc(verbs->send_blocks, &verbs->sink);
}

static void destroy_pool(lmngr_pool *pool)
{
    for (size_t i = 0; pool && i < VERBS_MOST_BLOCKS; i++)
        if (lmngr_block_by_index(pool, i))
            lmngr_free(lmngr_block_by_index(pool, i));
    if (pool)
        lmngr_destroy(pool);
}

void net_verbs_close_memory(struct verbs *verbs)
{
    if (verbs->cache)
        lmngr_rcache_destroy(verbs->cache);
    destroy_pool(verbs->send_blocks);
    for (unsigned rail = 0; rail < NET_MOST_RAILS; rail++)
        destroy_pool(verbs->rails[rail].receive_blocks);
}

/* ---- Users' buffers ---- */

static lmngr_status open_cache(const struct net_network *network, struct verbs *verbs)
{
    lmngr_rcache_params params = {.struct_size = sizeof params};
    lmngr_rcache *cache;
    NET_TRY(lmi_option(LMI_OPT_RCACHE_MAX_BYTES, &params.max_bytes));
    NET_TRY(lmi_option(LMI_OPT_RCACHE_MAX_ENTRIES, &params.max_entries));
    params.max_bytes = lmi_min(params.max_bytes ? params.max_bytes : SIZE_MAX, lmi_max(verbs->cache_bytes, 1));
    params.max_entries = lmi_min(params.max_entries ? params.max_entries : SIZE_MAX, verbs->most_registrations);
    NET_TRY(lmngr_rcache_create(&params, &cache));
    lmngr_status status = LMNGR_OK;
    for (unsigned rail = 0; rail < network->rails && status == LMNGR_OK; rail++)
        status = lmngr_rcache_append_nc(cache, verbs->rails[rail].nc);
    if (status == LMNGR_OK)
        verbs->cache = cache;
    else
        lmngr_rcache_destroy(cache);
    return status;
}

/* It is made for the first long message, which many ranks never see. */
lmngr_rcache *net_verbs_cache(struct net_network *network, size_t *longest)
{
    struct verbs *verbs = network->state;
    *longest = verbs->longest_registered;
    return verbs->cache || open_cache(network, verbs) == LMNGR_OK ? verbs->cache : NULL;
}

bool net_verbs_key(struct net_network *network, const lmngr_reg *reg, const void *addr, size_t len, bool is_remote,
                   struct net_key *key)
{
    const struct verbs *verbs = network->state;
    *key = (struct net_key){{0}};
    for (unsigned rail = 0; rail < network->rails; rail++) {
        void *mr;
        size_t covered;
        if (lmngr_reg_segment(reg, verbs->rails[rail].nc, addr, &mr, &covered) != LMNGR_OK || covered < len)
            return false;
        key->rails[rail] = is_remote ? ((const struct ibv_mr *)mr)->rkey : ((const struct ibv_mr *)mr)->lkey;
    }
    return true;
}
