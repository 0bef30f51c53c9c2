# lmngr-check uses the first MPI found, and any other gets lmngr-check-<mpi>.
foreach(mpi ${LMNGR_MPIS})
  set(program lmngr-check)
  if(TARGET ${program})
    set(program lmngr-check-${mpi})
  endif()
  add_executable(${program} collectives.c findings.c main.c network.c timing.c)
  target_compile_definitions(${program} PRIVATE LMNGR_RELEASE="${PROJECT_VERSION}")
  # The program names nothing that only the drop-in has, so the linker would drop it.
  target_link_options(${program} PRIVATE LINKER:--no-as-needed)
  target_link_libraries(${program} PRIVATE lmngr-mpi-${mpi} lmcoll lmngr_host_${mpi} Threads::Threads ${CMAKE_DL_LIBS} m)
  lmngr_install($ORIGIN/${LMNGR_BIN_TO_LIB} ${program})
endforeach()
