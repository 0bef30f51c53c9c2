/* Which bytes each kind of stage works on. A schedule's `prepare` finds room for what its stages hand on. */
#ifndef COLL_STAGES_H
#define COLL_STAGES_H

#include "coll/schedule/pipeline.h"

/* A segment of the call itself, over the whole team. */
coll_bind_fn coll_bind_whole;

/* A node reduces a segment to one of its rail leaders, the rail leaders reduce it among them, and each hands it down.
 */
lmngr_status coll_prepare_allreduce(struct coll_pipeline *pipeline);
coll_bind_fn coll_bind_to_rail_leader, coll_bind_top, coll_bind_from_rail_leader, coll_keep_own_block;

/* From the root to its node, among the leaders, and to the other nodes. A short broadcast passes through scratch,
 * so that a rank hands on all of it, whatever room it has. */
lmngr_status coll_prepare_bcast(struct coll_pipeline *pipeline);
coll_bind_fn coll_bind_bcast_in_roots_node, coll_bind_bcast_across, coll_bind_bcast_in_other_node;
coll_bind_fn coll_bind_bcast_to_all, coll_deliver_bcast;

/* The same way backwards. */
lmngr_status coll_prepare_reduce(struct coll_pipeline *pipeline);
coll_bind_fn coll_bind_reduce_in_other_node, coll_bind_reduce_across, coll_bind_reduce_in_roots_node;

/* Leaders collect their nodes' blocks, packed node by node, exchange them, and hand them all down. */
lmngr_status coll_prepare_allgather(struct coll_pipeline *pipeline);
coll_bind_fn coll_bind_gather_in_node, coll_bind_allgather_across, coll_bind_bcast_blocks, coll_unpack_blocks;

#endif
