# The cache's tests read through real registrations, so they need io_uring here and verbs in the guest.
set(hard_cases ../pool/support.c rig.c neighbours.c stale.c stable.c limits.c threads.c model.c)

# Criterion cannot start under ThreadSanitizer, and is slow to start each test under an emulator.
function(cache_forking_program name)
  add_executable(${name} ../pool/tsan/runner.c ${ARGN})
  target_include_directories(${name} BEFORE PRIVATE ../pool/tsan)
endfunction()

if(LMNGR_WITH_URING)
  set(sources ${hard_cases} entries.c regions.c watches.c allocator.c device_uring.c)
  if(LMNGR_SANITIZE MATCHES thread)
    cache_forking_program(test-cache ${sources})
  else()
    lmngr_criterion_program(test-cache ${sources})
  endif()
  target_link_libraries(test-cache PRIVATE lmngr PkgConfig::URING Threads::Threads ${CMAKE_DL_LIBS})
  lmngr_test(cache LABELS asan tsan COMMAND test-cache --jobs 1)
endif()
if(LMNGR_SANITIZE)
  return()
endif()

if(LMNGR_WITH_URING)
  foreach(pair jemalloc:libjemalloc.so.2 mimalloc:libmimalloc.so.2 ucx:libucs.so.0 openmpi:libopen-pal.so)
    string(REPLACE ":" ";" pair ${pair})
    list(GET pair 0 name)
    list(GET pair 1 file)
    find_library(LMNGR_NEIGHBOUR_${name} ${file})
    if(NOT LMNGR_NEIGHBOUR_${name})
      message(STATUS "No ${file}, so the cache is not tested beside ${name}")
      continue()
    endif()
    lmngr_test(cache-${name} ENVIRONMENT NEIGHBOUR=${name} LD_PRELOAD=${LMNGR_NEIGHBOUR_${name}}
               COMMAND test-cache --jobs 1 --filter stale/*)
  endforeach()
endif()

add_executable(cache-unload unload.c)
target_link_libraries(cache-unload PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
add_dependencies(cache-unload lmngr)
lmngr_test(cache-unload COMMAND cache-unload $<TARGET_FILE:lmngr>)

if(LMNGR_WITH_VERBS)
  cache_forking_program(test-cache-guest ${hard_cases} device_verbs.c ${PROJECT_SOURCE_DIR}/examples/pool/link.c)
  target_link_libraries(test-cache-guest PRIVATE lmngr PkgConfig::VERBS Threads::Threads ${CMAKE_DL_LIBS})
  lmngr_test(cache-rdma LABELS guest TIMEOUT 600
             COMMAND ${PROJECT_SOURCE_DIR}/tests/guest-run $<TARGET_FILE:test-cache-guest>)
endif()
