lmngr_add_objects(lmcoll)
target_sources(lmcoll_objects PRIVATE
  copy.c module.c registry.c task.c tree.c
  algorithms/alltoall.c algorithms/bruck.c algorithms/direct.c algorithms/doubling.c algorithms/halving.c
  algorithms/knomial.c algorithms/relay.c algorithms/ring.c algorithms/split.c algorithms/table.c algorithms/tiling.c
  executor/executor.c executor/framing.c executor/routes.c
  p2p/p2p.c
  shm/areas.c shm/endpoint.c shm/flat_operations.c shm/group.c shm/liveness.c shm/message.c shm/port.c
  shm/rendezvous.c shm/ring.c shm/segment.c shm/staging.c shm/steps.c shm/tree_operations.c shm/writing.c)
add_subdirectory(reduce)
if(LMNGR_WITH_FABRIC)
  add_subdirectory(ofi)
endif()
if(LMNGR_WITH_VERBS)
  add_subdirectory(verbs)
endif()
