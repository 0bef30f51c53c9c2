# lmcoll-bench uses the first MPI found, and any other gets lmcoll-bench-<mpi>.
foreach(mpi ${LMNGR_MPIS})
  add_library(lmcoll_bench_${mpi} OBJECT collectives.c compare.c floor.c main.c native.c options.c overlap.c sides.c
                                         tagged.c timing.c)
  target_compile_definitions(lmcoll_bench_${mpi} PRIVATE LMNGR_RELEASE="${PROJECT_VERSION}")
  target_link_libraries(lmcoll_bench_${mpi} PUBLIC lmcoll lmngr_host_${mpi} ${CMAKE_DL_LIBS} m)

  set(program lmcoll-bench)
  if(TARGET ${program})
    set(program lmcoll-bench-${mpi})
  endif()
  add_executable(${program})
  # The program names nothing that only the drop-in has, so the linker would drop it.
  target_link_options(${program} PRIVATE LINKER:--no-as-needed)
  target_link_libraries(${program} PRIVATE lmngr-mpi-${mpi} lmcoll_bench_${mpi})
endforeach()

# The same program without the drop-in, for which the component would stand aside.
if(TARGET mca_coll_lmngr)
  add_executable(lmcoll-bench-component)
  target_link_libraries(lmcoll-bench-component PRIVATE lmcoll_bench_openmpi)
  add_dependencies(lmcoll-bench-component mca_coll_lmngr)
  lmngr_install($ORIGIN/${LMNGR_BIN_TO_LIB} lmcoll-bench-component)
endif()
