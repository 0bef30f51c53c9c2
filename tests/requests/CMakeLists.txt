add_library(requests-common STATIC common.c)
target_link_libraries(requests-common PUBLIC coll-harness)

# request_test(<name> <labels>) builds <name>.c.
function(request_test name labels)
  add_executable(requests-${name} ${name}.c)
  target_link_libraries(requests-${name} PRIVATE requests-common)
  lmngr_test(requests-${name} LABELS ${labels} COMMAND requests-${name})
endfunction()

request_test(posted asan)
request_test(abort "asan;tsan")
request_test(moving asan)
request_test(threads "asan;tsan")
request_test(tagged asan)
request_test(average asan)
request_test(manners "")
request_test(matching asan)
target_sources(requests-matching PRIVATE ${PROJECT_SOURCE_DIR}/coll/progress/matching.c)
