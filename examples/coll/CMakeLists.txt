add_executable(example-collectives collectives.c)
target_link_libraries(example-collectives PRIVATE lmcoll Threads::Threads)
set_target_properties(example-collectives PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
