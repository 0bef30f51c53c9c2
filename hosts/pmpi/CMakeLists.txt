# The name under which programs load the host's library.
function(lmngr_host_soname mpi result)
  foreach(library ${HOST_${mpi}_LINK_LIBRARIES})
    execute_process(COMMAND ${CMAKE_OBJDUMP} -p ${library} OUTPUT_VARIABLE headers ERROR_QUIET)
    if(headers MATCHES "SONAME +(libmpi[^\n]*)")
      set(${result} ${CMAKE_MATCH_1} PARENT_SCOPE)
      return()
    endif()
  endforeach()
  message(FATAL_ERROR "${mpi} has no shared libmpi; install one, or configure with -DLMNGR_WITH_MPI=OFF")
endfunction()

include(../mpi/semantics.cmake)
add_compile_options(-fno-plt)
foreach(mpi ${LMNGR_DROP_INS})
  set(drop_in lmngr-mpi-${mpi})
  lmngr_host_soname(${mpi} soname)

  add_library(${drop_in}_large OBJECT collectives.c)
  target_compile_definitions(${drop_in}_large PRIVATE DROPIN_LARGE=1)
  target_link_libraries(${drop_in}_large PRIVATE lmngr_host_${mpi})

  add_library(${drop_in} SHARED absent.c blocking.c collectives.c comm.c constructors.c fortran.c host.c init.c
                                memory.c object.c persistent.c progress.c request.c wait.c ${DROPIN_SOURCES})
  target_compile_definitions(${drop_in} PRIVATE DROPIN_LARGE=0 DROPIN_HOST_SONAME="${soname}")
  target_link_libraries(${drop_in} PRIVATE ${drop_in}_large lmcoll lmngr_host_${mpi} Threads::Threads ${CMAKE_DL_LIBS})
  # absent.c writes to the symbol table, which must therefore not share a page with code.
  target_link_options(${drop_in} PRIVATE LINKER:-z,separate-code)
  set_target_properties(${drop_in} PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0 HOST_SONAME ${soname})
  set_target_properties(${drop_in} ${drop_in}_large PROPERTIES C_VISIBILITY_PRESET hidden)
  lmngr_install($ORIGIN ${drop_in})
endforeach()
