set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bench)
foreach(mpi ${LMNGR_MPIS})
  add_executable(overheads-${mpi} compare.c overheads.c)
  target_link_libraries(overheads-${mpi} PRIVATE lmngr_host_${mpi} ${CMAKE_DL_LIBS})
  add_dependencies(overheads-${mpi} lmngr-mpi-${mpi})
endforeach()

# Debian's PETSc uses Open MPI, and its headers are for one processor.
pkg_check_modules(PETSC QUIET IMPORTED_TARGET PETSc)
if(PETSC_FOUND AND LMNGR_BUILD_TESTS AND openmpi IN_LIST LMNGR_MPIS AND NOT CMAKE_CROSSCOMPILING)
  add_executable(petsc-cg petsc_cg.c)
  target_link_libraries(petsc-cg PRIVATE PkgConfig::PETSC lmngr_host_openmpi)
endif()
