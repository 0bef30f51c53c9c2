if(NOT TARGET lmngr-run)
  return()
endif()
set(here ${CMAKE_CURRENT_SOURCE_DIR})
set(run $<TARGET_FILE:lmngr-run>)
set(installation TEST_RUN=${run} TEST_LIBRARIES=$<TARGET_FILE_DIR:lmngr-select>)

function(build_into folder)
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${folder} PARENT_SCOPE)
  set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${folder} PARENT_SCOPE)
  file(MAKE_DIRECTORY ${folder})
endfunction()

# piece(<name> EXECUTABLE|SHARED <source> [LINKS <item>...] [DEFINES <macro>...]) builds the target
# preload-${mpi}-<name> as the file <name>.
function(piece name kind source)
  cmake_parse_arguments(PARSE_ARGV 3 piece "" "" "LINKS;DEFINES")
  set(target preload-${mpi}-${name})
  if(kind STREQUAL EXECUTABLE)
    add_executable(${target} ${source})
  else()
    add_library(${target} SHARED ${source})
  endif()
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name})
  target_link_libraries(${target} PRIVATE ${piece_LINKS} ${CMAKE_DL_LIBS})
  target_compile_definitions(${target} PRIVATE ${piece_DEFINES})
endfunction()

function(skipped_test name reason)
  lmngr_test(${name} COMMAND sh -c "echo 'skipped: ${reason}' && exit 77")
endfunction()

# job_test(<name> <ranks> [LABELS <label>...] [ENVIRONMENT <name=value>...] COMMAND <word>...)
function(job_test name ranks)
  cmake_parse_arguments(PARSE_ARGV 2 test "" "" "LABELS;ENVIRONMENT;COMMAND")
  lmngr_test(preload-${mpi}-${name} LABELS ${test_LABELS}
             ENVIRONMENT ASAN_OPTIONS=detect_leaks=0 LAUNCH_LIMIT=120 ${test_ENVIRONMENT}
             COMMAND ${here}/../mpi/launch.sh ${mpi} ${LMNGR_MPIRUN_${mpi}} ${ranks} ${test_COMMAND})
  set_tests_properties(preload-${mpi}-${name} PROPERTIES PROCESSORS 2)
endfunction()

foreach(mpi ${LMNGR_MPIS})
  build_into(${CMAKE_CURRENT_BINARY_DIR}/${mpi})
  piece(requests EXECUTABLE requests.c LINKS lmngr_host_${mpi} Threads::Threads)
  piece(forms EXECUTABLE forms.c LINKS lmngr_host_${mpi})
  foreach(level single multiple)
    job_test(requests-${level} 2 LABELS asan COMMAND ${run} $<TARGET_FILE:preload-${mpi}-requests> ${level})
  endforeach()
  job_test(requests-progress-thread 2 ENVIRONMENT LMNGR_PROGRESS_THREAD=1
           COMMAND ${run} $<TARGET_FILE:preload-${mpi}-requests> single)
  job_test(requests-p2p 2 ENVIRONMENT LMNGR_TRANSPORTS=p2p LMNGR_FORWARD=none
           COMMAND ${run} $<TARGET_FILE:preload-${mpi}-requests> multiple)
  job_test(forms 3 COMMAND ${run} $<TARGET_FILE:preload-${mpi}-forms>)
  if(mpi STREQUAL mpich)
    piece(large-forms EXECUTABLE forms.c LINKS lmngr_host_${mpi} DEFINES FORMS_LARGE)
    job_test(large-forms 3 COMMAND ${run} $<TARGET_FILE:preload-${mpi}-large-forms>)
  endif()
endforeach()

# The rest preload the selector into programs that have no sanitizer.
if(LMNGR_SANITIZE)
  return()
endif()

