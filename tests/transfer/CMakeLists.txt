# One suite, which $WAY takes over each way of moving blocks. It forks its peers, so it runs without Criterion.
add_executable(test-transfer ../pool/tsan/runner.c ../pool/support.c rig.c blocks.c failures.c model.c)
target_include_directories(test-transfer BEFORE PRIVATE ../pool/tsan)
target_link_libraries(test-transfer PRIVATE lmnet Threads::Threads ${CMAKE_DL_LIBS})

foreach(way mapping single-copy tcp)
  lmngr_test(transfer-${way} LABELS asan tsan ENVIRONMENT WAY=${way} COMMAND test-transfer)
endforeach()
if(LMNGR_SANITIZE)
  return()
endif()
lmngr_test(transfer-namespaces ENVIRONMENT WAY=namespaces
           COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/between-namespaces $<TARGET_FILE:test-transfer>)
if(LMNGR_WITH_FABRIC)
  lmngr_test(transfer-ofi ENVIRONMENT WAY=ofi COMMAND test-transfer)
endif()
if(LMNGR_WITH_VERBS)
  lmngr_test(transfer-rdma LABELS guest TIMEOUT 600 ENVIRONMENT GUEST_TIMEOUT=550
             COMMAND ${PROJECT_SOURCE_DIR}/tests/guest-run env WAY=rdma $<TARGET_FILE:test-transfer>)
endif()
if(LMNGR_WITH_URING)
  lmngr_test(transfer-example COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check-example ${PROJECT_BINARY_DIR}/bin/example-transfer)
endif()
if(TARGET lmngr-python)
  # It fails if an engine moves a wrong byte.
  get_target_property(python lmngr-python PYTHON)
  lmngr_test(transfer-benchmark ENVIRONMENT PYTHONPATH=${PROJECT_BINARY_DIR}/python
             COMMAND ${python} -B ${PROJECT_SOURCE_DIR}/bench/transfer/compare.py --engines lmngr lmngr-heap --rounds 1
                     --batch 2 --build ${PROJECT_BINARY_DIR})
endif()
