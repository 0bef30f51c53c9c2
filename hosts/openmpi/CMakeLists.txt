# Open MPI's coll component. It needs the headers that Open MPI installs under --with-devel-headers.
if(NOT openmpi IN_LIST LMNGR_MPIS)
  return()
endif()
list(TRANSFORM HOST_openmpi_INCLUDE_DIRS APPEND /openmpi OUTPUT_VARIABLE below_includes)
find_path(LMNGR_OPENMPI_HEADERS ompi/mca/coll/coll.h PATHS ${HOST_openmpi_INCLUDE_DIRS} ${below_includes}
          NO_DEFAULT_PATH DOC "The folder of Open MPI's development headers")
if(NOT LMNGR_OPENMPI_HEADERS)
  message(NOTICE "Open MPI ${HOST_openmpi_VERSION} has no development headers (ompi/mca/coll/coll.h), so "
                 "mca_coll_lmngr.so is not built; see docs/component.md")
  return()
elseif(NOT HOST_openmpi_VERSION MATCHES "^(4\\.1|5\\.0)\\.")
  message(NOTICE "mca_coll_lmngr.so is for Open MPI 4.1 and 5.0, so it is not built for ${HOST_openmpi_VERSION}")
  return()
endif()
message(STATUS "Building mca_coll_lmngr.so for Open MPI ${HOST_openmpi_VERSION}")

include(../mpi/semantics.cmake)
add_library(mca_coll_lmngr MODULE abort.c caller.c collectives.c component.c module.c number.c request.c
                                  ${DROPIN_SOURCES})
target_compile_definitions(mca_coll_lmngr PRIVATE DROPIN_COMPONENT=1)
set_source_files_properties(component.c PROPERTIES COMPILE_DEFINITIONS
  "RELEASE_MAJOR=${PROJECT_VERSION_MAJOR};RELEASE_MINOR=${PROJECT_VERSION_MINOR};RELEASE_PATCH=${PROJECT_VERSION_PATCH}")
target_compile_options(mca_coll_lmngr PRIVATE -fno-plt)
if(LMNGR_SANITIZE MATCHES thread)
  # Open MPI's inline functions have fences, which gcc warns that the sanitizer cannot follow.
  target_compile_options(mca_coll_lmngr PRIVATE $<$<C_COMPILER_ID:GNU>:-Wno-tsan>)
endif()
target_link_libraries(mca_coll_lmngr PRIVATE lmcoll lmngr_host_openmpi Threads::Threads ${CMAKE_DL_LIBS})
# Open MPI unloads components before it has finished calling their hooks.
target_link_options(mca_coll_lmngr PRIVATE LINKER:-z,nodelete)

add_library(mca_coll_lmngr_version MODULE version.c)
target_link_libraries(mca_coll_lmngr_version PRIVATE lmngr_host_openmpi)
add_dependencies(mca_coll_lmngr mca_coll_lmngr_version)

# Open MPI 5's headers include PMIx's.
pkg_check_modules(HOST_PMIX QUIET pmix)
foreach(module mca_coll_lmngr mca_coll_lmngr_version)
  target_include_directories(${module} SYSTEM PRIVATE ${LMNGR_OPENMPI_HEADERS} uninstalled ${HOST_PMIX_INCLUDE_DIRS})
  set_target_properties(${module} PROPERTIES PREFIX "" C_VISIBILITY_PRESET hidden C_EXTENSIONS ON
                        LIBRARY_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/lmngr/openmpi
                        INSTALL_RPATH $ORIGIN/../.. INSTALL_RPATH_USE_LINK_PATH ON BUILD_WITH_INSTALL_RPATH ON)
  install(TARGETS ${module} DESTINATION ${CMAKE_INSTALL_LIBDIR}/lmngr/openmpi)
endforeach()
