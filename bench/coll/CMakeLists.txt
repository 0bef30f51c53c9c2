# lmcoll-bench uses the first MPI found, and any other gets lmcoll-bench-<mpi>.
foreach(mpi ${LMNGR_MPIS})
  set(program lmcoll-bench)
  if(TARGET ${program})
    set(program lmcoll-bench-${mpi})
  endif()
  add_executable(${program} collectives.c compare.c floor.c main.c options.c sides.c timing.c)
  target_compile_definitions(${program} PRIVATE LMNGR_RELEASE="${PROJECT_VERSION}")
  # The program names nothing that only the drop-in has, so the linker would drop it.
  target_link_options(${program} PRIVATE LINKER:--no-as-needed)
  target_link_libraries(${program} PRIVATE lmngr-mpi-${mpi} lmngr_host_${mpi} ${CMAKE_DL_LIBS} m)
endforeach()
