lmngr_add_objects(lmcoll)
target_sources(lmcoll_objects PRIVATE
  algorithms.c copy.c module.c walk.c
  patterns/bruck.c patterns/direct.c patterns/doubling.c patterns/exchange.c patterns/halving.c patterns/knomial.c
  patterns/ring.c
  p2p/p2p.c
  shm/endpoint.c shm/link.c shm/offer.c shm/port.c shm/reach.c shm/sleep.c shm/staging.c)
add_subdirectory(reduce)
if(LMNGR_WITH_FABRIC AND EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/ofi)
  add_subdirectory(ofi)
endif()
if(LMNGR_WITH_VERBS)
  add_subdirectory(verbs)
endif()