set(mpi none)
build_into(${CMAKE_CURRENT_BINARY_DIR}/none)
piece(mpi SHARED mocks/other_mpi.c)
set_target_properties(preload-none-mpi PROPERTIES SOVERSION 99)
piece(other-mpi EXECUTABLE mocks/other_mpi.c LINKS preload-none-mpi DEFINES OTHER_MAIN)
set(probe programs/probe.c programs/probe_main.c)
piece(weak-probe EXECUTABLE "${probe}" LINKS -Wl,-z,now)
piece(weak-probe-lazy EXECUTABLE "${probe}" LINKS -Wl,-z,lazy,-z,norelro)
piece(dlsym-probe EXECUTABLE "${probe}" DEFINES PROBE_BY_NAME)
piece(probe SHARED programs/probe.c)
piece(weak-probe-in-library EXECUTABLE programs/probe_main.c LINKS preload-none-probe)
piece(sanitized EXECUTABLE "${probe}" LINKS -fsanitize=address)
lmngr_test(preload-launcher
           ENVIRONMENT ${installation} TEST_PROGRAMS=${CMAKE_RUNTIME_OUTPUT_DIRECTORY} ASAN_OPTIONS=detect_leaks=0
                       TEST_MODULEFILES=${PROJECT_BINARY_DIR}/${CMAKE_INSTALL_DATADIR}/modulefiles
           COMMAND ${here}/launcher.sh passes_everything_on explains_mistakes leaves_an_unknown_mpi_alone
                   probes_find_no_mpi sanitized_programs_run modulefiles_find_the_installation)

function(script_test name)
  lmngr_test(preload-${mpi}-${name} COMMAND ${here}/jobs.sh ${ARGN}
             ENVIRONMENT ${installation} TEST_PROGRAMS=${programs} TEST_MPI=${mpi} TEST_MPIRUN=${LMNGR_MPIRUN_${mpi}}
                         TEST_ODD_HOST=$<TARGET_FILE:mock-host-${mpi}> TEST_PETSC=${PROJECT_BINARY_DIR}/bench/petsc-cg)
  set_tests_properties(preload-${mpi}-${name} PROPERTIES PROCESSORS 2)
endfunction()

# fortran_program(<name> <source> [<tool>]) uses the host's own compiler wrapper.
function(fortran_program name source)
  if(ARGN)
    set(tool preload-${mpi}-${ARGN})
    set(with_tool -Wl,--no-as-needed $<TARGET_FILE:${tool}> -Wl,-rpath,${programs})
  endif()
  add_custom_command(OUTPUT ${programs}/${name} DEPENDS ${source} ${tool} WORKING_DIRECTORY ${programs}
                     COMMAND ${LMNGR_mpif90_${mpi}} -w -o ${name} ${here}/${source} ${with_tool})
  add_custom_target(preload-${mpi}-${name} ALL DEPENDS ${programs}/${name})
endfunction()

# The program sum-<name> gets main() from a library, which is linked with a copy of the host under the soname given.
function(program_with_copied_host name soname)
  list(GET HOST_${mpi}_LINK_LIBRARIES 0 library)
  set(copy ${programs}/${name}/${soname})
  add_custom_command(OUTPUT ${copy} COMMAND ${CMAKE_COMMAND} -E copy ${library} ${copy}
                     COMMAND ${LMNGR_PATCHELF} --set-soname ${soname} ${copy})
  piece(${name} SHARED "programs/sum.c;${copy}" LINKS -Wl,${copy},-rpath,${programs}/${name})
  target_include_directories(preload-${mpi}-${name} SYSTEM PRIVATE ${HOST_${mpi}_INCLUDE_DIRS})
  piece(sum-${name} EXECUTABLE programs/probe.c LINKS preload-${mpi}-${name})
endfunction()

