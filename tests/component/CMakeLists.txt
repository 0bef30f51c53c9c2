if(NOT TARGET mca_coll_lmngr)
  return()
endif()

# tests/mpi links its cases with this to run them through the component.
add_library(component-uncounted OBJECT uncounted.c)
target_link_libraries(component-uncounted PRIVATE lmngr_host_openmpi)

add_executable(component-requests requests.c)
target_link_libraries(component-requests PRIVATE lmngr_host_openmpi Threads::Threads)
find_program(LMNGR_PYTHON python3 REQUIRED)
find_program(LMNGR_OMPI_INFO ompi_info REQUIRED HINTS ${HOST_openmpi_PREFIX}/bin)
list(JOIN HOST_openmpi_LDFLAGS | host_libs)
set(flags -G${CMAKE_GENERATOR})
foreach(library VERBS URING FABRIC PMIX)
  string(APPEND flags |-DLMNGR_WITH_${library}=OFF)
endforeach()

# component_test(<name> <class of test_component.py> <label or ""> <name=value>...)
function(component_test name class label)
  lmngr_test(component-${name} LABELS ${label} DEPENDS lmngr-select lmngr-mpi-openmpi
             ENVIRONMENT MPI=openmpi MPIRUN=${LMNGR_MPIRUN_openmpi} RUN=$<TARGET_FILE:lmngr-run>|--component
                         COMPONENT_FOLDER=$<TARGET_FILE_DIR:mca_coll_lmngr> PROGRAM=$<TARGET_FILE:report-program-openmpi>
                         PYTHONPATH=${PROJECT_SOURCE_DIR}/tests/report PYTHONDONTWRITEBYTECODE=1 ${ARGN}
             COMMAND ${LMNGR_PYTHON} ${CMAKE_CURRENT_SOURCE_DIR}/test_component.py ${class})
  set_tests_properties(component-${name} PROPERTIES PROCESSORS 2)
endfunction()

component_test(loading Loading "" OMPI_INFO=${LMNGR_OMPI_INFO} CMAKE=${CMAKE_COMMAND} CMAKE_FLAGS=${flags}
               SOURCE=${PROJECT_SOURCE_DIR} HOST_LIBS=${host_libs} HOST_VERSION=${HOST_openmpi_VERSION})
component_test(calls Calls asan REQUESTS=$<TARGET_FILE:component-requests>)
if(HOST_openmpi_VERSION VERSION_GREATER_EQUAL 5)
  add_executable(component-sessions ../mpi/programs/sessions.c)
  target_link_libraries(component-sessions PRIVATE lmngr_host_openmpi)
  component_test(sessions Sessions "" SESSIONS=$<TARGET_FILE:component-sessions>)
endif()
