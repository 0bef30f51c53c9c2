lmngr_add_objects(lmcoll)
target_sources(lmcoll_objects PRIVATE
  copy.c module.c registry.c task.c tree.c
  algorithms/alltoall.c algorithms/bruck.c algorithms/direct.c algorithms/doubling.c algorithms/halving.c
  algorithms/knomial.c algorithms/node_ring.c algorithms/relay.c algorithms/ring.c algorithms/split.c
  algorithms/table.c algorithms/tiling.c
  executor/executor.c executor/framing.c executor/routes.c
  net/leaders.c net/message.c net/module.c net/port.c net/table.c net/trial.c
  shm/areas.c shm/endpoint.c shm/flat_operations.c shm/group.c shm/liveness.c shm/message.c shm/port.c
  shm/rendezvous.c shm/ring.c shm/segment.c shm/staging.c shm/steps.c shm/tree_operations.c shm/swapping.c shm/tuner.c shm/writing.c)
add_subdirectory(reduce)
