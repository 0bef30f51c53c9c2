# collectives.py compiles this with each MPI's own mpicc. It is built here only to be checked like the rest.
if(LMNGR_MPIS AND LMNGR_BUILD_TESTS)
  list(GET LMNGR_MPIS 0 mpi)
  add_library(headline-cells OBJECT cells.c)
  target_link_libraries(headline-cells PRIVATE lmngr_host_${mpi})
endif()
