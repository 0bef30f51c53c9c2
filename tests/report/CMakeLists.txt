find_program(LMNGR_PYTHON python3 REQUIRED)
set(here ${CMAKE_CURRENT_SOURCE_DIR})
set(common COMPARE=${PROJECT_BINARY_DIR}/${CMAKE_INSTALL_BINDIR}/lmngr-compare PYTHONDONTWRITEBYTECODE=1)

add_library(report-parser OBJECT ../../hosts/mpi/base/functions.c ../../hosts/mpi/forward/rules_parse.c)
target_link_libraries(report-parser PUBLIC lmngr)
lmngr_criterion_program(test-rules rules.c)
add_executable(show-rules show_rules.c)
target_link_libraries(test-rules PRIVATE report-parser)
target_link_libraries(show-rules PRIVATE report-parser)
lmngr_test(report-grammar LABELS asan COMMAND test-rules)
lmngr_test(report-compare ENVIRONMENT ${common} SHOW_RULES=$<TARGET_FILE:show-rules>
           COMMAND ${LMNGR_PYTHON} ${here}/test_compare.py)

# report_jobs(<name> <mpi> <words before a program, joined by |> <label or "">)
function(report_jobs name mpi run label)
  lmngr_test(report-${name} LABELS ${label} DEPENDS lmngr-select lmngr-mpi-${mpi} mca_coll_lmngr
             ENVIRONMENT ${common} MPI=${mpi} MPIRUN=${LMNGR_MPIRUN_${mpi}} RUN=${run}
                         PROGRAM=$<TARGET_FILE:report-program-${mpi}>
             COMMAND ${LMNGR_PYTHON} ${here}/test_jobs.py)
  set_tests_properties(report-${name} PROPERTIES PROCESSORS 2)
endfunction()

foreach(mpi openmpi mpich)
  if(mpi IN_LIST LMNGR_MPIS)
    add_executable(report-program-${mpi} program.c)
    target_link_libraries(report-program-${mpi} PRIVATE lmngr_host_${mpi})
  endif()
endforeach()
if(TARGET report-program-openmpi)
  report_jobs(openmpi openmpi $<TARGET_FILE:lmngr-run> "")
endif()
if(TARGET report-program-mpich)
  report_jobs(mpich mpich $<TARGET_FILE:lmngr-run> asan)
endif()
if(TARGET mca_coll_lmngr)
  report_jobs(component openmpi $<TARGET_FILE:lmngr-run>|--component "")
endif()
