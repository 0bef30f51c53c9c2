if(NOT TARGET mca_coll_lmngr)
  return()
endif()

# tests/mpi links its cases with this to run them through the component.
add_library(component-uncounted OBJECT uncounted.c)
target_link_libraries(component-uncounted PRIVATE lmngr_host_openmpi)
