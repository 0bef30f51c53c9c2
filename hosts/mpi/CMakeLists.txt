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

add_compile_options(-fno-plt)
foreach(mpi ${LMNGR_MPIS})
  set(drop_in lmngr-mpi-${mpi})
  lmngr_host_soname(${mpi} soname)

  add_library(${drop_in}_large OBJECT collectives.c)
  target_compile_definitions(${drop_in}_large PRIVATE DROPIN_LARGE=1)
  target_link_libraries(${drop_in}_large PRIVATE lmngr_host_${mpi})

  add_library(${drop_in} SHARED call.c collectives.c comm.c datatype.c decode.c forward.c host.c init.c layout.c
                                memory.c move.c network.c predefined.c reduce.c report.c userop.c)
  target_compile_definitions(${drop_in} PRIVATE DROPIN_LARGE=0 DROPIN_HOST_SONAME="${soname}")
  target_link_libraries(${drop_in} PRIVATE ${drop_in}_large lmcoll lmngr_host_${mpi} Threads::Threads ${CMAKE_DL_LIBS})
  set_target_properties(${drop_in} PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0 HOST_SONAME ${soname})
  set_target_properties(${drop_in} ${drop_in}_large PROPERTIES C_VISIBILITY_PRESET hidden)
  lmngr_install($ORIGIN ${drop_in})
endforeach()