find_program(LMNGR_PATCHELF patchelf)
find_library(LMNGR_MPISEQ NAMES mpiseq_seq mpiseq)
foreach(mpi ${LMNGR_MPIS})
  set(programs ${CMAKE_CURRENT_BINARY_DIR}/${mpi})
  build_into(${programs})
  piece(sum EXECUTABLE programs/sum.c LINKS lmngr_host_${mpi})
  script_test(loading is_reached_through_scripts can_be_moved survives_a_wrong_mpi_option probes_find_what_the_mpi_has)
  script_test(missing-rank a_rank_without_lmngr_is_named_as_the_cause)
  script_test(late-rank a_late_rank_gives_few_warnings)
  script_test(abort abort_leaves_the_callers_report)

  get_target_property(soname lmngr-mpi-${mpi} HOST_SONAME)
  if(NOT LMNGR_PATCHELF)
    skipped_test(preload-${mpi}-copied-host "there is no patchelf")
  elseif(mpi STREQUAL mpich)
    program_with_copied_host(elsewhere ${soname})
    program_with_copied_host(renamed libmpi_x.so.12)
    script_test(copied-host serves_an_mpi_in_another_folder serves_a_renamed_mpich)
  else()
    program_with_copied_host(elsewhere ${soname})
    script_test(copied-host serves_an_mpi_in_another_folder)
  endif()

  if(LMNGR_MPISEQ)
    piece(serial-module SHARED programs/serial_module.c LINKS ${LMNGR_MPISEQ})
    piece(real-module SHARED programs/real_module.c LINKS lmngr_host_${mpi})
    script_test(stand-in stand_in_and_mpi_share_a_process)
  else()
    skipped_test(preload-${mpi}-stand-in "there is no libmpiseq (libmumps-seq-dev)")
  endif()

  find_program(LMNGR_mpif90_${mpi} NAMES mpif90.${mpi} mpif90 HINTS ${HOST_${mpi}_PREFIX}/bin)
  execute_process(COMMAND ${LMNGR_mpif90_${mpi}} --version RESULT_VARIABLE broken OUTPUT_QUIET ERROR_QUIET)
  if(broken)
    skipped_test(preload-${mpi}-fortran "${mpi} has no working mpif90")
  else()
    piece(init-tool SHARED mocks/tool.c LINKS -Wl,--no-as-needed lmngr_host_${mpi})
    piece(greedy-tool SHARED mocks/tool.c LINKS -Wl,--no-as-needed lmngr_host_${mpi} DEFINES TOOL_IS_GREEDY)
    piece(sum-init-tool EXECUTABLE programs/sum.c LINKS preload-${mpi}-init-tool lmngr_host_${mpi})
    fortran_program(fortran-init-tool programs/sum.f90 init-tool)
    fortran_program(fortran-greedy-tool programs/sum.f90 greedy-tool)
    fortran_program(fortran-requests programs/requests.f90)
    script_test(tools linked_tool_and_lmngr_both_work lmngr_stands_aside_for_a_tool_that_takes_collectives)
    job_test(fortran 2 COMMAND -e "^lmngr: handled 3, forwarded 0$" ${run} ${programs}/fortran-requests)
  endif()

  if(TARGET mca_coll_lmngr AND mpi STREQUAL openmpi)
    script_test(component runs_as_a_component)
  elseif(TARGET mca_coll_lmngr)
    script_test(component says_that_the_component_is_open_mpis)
  endif()
  if(TARGET petsc-cg AND mpi STREQUAL openmpi)
    script_test(petsc pipelined_cg_is_handled)
  elseif(mpi STREQUAL openmpi)
    skipped_test(preload-${mpi}-petsc "there is no PETSc (libpetsc-real-dev)")
  endif()
endforeach()

if(mpich IN_LIST LMNGR_MPIS AND openmpi IN_LIST LMNGR_MPIS)
  add_test(NAME ship-hosts CONFIGURATIONS ship COMMAND ${here}/hosts.sh ${PROJECT_BINARY_DIR} mpich=5 abi mpich=3.4
                                                       openmpi=5)
  set_tests_properties(ship-hosts PROPERTIES LABELS ship TIMEOUT 1200 SKIP_RETURN_CODE 77)
endif()
