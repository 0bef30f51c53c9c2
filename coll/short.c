#include "coll/short.h"

static void begin_wait(lmcoll_team *team, struct short_range peers, bool sends)
{
    uint32_t below_end = (1U << peers.end) - 1, below_first = (1U << peers.first) - 1;
    team->wait.short_peers = below_end & ~below_first & ~(1U << team->rank);
    team->wait.short_sends = sends;
    /* A receiver has done its spinning already. */
    team->wait.polls = sends ? 0 : team->wait.spin_polls;
}

lmngr_status coll_short_await_line(lmcoll_team *team, int peer, struct short_range later)
{
    begin_wait(team, later, false);
    while (!shm_arrival(short_link(team, peer)))
        COLL_TRY(coll_idle(team));
    return LMNGR_OK;
}

lmngr_status coll_short_await_room(lmcoll_team *team, int peer)
{
    begin_wait(team, short_only(peer), true);
    while (!shm_has_room(short_link(team, peer)))
        COLL_TRY(coll_idle(team));
    return LMNGR_OK;
}

lmngr_status coll_short_await_staging(lmcoll_team *team, size_t len)
{
    const struct shm_link *blocker = NULL;
    while (!shm_staging_room(team->shm, &team->shm->spare, len)) {
        if (blocker != team->shm->blocker) {
            blocker = team->shm->blocker;
            int index = (int)(blocker - team->shm->links);
            begin_wait(team, short_only(index + (index >= team->rank)), true);
        }
        COLL_TRY(coll_idle(team));
    }
    return LMNGR_OK;
}

lmngr_status coll_short_reduce_scatter(lmcoll_team *team, struct bcol_task task)
{
    ptrdiff_t displs[COLL_DIRECT_RANKS];
    if (task.in.counts) {
        coll_sum_counts(task.in.counts, task.size, displs);
        task.in.displs = displs;
    }
    COLL_TRY(short_send_blocks(team, &task));
    struct bcol_span mine = bcol_block(&task, &task.in, task.me);
    return short_fold(team, &task, task.size, task.recv, mine.at, mine.len);
}
